"""The bash text that sources an --envfile, and what to make of bash's complaints."""

import os
import re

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


def own_name(file: str) -> str:
    """The path for $0. It is spelled otherwise, since scripts compare it with BASH_SOURCE to see if they
    are being sourced.
    """
    return "//".join(file.rsplit("/", 1))


def complaints_in(text: str) -> str:
    """Only bash's own lines."""
    return "\n".join(filter(_COMPLAINT.match, text.splitlines()))


def readable(text: str, file: str) -> str:
    """Without the file's own lines, which may hold a secret: bash quotes one after a syntax error, and
    all after `set -v`.
    """
    lines = []
    for line in text.replace(own_name(file), file).splitlines():
        found = _COMPLAINT.match(line)
        if found and found["file"].startswith("/dev/fd/"):
            line = file + line[found.end("file") :]
        if not (found and found["words"].startswith("`")):
            lines.append(line)
    source = _text_of(file)
    is_verbose = _VERBOSE.search(source) and not set(source.splitlines()).isdisjoint(filter(None, lines))
    return "\n".join(filter(_COMPLAINT.match, lines) if is_verbose else lines).strip()


def without_notes(text: str) -> str:
    return "\n".join(line for line in text.splitlines() if not line.endswith(_UNHANDLED))


def shortened(text: str) -> str:
    half = _LONGEST // 2
    return text if len(text) <= _LONGEST else f"{text[:half]}\n...\n{text[-half:]}"


def faults_in(text: str, cwd: str) -> list[str]:
    """The complaints of a syntax error, or of a missing command or file that the script has no answer to."""
    lines, faults = text.splitlines(), []
    for line, following in zip(lines, [*lines[1:], ""], strict=False):
        is_followed = following.endswith(_UNHANDLED)
        if found := _COMPLAINT.match(line):
            source = _line_at(os.path.join(cwd, found["file"]), int(found["line"]))
            note = f"{found['file']}: line {found['line']}: {_UNHANDLED}"
            if _is_fault(found["words"], source, is_noted=note in lines or (is_followed and not source)):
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
    """With the lines that a backslash joins to it. Empty for a function that came in a variable."""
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
