"""--envfile: a broken file stops the start, and a working one gives what bash would."""

import json
import sys

import pytest

NAMES = "A B HERE LANGUAGE VIRTUAL_ENV"
SHOW = f"import json, os; print(json.dumps({{name: os.environ.get(name) for name in {NAMES.split()}}}))"
# A stand-in for the one that a distribution's /etc/profile defines.
HANDLER = 'command_not_found_handle() { echo "bash: $1: command not found..." >&2; return 127; }'
PORTABLE = """\
A=/data
if [ -n "$A" ]; then
    B="two \\
words"
fi
HERE=$(dirname "${BASH_SOURCE[0]}")
return
A=late
"""


def run(cli, text, **options):
    (cli.folder / "env.sh").write_bytes(text if isinstance(text, bytes) else text.encode())
    return cli.run("--envfile", "env.sh", "--cold", "-c", SHOW, **options)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("no_module load cuda\nA=1", "env.sh: line 1: no_module: command not found"),
        ("A=1\r\nno_module load\r\n", "env.sh: line 2: no_module: command not found"),
        ("no_module load && A=1\nB=1", "no_module: command not found"),
        ("no_module load || return 1\nB=1", "no_module: command not found"),
        ("no_module load 2>&1\nB=1", "no_module: command not found"),
        ('eval "$(no_conda hook)"', "no_conda: command not found"),
        ("if true; then no_module; fi\nA=1", "no_module: command not found"),
        ("false || no_module\nA=1", "no_module: command not found"),
        ("f() { no_module; A=1; }\nf", "no_module: command not found"),
        (". /no/venv/bin/activate", "/no/venv/bin/activate: No such file"),
        ('F=/no/file\nsource "$F"\nA=1', "/no/file: No such file"),
        ("/no/tool\nA=1", "/no/tool: No such file"),
        ("A=1\nif then\n", "line 2: syntax error"),
        ('A="open\n', "unexpected EOF"),
        ("echo 'no_module; A=1' > inner.sh; . ./inner.sh\nB=1", "inner.sh: line 1: no_module"),
        ("echo '. /no/file' > inner.sh; . ./inner.sh\nB=1", "inner.sh: line 1: /no/file"),
        ("echo 'fi' > inner.sh; . ./inner.sh\nB=1", "inner.sh: line 1: syntax error"),
        (r"printf 'A=1\r\n' > inner.sh; . ./inner.sh", "carriage return in A"),
        ("echo 'no licence'; exit 3", "no licence"),
        ("echo 'no licence'; return 3", "no licence"),
        ("M=no_module; $M load > /dev/null\nA=1", "no_module: command not found"),
        ('A=$(no_module | grep -E "a||b")\nB=1', "no_module: command not found"),
        ("set -e\nno_module\nA=1", "no_module: command not found"),
        ("mkdir sub; cd sub; echo no_module > s.sh; . ./s.sh\nA=1", "no_module: command not found"),
        (f"{HANDLER}\nno_module\nA=1", "no_module: command not found"),
        ("A=1\n".encode("utf-16"), "UTF-16"),
    ],
)
def test_a_broken_file_stops_the_start(cli, text, said):
    result = run(cli, text, env={"LANGUAGE": "de", "LC_ALL": "C.UTF-8"})
    assert (result.returncode, result.stdout) == (125, "")
    assert said in result.stderr and "unhandled" not in result.stderr


@pytest.mark.parametrize(
    "text",
    [
        "command -v no_tool",
        "no_tool 2>/dev/null || true",
        "no_tool 2>/dev/null; true",
        "[ -f none.sh ] && . none.sh",
        "set -euo pipefail; false",
        "echo loading; env",
        "set -x; B=secret",
        "set -v\nB=secret",
        "no_tool 2>/dev/null",
        "grep -sq x /no/file && B=1",
        "set -e\nf() { false; B=1; }\nf\n(false; true)",
        '[ "${BASH_SOURCE-}" = "$0" ] && exit 33',  # how virtualenv's activate refuses to be run
        '[ $# = 0 ] && [ -f "$(dirname "$0")/env.sh" ] || exit 3',
    ],
)
def test_a_working_file_works_in_silence(cli, text):
    result = run(cli, f"A=1\n{text}\n", env={"LANGUAGE": None}).ok()
    seen = json.loads(result.stdout)
    assert (seen["A"], seen["LANGUAGE"], result.stderr) == ("1", None, "")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("no_tool || true", "no_tool: command not found"),
        ("no_tool \\\n  --flag || true", "no_tool: command not found"),
        ("if no_tool; then B=1; fi", "no_tool: command not found"),
        (". /no/file || . /dev/null", "/no/file: No such file"),
        ("echo no_tool > site.sh\n. ./site.sh || true", "no_tool: command not found"),
        ("f() { no_tool; }\nif f; then B=1; fi", "no_tool: command not found"),
        ("{\nno_tool\n} || true", "no_tool: command not found"),
        ("mkdir sub; cd sub; echo 'no_tool || true' > s.sh; . ./s.sh", "no_tool: command not found"),
        ("cd /no/folder", "cd: /no/folder"),
        ("date > /no/folder/stamp", "/no/folder/stamp"),
        ("echo 'cuda is deprecated' >&2", "cuda is deprecated"),
    ],
)
def test_a_lesser_complaint_is_shown(cli, text, said):
    result = run(cli, f"{text}\nA=1\n").ok()
    assert json.loads(result.stdout)["A"] == "1"
    assert result.stderr.count(said) == 1


def test_a_syntax_error_does_not_show_its_line(cli):
    result = run(cli, "TOKEN=hunter2 (\n")
    assert "syntax error" in result.stderr
    assert "hunter2" not in result.stderr


@pytest.mark.parametrize(("mark", "end"), [("", "\n"), ("", "\r\n"), ("\ufeff", "\n"), ("\ufeff", "\r\n")])
def test_a_file_from_windows_gives_the_clean_result(cli, mark, end):
    result = run(cli, mark + PORTABLE.replace("\n", end)).ok()
    seen = json.loads(result.stdout)
    assert (seen["A"], seen["B"], seen["HERE"], result.stderr) == ("/data", "two words", str(cli.folder), "")


def test_a_virtual_environment_is_activated(cli):
    cli.run("-m", "venv", "--without-pip", "venv", command=[sys.executable]).ok()
    result = cli.run("--envfile", "venv/bin/activate", "-c", SHOW).ok()
    assert (json.loads(result.stdout)["VIRTUAL_ENV"], result.stderr) == (str(cli.folder / "venv"), "")
