"""rankrun's speed targets, each measured beside its peer. See `python -m benchmarks --help`."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))  # for the test cluster and the runner
