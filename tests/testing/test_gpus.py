"""Which test gets which GPU."""

import os
import random
import secrets
import sys
import threading

import pytest

from rankrun._testing.gpus import GpuClaim


@pytest.mark.skipif(sys.platform != "linux", reason="the locks are Linux's")
def test_claims_never_overlap_and_all_get_their_turn(tmp_path):
    devices, run, done = ["0", "3", "GPU-a", "GPU-b"], secrets.token_hex(), []

    def work(seed):
        chance = random.Random(seed)
        for count in (chance.randint(1, 4) for _ in range(10)):
            claim = GpuClaim(devices, count, run, lambda: None)
            for action in (os.mkdir, os.rmdir):
                for device in claim.devices:
                    action(tmp_path / device)
            claim.release()
            done.append(len(claim.devices) == count)

    workers = [threading.Thread(target=work, args=[seed], daemon=True) for seed in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(30)
    assert done == [True] * 40


@pytest.mark.skipif(sys.platform != "linux", reason="the locks are Linux's")
def test_a_worker_gives_up_its_kept_gpus_before_it_waits():
    run = secrets.token_hex()
    kept = GpuClaim(["0", "1"], 1, run, lambda: pytest.fail("there was room"))
    claim = GpuClaim(["0", "1"], 2, run, kept.release)
    claim.release()
    assert claim.devices == ["0", "1"]
