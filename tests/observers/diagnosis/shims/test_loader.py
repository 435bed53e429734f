"""The batch that a DataLoader waits for."""

import pytest

pytestmark = pytest.mark.torch


def test_each_wait_for_a_worker_has_its_own_batch(plain_torch):
    plain_torch.check("""
        import os, sys, threading
        from rankrun._observers.diagnosis.shims.loader import awaited_batch

        def gate(batch):
            until(lambda: os.path.exists(str(batch[0])))

        def awaited():
            return awaited_batch(sys._current_frames()[thread.ident])

        torch.multiprocessing.set_start_method("fork")
        batches = iter(torch.utils.data.DataLoader(range(2), num_workers=1, collate_fn=gate))
        (thread := threading.Thread(target=list, args=(batches,))).start()
        for number in range(2):
            until(lambda: (awaited() or (0, None))[1] == number)
            open(str(number), "x").close()
        thread.join()
        assert awaited_batch(sys._getframe()) is None
    """)
