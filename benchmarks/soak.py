"""Runs seeded jobs with random faults, healthy ones that look stuck, and ones with mismatched collectives.

None may hang, leave a process, be stopped though healthy, or blame the wrong rank. Then come trainings with
a slow rank, of which 95 in 100 must be found, and healthy ones on a busy machine, which must get no finding.
"""

import argparse
import collections
import contextlib
import itertools
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from cluster import Cluster, missing
from support import soak, soak_collectives, soak_timing
from support.leaks import Watch

from benchmarks.harness import prepare


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000, help="with faults, and as many with collectives")
    parser.add_argument("--trainings", type=int, default=100, help="with a slow rank, and as many without")
    parser.add_argument("--seed", type=int, default=0, help="that of the first job")
    parser.add_argument(
        "--only",
        choices=["faults", "collectives", "healthy", "mismatches", "stragglers", "quiet"],
        help="collectives are healthy jobs (even seeds) and mismatches (odd ones)",
    )
    parser.add_argument(
        "--at-once", type=int, default=16, help="jobs with collectives, or half as many healthy trainings"
    )
    parser.add_argument("--local", action="store_true", help="leave out the test cluster's transports")
    parser.add_argument("--no-torch", action="store_true", help="leave out the jobs that use gloo")
    options = parser.parse_args()
    with_faults = options.only in (None, "faults")
    if with_faults and not options.local and (reason := missing()):
        parser.error(f"{reason}. With --local the soak runs without it.")
    if options.no_torch and not with_faults:
        parser.error(f"--only {options.only} needs torch.")

    prepare()
    failed = faults(options) if with_faults else False
    if options.only in (None, "collectives", "healthy", "mismatches") and not options.no_torch:
        failed |= collectives(options)
    if options.only in (None, "stragglers") and not options.no_torch:
        failed |= trainings(options, 1, at_once=1, least=0.95)
    if options.only in (None, "quiet") and not options.no_torch:
        failed |= trainings(options, 0, at_once=max(options.at_once // 2, 1), least=1)
    return int(failed)


def faults(options):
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
        print(f"Repeat one with the same options and --only faults --jobs 1 --seed SEED. The seeds: {failed}")
    print(f"{options.jobs - len(failed)} passed, {len(failed)} failed")
    return bool(failed)


def collectives(options):
    parities = {"healthy": [0], "mismatches": [1]}.get(options.only, [0, 1])
    seeds = itertools.islice((n for n in itertools.count(options.seed) if n % 2 in parities), options.jobs)
    began, endings = time.monotonic(), []
    with tempfile.TemporaryDirectory(prefix="soak-") as folder:
        watch = Watch(folder)
        for ending in soak_collectives.side_by_side(seeds, Path(folder), min(options.at_once, options.jobs)):
            endings.append(ending)
            if ending.verdict in soak_collectives.FAILURES or options.jobs == 1:
                print(f"\n{ending}\n", flush=True)
            if len(endings) % 50 == 0:
                print(f"{len(endings)} jobs in {time.monotonic() - began:.0f} s", flush=True)
        left = watch.end_leaked_processes()
    counts = collections.Counter(ending.verdict for ending in endings)
    print(
        ", ".join(f"{counts[name]} {name}" for name in dict.fromkeys([*counts, *soak_collectives.FAILURES]))
    )
    if named := [ending for ending in endings if ending.verdict == "right rank"]:
        slowest = max(named, key=lambda ending: ending.seconds)
        print(
            f"The slowest of those with the right rank took {slowest.seconds:.1f} s: seed {slowest.job.seed}"
        )
    if failed := sorted(ending.job.seed for ending in endings if ending.verdict in soak_collectives.FAILURES):
        print(f"Repeat one with --only collectives --jobs 1 --seed SEED. The seeds: {failed}")
    if left:
        print("Left behind:", *left, sep="\n")
    print(f"{len(endings) - len(failed)} passed, {len(failed)} failed")
    return bool(failed or left)


def trainings(options, parity, at_once, least):
    """Jobs that run at once are what makes the machine busy."""
    seeds = itertools.islice((n for n in itertools.count(options.seed) if n % 2 == parity), options.trainings)
    counts, times = collections.Counter(), []
    with tempfile.TemporaryDirectory(prefix="soak-") as folder:
        for job, verdict, seconds, findings in soak_timing.side_by_side(seeds, Path(folder), at_once):
            counts[verdict] += 1
            if verdict in (soak_timing.RIGHT, soak_timing.SILENT):
                times.append(seconds)
            else:
                print(
                    f"{verdict}: {job}", *(finding["message"] for finding in findings), sep="\n", flush=True
                )
            if counts.total() % 20 == 0:
                print(f"{counts.total()} trainings, at a load of {os.getloadavg()[0]:.1f}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    if parity and times:
        print(f"Found after a median of {statistics.median(times):.1f} s, and at most {max(times):.1f} s")
    return len(times) < least * options.trainings


if __name__ == "__main__":
    sys.exit(main())
