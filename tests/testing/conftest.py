"""Runs small suites in a pytest of their own, and hands back what it reported for each test."""

import json
import textwrap

import pytest
from support.running import CHATTER

# A plugin of the inner pytest. Under xdist only the controller writes.
RECORDER = """
import json, os

def pytest_runtest_logreport(report):
    if "PYTEST_XDIST_WORKER" not in os.environ:
        word = report.outcome
        if hasattr(report, "wasxfail"):
            word = "xfailed" if report.skipped else "xpassed"
        elif report.failed and report.when != "call":
            word = "error"
        fields = [report.nodeid.rpartition("::")[2], report.when, word, report.longreprtext, report.sections]
        with open(os.path.join(os.path.dirname(__file__), "reports.jsonl"), "a") as file:
            print(json.dumps([*fields, hasattr(report, "context")]), file=file)
"""
HEADER = "import ctypes, logging, os, signal, sys, time, unittest, warnings\nimport pytest, rankrun\n"
TORCH = "import torch, torch.distributed as dist\n"


class Run:
    def __init__(self, result, reports):
        self.result, self.stdout = result, result.stdout.str()
        self.outcomes, self.texts, self.sections, self.subtests = {}, {}, {}, {}
        for name, when, word, text, sections, is_subtest in reports:
            if is_subtest:
                self.subtests.setdefault(name, []).append((word, text))
                continue
            if when == "call" or word != "passed":
                self.outcomes[name] = f"{self.outcomes.get(name, '')} {word}".strip()
            self.texts[name] = self.texts.get(name, "") + text
            self.sections[name] = {title: CHATTER.sub("", text) for title, text in sections}


class Suite:
    def __init__(self, pytester):
        self.pytester, self.path = pytester, pytester.path
        pytester.makepyfile(recorder=RECORDER)

    def write(self, source, name="test_it.py", torch=False):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(HEADER + TORCH * torch + textwrap.dedent(source))
        return self

    def run(self, *args):
        log = self.path / "reports.jsonl"
        log.write_text("")
        result = self.pytester.runpytest_subprocess("-p", "rankrun", "-p", "recorder", *args, timeout=150)
        return Run(result, [json.loads(line) for line in log.read_text().splitlines()])

    def lines(self, name):
        return (self.path / name).read_text().splitlines()


@pytest.fixture
def suite(pytester, monkeypatch):
    """Other plugins cost time, so a test names those that it wants with -p."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("COLUMNS", "150")
    for name in ("PYTEST_XDIST_WORKER", "PYTEST_XDIST_TESTRUNUID"):
        monkeypatch.delenv(name, raising=False)
    return Suite(pytester)
