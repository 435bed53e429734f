"""Whatever is sent arrives, however the bytes are cut up. test_parsers.py covers damaged streams."""

import random

import pytest

from rankrun._model.frame import Frame
from rankrun._wire import messages as m
from rankrun._wire.codec import WireError
from rankrun._wire.frames import MAX_PAYLOAD, Decoder, frames

TEXTS = ["", "plain", "é\U0001f600", "\udcff", '"\\\n\0', "Started"]
SIZES = [MAX_PAYLOAD - 1, MAX_PAYLOAD, MAX_PAYLOAD + 1, 2 * MAX_PAYLOAD, 2 * MAX_PAYLOAD + 7]


def any_message(rng):
    text = rng.choice(TEXTS)
    return rng.choice(
        [
            m.Input(),
            m.Output(rng.randrange(1 << 20), 2),
            m.Stop(15, rng.choice([0.25, float("inf")])),
            m.Exited(0, None, 11, text, [Frame(text, 1, text, text)]),
            m.Stack(0, "answered", [], m.Failed(0, "exit", 1, text, text)),
            m.Start([TEXTS], [{text: text}], {}),
            m.ToRank({text: [0, 1]}),  # a user's mapping that looks like a message
        ]
    )


def receive(decoder, stream, portion):
    received, at = [], 0
    while at < len(stream):
        decoder.feed(stream[at : (at := at + portion())])
        received += iter(decoder.next, None)
    return received


def test_messages_survive_any_portions():
    for seed in range(60):
        rng = random.Random(seed)
        sent = [(any_message(rng), rng.randbytes(rng.choice([0, 1, 300]))) for _ in range(8)]
        stream = b"".join(frame for item in sent for frame in frames(*item))
        most = rng.choice([1, 9, 5000])
        received = receive(Decoder(), stream, lambda: rng.randint(1, most))  # noqa: B023
        assert repr(received) == repr(sent), f"seed {seed}"  # the text shows their types too


@pytest.mark.parametrize("size", SIZES)
def test_urgent_messages_pass_between_the_parts_of_a_long_payload(size):
    rng = random.Random(size)
    bulk, urgent = (m.FromRank(0, None), rng.randbytes(size)), (m.Input(), b"urgent")
    parts = list(frames(*bulk))
    assert max(map(len, parts)) < MAX_PAYLOAD + 100
    stream = b"".join(b"".join(frames(*urgent)) + part for part in parts)
    received = receive(Decoder(), stream * 2, lambda: rng.randint(1, 400_000))
    assert received == ([urgent] * len(parts) + [bulk]) * 2


def test_a_stream_that_breaks_off_gives_only_whole_messages():
    first, second = (m.Output(1, 1), b"one"), (m.Output(2, 1), b"two")
    whole = b"".join(frames(*first))
    stream = whole + b"".join(frames(*second))
    for end in range(len(stream)):
        assert receive(Decoder(), stream[:end], lambda: 1000) == [first] * (end >= len(whole))


@pytest.mark.parametrize(
    ("stream", "words"),
    [
        (b"Welcome to the cluster\n", "version"),
        (b"\x01\x00\xff\xff\xff\xff\x00\x00\x00\x00", "oversized"),
        (b"\x01\x00\x00\x00\x00\x00\xff\xff\xff\xff", "oversized"),
    ],
)
def test_a_bad_prefix_is_refused_before_its_body_is_waited_for(stream, words):
    with pytest.raises(WireError, match=words):
        receive(Decoder(), stream, lambda: 1000)
