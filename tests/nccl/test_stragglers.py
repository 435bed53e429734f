"""Who waits for whom, where no rank waits inside a collective."""

import re

from support.nccl_jobs import MARKS

pytestmark = MARKS


def test_under_nccl_the_wait_is_seen_where_the_host_blocks(nccl):
    job = nccl.job("""
        start()
        weight = torch.nn.Parameter(torch.ones(8, device=device))
        optimizer, over = torch.optim.SGD([weight], lr=0), False
        while not over:
            time.sleep(0.02)
            if rank == 1:
                time.sleep(0.2)
            optimizer.step()
            flag = torch.tensor([float(os.path.exists("stop"))], device=device)
            dist.all_reduce(flag)
            over = flag.item()
        dist.destroy_process_group()
    """).wait_for("waiting for rank 1")
    (nccl.folder / "stop").touch()
    job.wait().ok()
    [finding] = nccl.report()["findings"]
    assert (finding["ranks"], finding["where"]) == ([1], nccl.place("sleep(0.2)"))
    assert re.match(r"ranks 0,2 spent \d+% ", finding["message"])
