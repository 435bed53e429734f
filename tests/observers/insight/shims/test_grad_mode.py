"""One thread's gradient mode, as another sees it."""

import pytest

pytestmark = pytest.mark.torch


def test_another_thread_sees_the_mode_and_finding_it_changes_nothing(plain_torch):
    plain_torch.check("""
        from concurrent.futures import ThreadPoolExecutor
        from rankrun._observers.insight.shims import grad_mode

        for first in (torch.enable_grad, torch.no_grad, torch.inference_mode):
            with first():
                before = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
                has_gradients = grad_mode.reader()
                assert (torch.is_grad_enabled(), torch.is_inference_mode_enabled()) == before
            for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
                with mode(), ThreadPoolExecutor(1) as other:
                    assert other.submit(has_gradients).result() is (mode is torch.enable_grad)
    """)
