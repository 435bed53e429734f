"""Many ranks' bytes, cut and interleaved at random, must come out as whole lines."""

import itertools
import random

import pytest
from support.terminal import screen

from rankrun._driver.output.lines import LONGEST_LINE, LineMerger

SEEDS = range(400)


def play(rng, rows, texts, labelled, cuts=None):
    """Feeds each source's text in pieces, with pauses in which unfinished lines grow stale."""
    left = {source: cuts(text) if cuts else pieces(rng, text) for source, text in texts.items() if text}
    written, now = b"", 0.0
    while left:
        source = rng.choice(list(left))
        written += rows.feed(source, b"[%d] " % source if labelled else b"", left[source].pop(0))
        if not left[source]:
            del left[source]
        if rng.random() < 0.3:
            now += rng.choice([0.1, 2])
            written += rows.show_stale(now)
    return written + rows.flush()


def pieces(rng, text):
    cuts = sorted({0, len(text), *(rng.randrange(len(text)) for _ in range(rng.randrange(12)))})
    return [text[start:end] for start, end in itertools.pairwise(cuts)]


def any_lines(rng, source):
    alphabet = [byte for byte in range(256) if byte not in b"\r\n"]
    return [
        b"%d" % source + bytes(rng.choices(alphabet, k=rng.randrange(20))) for _ in range(rng.randrange(6))
    ]


@pytest.mark.parametrize("labelled", [False, True])
def test_a_file_gets_every_line_whole_and_each_ranks_in_order(labelled):
    for seed in SEEDS:
        rng = random.Random(seed)
        lines = {source: any_lines(rng, source) for source in range(4)}
        texts = {source: b"\n".join(own) + rng.choice([b"", b"\n"]) for source, own in lines.items() if own}
        written = play(rng, LineMerger(terminal=False, alone=False), texts, labelled).splitlines()
        assert len(written) == sum(map(len, lines.values())), f"seed {seed}"
        for source, own in lines.items():
            label = b"[%d] " % source if labelled else b""
            found = [line for line in written if line.startswith(label or b"%d" % source)]
            assert found == [label + line for line in own], f"seed {seed}"


@pytest.mark.parametrize("terminal", [False, True])
def test_one_source_without_a_label_passes_unchanged(terminal):
    for seed in SEEDS:
        rng = random.Random(seed)
        text = bytes(rng.choices(b"ab\r\n\xff\x1b", k=40))
        assert play(rng, LineMerger(terminal=terminal, alone=True), {0: text}, False) == text, f"seed {seed}"


def test_on_a_terminal_no_row_mixes_ranks_and_nothing_is_lost():
    for seed in SEEDS:
        rng = random.Random(seed)
        texts = {source: bytes(rng.choices(b"%d%d%d\n" % ((source,) * 3), k=30)) for source in range(3)}
        rows = screen(play(rng, LineMerger(terminal=True, alone=False), texts, True))
        for source, text in texts.items():
            shown = "".join(row[4:] for row in rows if row.startswith(f"[{source}]"))
            assert shown == text.decode().replace("\n", ""), f"seed {seed}"


@pytest.mark.parametrize("state", [b"\rbar %d at %d", b"bar %d at %d\r"], ids=["return-first", "return-last"])
def test_on_a_terminal_bars_and_lines_stay_readable(state):
    for seed in SEEDS:
        rng = random.Random(seed)
        texts = {
            source: b"|".join([*(state % (source, step) for step in range(10)), b"\n"]) for source in (0, 1)
        }
        texts[2] = b"|".join(b"%d\n" % number for number in range(5))
        written = play(
            rng, LineMerger(terminal=True, alone=False), texts, True, lambda text: text.split(b"|")
        )
        rows = [
            row for row in screen(written) if row[4:]
        ]  # a bar that was displaced may end on a row of its own
        assert [row for row in rows if row.startswith("[2]")] == [f"[2] {number}" for number in range(5)]
        bars = {f"[{source}] bar {source} at {step}" for source in (0, 1) for step in range(10)}
        assert {row for row in rows if not row.startswith("[2]")} <= bars, f"seed {seed}"
        assert {"[0] bar 0 at 9", "[1] bar 1 at 9"} <= set(rows), f"seed {seed}"


def test_a_line_without_an_end_is_not_held_for_ever():
    rows, piece, held = LineMerger(terminal=False, alone=False), bytes(1 << 20), 0
    for _ in range(50):
        held += len(piece) - len(rows.feed(0, b"", piece))
        assert held <= LONGEST_LINE + len(piece)
    assert len(rows.flush()) == held
