"""The manual's examples run, its commands are understood, and its links lead somewhere."""

import re
import shlex

import pytest
from support.running import ROOT

from rankrun._cli import parser

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def found(pattern):
    return [
        pytest.param(page, match[1], id=f"{page.name}:{text.count(chr(10), 0, match.start()) + 1}")
        for page in PAGES
        for text in [page.read_text(encoding="utf-8")]
        for match in re.finditer(pattern, text, re.MULTILINE)
    ]


@pytest.mark.slow
@pytest.mark.torch
@pytest.mark.parametrize(("page", "code"), found(r"^```python\n((?:.*\n)*?)```"))
def test_python_examples(cli, page, code):
    """One that begins with its imports is whole. The rest are fragments, and need only compile."""
    compile(code, page.name, "exec")
    if code.startswith(("import ", "from ")) and "def test_" in code:
        assert " passed" in cli.python("-m", "pytest", cli.write(code, "test_example.py")).ok().stdout
    if code.startswith(("import ", "from ")) and ("Launcher(" in code or "def test_" not in code):
        cli.python(cli.write(code)).ok()


@pytest.mark.parametrize(("page", "line"), found(r"^(?:    |\$ )(?:\w+.* )?rankrun (-(?:.*\\\n)*.*)"))
def test_commands(page, line):
    values, program = parser.split(shlex.split(line.replace("\\\n", " ").replace("$", "0"), comments=True))
    assert program or values.get("help") or values.get("version")
    for word in program:
        assert not word.startswith("examples/") or (ROOT / word).exists()


@pytest.mark.parametrize(("page", "link"), found(r"\]\((?!https?:)([^)]+)\)"))
def test_links(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    assert target.exists()
    if anchor:
        headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
