"""What dynamo does with a hook."""

import pytest

pytestmark = pytest.mark.torch


@pytest.mark.slow
def test_a_hook_breaks_no_graph_and_is_never_compiled(plain_torch):
    plain_torch.check("""
        from torch._dynamo.utils import counters
        from rankrun._observers.insight.shims import eager

        seen = []
        hook = eager.hook(lambda x: seen.append(x.sum().item()))

        @torch.compile(backend="eager", fullgraph=True)
        def traced(x):
            hook(x)
            return x + 1

        traced(torch.ones(2))
        assert seen == []

        skipped = torch._dynamo.disable(lambda x: hook(x), recursive=False)
        counters.clear()
        torch.compile(lambda x: skipped(x), backend="eager")(torch.ones(2))
        assert seen == [2] and not counters["stats"]["unique_graphs"], (seen, counters)
    """)


def test_a_hook_keeps_its_error_and_does_nothing_during_a_capture(plain_torch):
    plain_torch.check("""
        from rankrun._observers.insight.shims import eager

        seen = []
        torch._C._has_cuda = True
        hook = eager.hook(lambda x: seen.append(1 / x))
        hook(0), hook(1)
        torch.cuda.is_initialized = torch.cuda.is_current_stream_capturing = lambda: True
        hook(2)
        assert seen == [1]
    """)
