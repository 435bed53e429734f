"""Runs seeded jobs with random faults. None may hang, leave a process or blame the wrong rank."""

import argparse
import collections
import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path

from cluster import Cluster, missing
from support import soak

from benchmarks.harness import prepare


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="that of the first job")
    parser.add_argument("--local", action="store_true", help="leave out the test cluster's transports")
    parser.add_argument("--no-torch", action="store_true", help="leave out the jobs that use gloo")
    options = parser.parse_args()
    if not options.local and (reason := missing()):
        parser.error(f"{reason}. With --local the soak runs without it.")

    prepare()
    began, counts, failed = time.monotonic(), collections.Counter(), []
    with contextlib.ExitStack() as stack:
        os.environ["XDG_STATE_HOME"] = stack.enter_context(tempfile.TemporaryDirectory(prefix="soak-"))
        cluster = None if options.local else stack.enter_context(Cluster(3))
        for seed in range(options.seed, options.seed + options.jobs):
            job = soak.draw(seed, ["local"] if options.local else soak.TRANSPORTS, not options.no_torch)
            counts[job.transport] += 1
            with tempfile.TemporaryDirectory(prefix="soak-") as folder:
                try:
                    soak.run(job, Path(folder), cluster)
                except (AssertionError, OSError) as error:
                    failed.append(seed)
                    print(f"\nFAILED {job}\n{error}\n", flush=True)
                    if cluster and job.transport != "local":
                        cluster.restore(*cluster.nodes)
            if counts.total() % 50 == 0:
                print(f"{counts.total()} jobs in {time.monotonic() - began:.0f} s", flush=True)
    print(", ".join(f"{count} {transport}" for transport, count in counts.most_common()))
    if failed:
        print(f"Repeat one with the same options and --jobs 1 --seed SEED. The seeds: {failed}")
    print(f"{options.jobs - len(failed)} passed, {len(failed)} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
