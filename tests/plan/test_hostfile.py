"""Other tools' hostfiles are read, however they were saved, and a bad line is located."""

import random

import pytest
from support import fuzzers

from rankrun._base.errors import UsageError
from rankrun._plan.hostfile import read_hostfile
from rankrun._plan.hosts import parse_hosts

FORMS = {
    "openmpi": ("a slots=4 max_slots=8\nb max-slots=2\nc\n", "a:4,b:2,c"),
    "mpich": ("a:4\nb:2 ifhn=b-ib\nc\n", "a:4,b:2,c"),
    "deepspeed": ("worker-1 slots=8\nworker-2 slots=8\n", "worker-[1-2]:8"),
    "pbs": ("a\na\nb\n", "a,a,b"),
    "sge": ("a 4 all.q@a UNDEFINED\nb 2 all.q@b 0,0:0,1\nc 1 gpu.q@c <NULL>\nd 3\n", "a:4,b:2,c:1,d:3"),
    "ranges": ("n[08-10] slots=2\nm[1, 3]:4\nx, y\n", "n[08-10]:2,m1:4,m3:4,x,y"),
    "gpus": ("a gpus=0+2\nb:gpus=1\nc slots=1 gpus=3\n", "a:gpus=0+2,b:gpus=1,c:gpus=3"),
    "addresses": (
        "192.0.2.1 slots=2\n[2001:db8::1]:3\n2001:db8::2 slots=1\n",
        "192.0.2.1:2,[2001:db8::1]:3,[2001:db8::2]:1",
    ),
}

SAVINGS = {
    "plain": str.encode,
    "mark": lambda text: text.encode("utf-8-sig"),
    "joined files": lambda text: b"".join(line.encode("utf-8-sig") for line in text.splitlines(True)),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-le": lambda text: text.encode("utf-16-le"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "cp1252": lambda text: ("# caf\xe9\n" + text).encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "tabs": lambda text: text.replace(" ", "\t\t").encode(),
    "non-breaking": lambda text: text.replace(" ", "\xa0").replace("\n", "\u200b\n").encode(),
    "comments": lambda text: ("# x:1\n\n" + text.replace("\n", " # slots=9\n \n  ")).encode(),
    "upper case": lambda text: text.upper().encode(),
    "spaces": lambda text: text.replace("=", " = ").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "hosts"


@pytest.mark.parametrize("form", FORMS)
def test_each_form_however_it_was_saved(file, form):
    text, meaning = FORMS[form]
    for saving, encode in SAVINGS.items():
        file.write_bytes(encode(text))
        assert read_hostfile(file) == parse_hosts(meaning), saving


@pytest.mark.parametrize(
    "line", ["b\xa0slots=2\n".encode("cp1252"), "b\r\n".encode("utf-16-le")], ids=["code page", "appended"]
)
def test_a_line_in_another_encoding_is_refused_as_such(file, line):
    file.write_bytes(b"a slots=2\n" + line)
    with pytest.raises(UsageError, match=r":2: .*encoding.*Save the whole file as UTF-8"):
        read_hostfile(file)


def test_user_names_keep_their_case(file):
    file.write_text("Ann@A slots=2\nB username=Bob\n")
    assert read_hostfile(file) == parse_hosts("Ann@a:2,Bob@b")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("b slots=x", "'x' is not a count"),
        ("b slots=0", "'0' is not a count"),
        ("b slots=", "not a count"),
        ("b slots", "'slots' is not understood"),
        ("b slot=2", "'slot=2' is not understood"),
        ("b c", "'c' is not understood"),
        ("b 2 c 2", "not understood"),
        ("b,4", "'4' is not a host name"),
        ("slots=4", "not a host name"),
        ("b:2 slots=2", "given twice"),
        ("b slots=2 slots=3", "given twice"),
        ("b slots=4 max_slots=2", "more than max_slots"),
        ("b slots=4 gpus=0", "does not match"),
        ("-v", "does not start with a dash"),
        ("b[4-1]", "bad range"),
        ("b[1-99999999999]", "more than 1,000,000"),
        ("b[1-1000000]", "more than 1,000,000"),
    ],
)
def test_a_bad_line_is_located_and_the_form_given(file, line, message):
    file.write_bytes(f"# page\x0cbreak\r\na\r\n{line}\r\n".encode())
    with pytest.raises(UsageError, match=message) as caught:
        read_hostfile(file)
    assert str(caught.value).startswith(f"{file}:3: ")
    assert "HOST slots=4" in str(caught.value)


def test_what_is_no_hostfile(file, tmp_path):
    with pytest.raises(UsageError, match="No such file"):
        read_hostfile(file)
    with pytest.raises(UsageError, match="Is a directory"):
        read_hostfile(tmp_path)
    with pytest.raises(UsageError, match="64 MB at most"):
        read_hostfile("/dev/zero")
    file.write_text("# nothing yet\n")
    with pytest.raises(UsageError, match="names no host"):
        read_hostfile(file)


def test_any_damage_gives_hosts_or_a_short_message(file):
    rng = random.Random(3)
    outcomes = set()
    for _ in range(2000):
        data = bytearray(rng.choice(list(SAVINGS.values()))(rng.choice(list(FORMS.values()))[0]))
        for _ in range(rng.randrange(1, 4)):
            at = rng.randrange(len(data) + 1)
            data[at : at + rng.randrange(3)] = rng.choice(
                [rng.randbytes(1), *(bytes([b]) for b in b"[]:=,@ ")]
            )
        file.write_bytes(data)
        try:
            assert all(host.name.isascii() and host.name.isprintable() for host in read_hostfile(file))
            outcomes.add("read")
        except UsageError as error:
            assert str(error).startswith(f"{file}:")
            assert str(error).isprintable()
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize(
    ("data", "limit"),
    [
        pytest.param(b"\r" * 2_000_001, "2,000,000 lines", id="many lines"),
        pytest.param(b"a\n" + b"a," * 50_001, ":2: A line may have 100,000 characters", id="long line"),
    ],
)
def test_the_limits_of_a_hostfile(tmp_path, data, limit):
    (tmp_path / "hosts").write_bytes(data)
    with pytest.raises(UsageError, match=limit):
        read_hostfile(tmp_path / "hosts")


def test_nonsense_is_accepted_or_refused():
    fuzzers.check("hostfiles")
