"""The bash text that sources an --envfile, and what to make of bash's complaints."""

import os
import re

# A descriptor with the variables that a node had before the file was sourced for its agent's sake.
LOGIN_VARIABLE = "RANKRUN_LOGIN"

# Sources the file that `own_name` gave as $0, and leaves its status in $_rankrun_status. It has no line
# break and no exclamation mark, for csh. A file from Windows is sourced from a pipe, as a clean copy.
# `set -e` in the file is without effect before `||`, and what `set -x` traces, values too, is dropped.
SOURCE = (
    '_rankrun_file=("${0%//*}/${0##*/}"); _rankrun_status=0; '
    'if IFS= LC_ALL=C read -r -d "" _rankrun_text < "$0"; then '
    'echo "It has null bytes, as UTF-16 does. Save it as UTF-8." >&2; exit 2; fi; '
    "_rankrun_clean=${_rankrun_text#$'\\357\\273\\277'}; "
    "_rankrun_clean=${_rankrun_clean//$'\\r\\n'/$'\\n'}; _rankrun_clean=${_rankrun_clean%$'\\r'}; "
    '{ BASH_XTRACEFD=19; set -a; if [ "$_rankrun_clean" = "$_rankrun_text" ]; then . "$_rankrun_file"; '
    'else . <(printf %s "${_rankrun_clean//BASH_SOURCE/_rankrun_file}"); '
    "fi || _rankrun_status=$?; set +ax; } 19>/dev/null; export -n _rankrun_status"
)

_COMPLAINT = re.compile(r"(?P<file>.+?): (?P<eval>eval: )?line (?P<line>\d+): (?P<words>.*)")
_SYNTAX = re.compile(r"syntax error|unexpected EOF|.*: bad substitution")
_MISSING = re.compile(
    r"(?:(?:\.|source): )?(?P<name>(?:(?!: ).)*): "
    r"(?:command not found|No such file or directory|Permission denied|[Ii]s a directory"
    r"|cannot execute.*|.*bad interpreter.*)"
)
_TESTED = re.compile(r"(?:^|[;\s])(?:if|elif|while|until|!)\s[^;]*$")
_OR_ELSE = re.compile(r"[^;]*\|\|(?!.*\b(?:return|exit)\b)")
_REDIRECTED = re.compile(r"[<>]\s*[^\s(]*$")
_LONGEST = 2000


def own_name(file: str) -> str:
    """The path for $0. It is spelled otherwise, since scripts compare it with BASH_SOURCE to see if they
    are being sourced.
    """
    return "//".join(file.rsplit("/", 1))


def complaints_in(text: str) -> str:
    """Only bash's own lines."""
    return "\n".join(filter(_COMPLAINT.match, text.splitlines()))


def readable(text: str, file: str) -> str:
    """Without the line that bash quotes after a syntax error, which may hold a secret."""
    lines = []
    for line in text.replace(own_name(file), file).splitlines():
        found = _COMPLAINT.match(line)
        if found and found["file"].startswith("/dev/fd/"):
            line = file + line[found.end("file") :]
        if not (found and found["words"].startswith("`")):
            lines.append(line)
    return "\n".join(lines).strip()


def shortened(text: str) -> str:
    half = _LONGEST // 2
    return text if len(text) <= _LONGEST else f"{text[:half]}\n...\n{text[-half:]}"


def faults_in(text: str, cwd: str) -> list[str]:
    """The complaints of a syntax error, or of a missing command or file that the script has no answer to."""
    return [line for line in text.splitlines() if (found := _COMPLAINT.match(line)) and _is_fault(found, cwd)]


def _is_fault(complaint: re.Match[str], cwd: str) -> bool:
    if _SYNTAX.match(complaint["words"]):
        return True
    if not (missing := _MISSING.fullmatch(complaint["words"])):
        return False
    # bash does not tell whether a failure is caught, short of an ERR trap, which misses `a && b`.
    line = _line_at(os.path.join(cwd, complaint["file"]), int(complaint["line"]))
    name = re.escape(os.path.basename(missing["name"]))
    found = re.search(rf"(?<![\w.-]){name}(?![\w.-])", line)
    before, after = (line[: found.start()], line[found.start() :]) if found else (line.split(";")[0], line)
    return not (_TESTED.search(before) or _OR_ELSE.match(after) or _REDIRECTED.search(before))


def _line_at(file: str, number: int) -> str:
    """With the lines that a backslash joins to it. Empty for a function that came in a variable."""
    try:
        with open(file, encoding="utf-8-sig", errors="replace") as opened:
            lines = re.split(r"(?<!\\)\n", opened.read())
    except OSError:
        return ""
    for line in lines:
        number -= line.count("\n") + 1
        if number <= 0:
            return re.sub(r"\s#.*", "", line.replace("\\\n", ""))
    return ""
