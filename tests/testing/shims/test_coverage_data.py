"""coverage.py still saves what is added to the data of a running measurement."""

import subprocess
import sys

import pytest

MEASURE = """
import coverage
from rankrun._testing.shims import coverage_data

running = coverage.Coverage()
running.start()
coverage_data.data_of(running).add_lines({"/on/a/rank.py": [3, 5]})
running.stop()
running.save()
print(coverage_data.config_file_of(running))
"""


def test_added_lines_are_saved_where_the_configuration_says(tmp_path):
    coverage = pytest.importorskip("coverage")
    (tmp_path / ".coveragerc").write_text("[run]\ndata_file = saved\n")
    said = subprocess.check_output([sys.executable, "-c", MEASURE], cwd=tmp_path, text=True, timeout=60)
    assert tmp_path / said.strip() == tmp_path / ".coveragerc"
    data = coverage.CoverageData(str(tmp_path / "saved"))
    data.read()
    lines = data.lines("/on/a/rank.py")
    data.erase()  # which closes its database
    assert sorted(lines) == [3, 5]
