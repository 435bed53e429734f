"""The table of faults, while the other ranks wait in `.item()` for a collective of NCCL's."""

import pytest
from support import faults
from support.nccl_jobs import HASTY_WATCHDOG, MARKS, REAL, one_host

pytestmark = MARKS


@pytest.mark.parametrize("name", faults.ON_NCCL)
def test_across_hosts_where_the_peers_abort(nccl, name):
    fault = faults.ON_NCCL[name]
    if fault.status == "timeout":  # the limit must not pass before torch and CUDA have started
        fault = fault._replace(words=(f"--timeout={45 if REAL else 12}",))
    faults.check(nccl, fault, "-n", faults.RANKS, env=HASTY_WATCHDOG)


@pytest.mark.parametrize("name", ["exception", "killed", "left-early"])
def test_on_one_host_where_the_peers_notice_nothing(nccl, name):
    faults.check(nccl, faults.ON_NCCL[name], "-n", faults.RANKS, env=one_host())
