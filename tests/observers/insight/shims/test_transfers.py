"""Sends and receives, which mark a rank as the stage of a pipeline."""

import pytest

pytestmark = pytest.mark.torch


def test_the_next_transfer_is_heard_of_and_then_torch_has_its_own_method_back(plain_torch):
    source = """
        from rankrun._observers.insight.shims import transfers

        start_group()
        heard, value, name = [], torch.tensor([float(RANK)]), "send" if RANK else "recv"
        real = vars(dist.ProcessGroup)[name]
        for number in (1, 2):
            transfers.on_next(lambda: heard.append(1))
            transfers.on_next(lambda: heard.append(1))
            dist.barrier()
            assert len(heard) == number - 1
            for _ in range(2):
                dist.send(value, 0) if RANK else dist.irecv(value, 1).wait()
            assert len(heard) == number and value.item() == 1 and vars(dist.ProcessGroup)[name] is real
    """
    plain_torch.check(source, ranks=2)
