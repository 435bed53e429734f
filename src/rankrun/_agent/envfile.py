"""Sources an --envfile with bash, and decides from bash's complaints whether it worked.

bash goes on after a missing command, and a job would then start with half of its environment. Its exit
status does not tell, so the complaints are read, beside the lines of the file that they point to.
"""

import functools
import os
import re
from collections.abc import Callable

from rankrun._agent.children import Children
from rankrun._agent.streams import OutputPipe
from rankrun._wire.loop import Loop

# A descriptor with the variables that a node had before the file was sourced for its agent's sake.
LOGIN_VARIABLE = "RANKRUN_LOGIN"

# Sources the file that `own_name` gave as $0, and leaves its status in $_rankrun_status. It has no line
# break and no exclamation mark, for csh. A file from Windows is sourced from a pipe, as a clean copy.
# A failure that the file does not handle is noted on descriptor 17, and ends any `set -e` before that can
# act. What `set -x` traces, values too, is dropped.
_UNHANDLED = "rankrun-unhandled"
SOURCE = (
    '_rankrun_file=("${0%//*}/${0##*/}"); _rankrun_status=0; '
    'if IFS= LC_ALL=C read -r -d "" _rankrun_text < "$0"; then '
    'echo "It has null bytes, as UTF-16 does. Save it as UTF-8." >&2; exit 2; fi; '
    "_rankrun_clean=${_rankrun_text#$'\\357\\273\\277'}; "
    "_rankrun_clean=${_rankrun_clean//$'\\r\\n'/$'\\n'}; _rankrun_clean=${_rankrun_clean%$'\\r'}; "
    f"trap 'set +e; echo \"${{BASH_SOURCE-}}: line $LINENO: {_UNHANDLED}\" >&17' ERR; "
    '{ BASH_XTRACEFD=19; set -aE; if [ "$_rankrun_clean" = "$_rankrun_text" ]; then . "$_rankrun_file"; '
    'else . <(printf %s "${_rankrun_clean//BASH_SOURCE/_rankrun_file}"); '
    "fi; _rankrun_status=$?; trap - ERR; set +aeEvx; } 19>/dev/null; export -n _rankrun_status"
)

_COMPLAINT = re.compile(r"(?P<file>.+?): (?P<eval>eval: )?line (?P<line>\d+): (?P<words>.*)")
_SYNTAX = re.compile(r"syntax error|unexpected EOF|.*: bad substitution")
_MISSING = re.compile(
    r"(?:(?:\.|source): )?(?P<name>(?:(?!: ).)*): "
    r"(?:command not found|No such file or directory|Permission denied|[Ii]s a directory"
    r"|cannot execute.*|.*bad interpreter.*)"
)
_FROM_A_HANDLER = re.compile(r"(?:bash: )?\S+: command not found\.*")  # as distributions define one
_UNWATCHED = re.compile(r"[^;]*(?:&&|\|)")  # bash runs no ERR trap for a failure before these
_QUOTED = re.compile(r"'[^']*'|\"[^\"]*\"")
_TESTED = re.compile(r"(?:^|[;\s])(?:if|elif|while|until|!)\s[^;]*$")
_OR_ELSE = re.compile(r"[^;]*\|\|(?!.*\b(?:return|exit)\b)")
_REDIRECTED = re.compile(r"[<>]\s*[^\s(]*$")
_VERBOSE = re.compile(r"\bset\s+(?:-\w*v|-o\s+verbose)")
_LONGEST = 2000
_SHELL_OWN = ("_", "SHLVL")
_UNTRANSLATED = {"LANGUAGE": "C"}  # so that bash's complaints can be read


def login_variables() -> dict[str, str]:
    """Returns the agent's variables as they were before any sourcing, since `module load` acts only once."""
    login = _login()
    # What the agent has since removed, such as its ticket, stays out.
    return {name: value for name, value in login.items() if name in os.environ} if login else dict(os.environ)


@functools.cache
def _login() -> dict[str, str]:
    try:
        with open(int(os.environ.pop(LOGIN_VARIABLE)), "rb") as pipe:
            return _variables_in(pipe.read())
    except (KeyError, OSError):  # there was none, or a wrapper around the interpreter closed the pipe
        return {}


def source(
    file: str,
    base: dict[str, str],
    cwd: str,
    loop: Loop,
    children: Children,
    done: Callable[[dict[str, str]], object],
    failed: Callable[[str], object],
    note: Callable[[str], object],
) -> None:
    """Sources the file in a bash that has `base`, and calls `done` with its variables, or else `failed`."""
    if not os.access(file, os.R_OK) or os.path.isdir(file):
        failed(f"cannot read the --envfile {file}. Give a path that exists on every node.")
        return
    printed, errors, listing = streams = bytearray(), bytearray(), bytearray()
    pipes = [OutputPipe(loop, 0, stream.extend) for stream in streams]

    def sourced(code: int) -> None:
        for pipe in pipes:
            pipe.drain()
            pipe.close()
        output, said = (readable(data.decode(errors="replace"), file) for data in (printed, errors))
        noted = f"{said}\n{_complaints_in(output)}"
        said, complaints = _without_notes(said), _without_notes(noted).strip()
        env = _variables_in(bytes(listing))
        for name in (*_SHELL_OWN, *(name for name, value in _UNTRANSLATED.items() if env.get(name) == value)):
            env.pop(name, None)
            env.update({name: base[name]} if name in base else {})
        if faults := _faults_in(noted, cwd):
            shown = _shortened(complaints)
            shown = shown if faults[0] in shown else _shortened("\n".join(faults))
            failed(
                f"the --envfile {file} has an error. Correct it, or add `|| true` to a command that may be "
                f"missing.\n{shown}"
            )
        elif code != 0 or not listing:
            shown = _shortened(f"{output}\n{said}".strip())
            failed(f"sourcing {file} ended the shell with status {code}. Correct that file.\n{shown}")
        elif name := _with_carriage_return(env, base):
            failed(
                f"the --envfile {file} leaves a carriage return in {name}. "
                "Convert the files that it reads from CRLF, as dos2unix does."
            )
        else:
            if complaints:
                note(f"sourcing {file} printed:\n{_shortened(complaints)}")
            done(env)

    # Unless the file returns it, a status is only that of the last line, such as `[ -f x ] && ...`.
    script = f"{{ {SOURCE}; }} 3>&- 17>&2; "
    script += '[[ $_rankrun_status -lt 2 || $_rankrun_text != *"return $_rankrun_status"* ]] '
    script += "|| exit $_rankrun_status; "
    argv = ["bash", "-c", script + "command -p env -0 >&3", own_name(file)]
    stdio = [os.open(os.devnull, os.O_RDONLY), *(pipe.child_end for pipe in pipes)]
    try:
        children.watch(children.spawn(argv, base | _UNTRANSLATED, cwd, stdio), sourced)
    except OSError as error:
        failed(f"--envfile needs bash, which did not start ({error.strerror}). Install it, or use --env.")
    finally:
        for fd in stdio:
            os.close(fd)


def _variables_in(listing: bytes) -> dict[str, str]:
    pairs = (os.fsdecode(item).partition("=") for item in listing.split(b"\0") if item)
    return {name: value for name, _, value in pairs}


def _with_carriage_return(env: dict[str, str], base: dict[str, str]) -> str:
    """Names a variable that got the end of a line from Windows. Only the file itself is cleaned of those."""
    changed = (name for name in env if env[name] != base.get(name) and not name.startswith("BASH_FUNC_"))
    return next((name for name in changed if "\r" in env[name] and env[name].strip()), "")


def own_name(file: str) -> str:
    """Spells the path otherwise for $0, which a script compares with BASH_SOURCE to see if it is sourced."""
    return "//".join(file.rsplit("/", 1))


def _complaints_in(text: str) -> str:
    """Keeps only bash's own lines."""
    return "\n".join(filter(_COMPLAINT.match, text.splitlines()))


def readable(text: str, file: str) -> str:
    """Removes the file's own lines from what bash printed, since they may hold a secret.

    bash quotes one after a syntax error, and all after `set -v`.
    """
    lines = []
    for line in text.replace(own_name(file), file).splitlines():
        found = _COMPLAINT.match(line)
        if found and found["file"].startswith("/dev/fd/"):
            line = file + line[found.end("file") :]
        if not (found and found["words"].startswith("`")):
            lines.append(line)
    script = _text_of(file)
    is_verbose = _VERBOSE.search(script) and not set(script.splitlines()).isdisjoint(filter(None, lines))
    return "\n".join(filter(_COMPLAINT.match, lines) if is_verbose else lines).strip()


def _without_notes(text: str) -> str:
    return "\n".join(line for line in text.splitlines() if not line.endswith(_UNHANDLED))


def _shortened(text: str) -> str:
    half = _LONGEST // 2
    return text if len(text) <= _LONGEST else f"{text[:half]}\n...\n{text[-half:]}"


def _faults_in(text: str, cwd: str) -> list[str]:
    """Picks the complaints of a syntax error, or of a missing command or file that is not handled."""
    lines, faults = text.splitlines(), []
    for line, following in zip(lines, [*lines[1:], ""], strict=False):
        is_followed = following.endswith(_UNHANDLED)
        if found := _COMPLAINT.match(line):
            code = _line_at(os.path.join(cwd, found["file"]), int(found["line"]))
            note = f"{found['file']}: line {found['line']}: {_UNHANDLED}"
            if _is_fault(found["words"], code, is_noted=note in lines or (is_followed and not code)):
                faults.append(line)
        elif is_followed and _FROM_A_HANDLER.fullmatch(line):
            faults.append(line)
    return faults


def _is_fault(words: str, line: str, *, is_noted: bool) -> bool:
    if _SYNTAX.match(words):
        return True
    if not (missing := _MISSING.fullmatch(words)):
        return False
    name = re.escape(os.path.basename(missing["name"]))
    found = re.search(rf"(?<![\w.-]){name}(?![\w.-])", line)
    before, after = (line[: found.start()], line[found.start() :]) if found else (line.split(";")[0], line)
    after = _QUOTED.sub("", after)
    is_redirection = _REDIRECTED.search(before) and not words.endswith("command not found")
    if is_redirection or _TESTED.search(before) or _OR_ELSE.match(after):
        return False
    return is_noted or bool(_UNWATCHED.match(after))


def _line_at(file: str, number: int) -> str:
    """Returns that line with those that a backslash joins to it. A function from a variable has none."""
    for line in re.split(r"(?<!\\)\n", _text_of(file)):
        number -= line.count("\n") + 1
        if number <= 0:
            return re.sub(r"\s#.*", "", line.replace("\\\n", ""))
    return ""


def _text_of(file: str) -> str:
    try:
        with open(file, encoding="utf-8-sig", errors="replace") as opened:
            return opened.read()
    except OSError:
        return ""
