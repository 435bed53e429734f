"""`outcomes.py MODULE` runs its tests with unittest, and writes each one's kind of end and its text."""

import json
import sys
import unittest
from pathlib import Path


class Result(unittest.TestResult):
    def startTest(self, test):
        super().startTest(test)
        outcomes[name(test)] = "passed", ""


def name(test):
    return test.id().partition(".")[2]


if __name__ == "__main__":
    outcomes, result = {}, Result()
    unittest.defaultTestLoader.loadTestsFromName(sys.argv[1]).run(result)
    for kind in ("failures", "errors", "skipped", "expectedFailures"):
        outcomes.update({name(test): (kind, text) for test, text in getattr(result, kind)})
    Path("outcomes.json").write_text(json.dumps(outcomes))
