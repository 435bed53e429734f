"""Runs, prints and saves the rows of each area. Exits with 1 if a target is missed."""

import argparse
import importlib
import json
import os
import platform
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from benchmarks import showing
from benchmarks.harness import ROOT, Bench, Measured, measure, prepare

RESULTS = ROOT / "benchmarks" / "results.json"
CHART = ROOT / "docs" / "benchmarks.svg"


def main():
    known = _areas()
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("areas", nargs="*", metavar="AREA", help=f"{', '.join(known)}; by default all")
    parser.add_argument("-k", default="", metavar="TEXT", help="only rows whose name holds this")
    parser.add_argument("--quick", action="store_true", help="few runs, to try things out; saves nothing")
    parser.add_argument(
        "--seconds", type=float, default=float("inf"), help="then a row ends, if it has 3 runs"
    )
    options = parser.parse_args()
    if unknown := set(options.areas) - set(known):
        parser.error(f"there is no area {', '.join(unknown)}; choose from {', '.join(known)}")

    prepare()
    print(_machine(), showing.LEGEND, showing.HEADING, sep="\n", flush=True)
    all_met = True
    for area in options.areas or known:
        print(f"\n{area}", flush=True)
        for index, row in enumerate(_run(area, options)):
            all_met &= row.met
            if not options.quick:
                _save([row], replaces=None if options.k or index else area)
    return 0 if all_met else 1


def _areas():
    """Read as text, so that one area's imports are not needed to run another."""
    files = sorted(Path(__file__).parent.glob("[!_]*.py"), key=lambda file: _place(file.stem))
    return [file.stem for file in files if "\ndef rows(" in file.read_text(encoding="utf-8")]


def _place(area):
    """Puts the headline figures first."""
    return area != "warm", area != "core", area


def _run(area, options):
    with tempfile.TemporaryDirectory(prefix="bench-") as name:
        os.environ["XDG_STATE_HOME"] = f"{name}/state"
        os.mkdir(folder := Path(name, "work"))
        for row in importlib.import_module(f"benchmarks.{area}").rows(Bench(folder, options.quick)):
            if options.k.lower() in row.name.lower():
                measured = measure(area, row, options.quick, options.seconds)
                print(showing.line(measured), flush=True)
                yield measured


def _save(measured, replaces):
    """Other rows keep their last results, so that areas can be measured one at a time."""
    saved = json.loads(RESULTS.read_text())["rows"] if RESULTS.exists() else []
    kept = [Measured(**row) for row in saved if row["area"] != replaces]
    rows = {(row.area, row.name): row for row in [*kept, *measured]}.values()
    rows = sorted(rows, key=lambda row: _place(row.area))
    lines = ",\n".join(json.dumps(row._asdict()) for row in rows)
    RESULTS.write_text(f'{{"machine": {json.dumps(_machine())}, "rows": [\n{lines}\n]}}\n')
    CHART.parent.mkdir(exist_ok=True)
    CHART.write_text(showing.chart(rows), encoding="utf-8")


def _machine():
    return (
        f"{len(os.sched_getaffinity(0))} cores, {platform.system()} on {platform.machine()},"
        f" Python {platform.python_version()}, torch {metadata.version('torch')}"
    )


if __name__ == "__main__":
    sys.exit(main())
