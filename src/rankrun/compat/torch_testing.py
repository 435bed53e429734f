"""Stands in for MultiProcessTestCase of torch.testing._internal.common_distributed.

It is a subclass of torch's, which still runs the test in each rank and judges the exit codes. Only the way in
which the processes start and are waited for is rankrun's.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rankrun._base.lazy import importing
from rankrun.compat._torch_testing import starting as _starting

_starting.start_template()  # ahead of the next line, which takes this process as long

from rankrun.compat._torch_testing.shims import harness as _harness  # noqa: E402

if TYPE_CHECKING:
    from rankrun.compat._torch_testing.jobs import CaseJob

__all__ = ["MultiProcessTestCase"]
__unittest = __tracebackhide__ = True  # both runners hide this module's frames


class MultiProcessTestCase(_harness.TorchsCase):  # type: ignore[misc]
    """Runs each test on `world_size` new processes, once `setUp` has called `self._spawn_processes()`.

    They are forks of a process that has imported the libraries, and each imports the test's module itself.
    Add this class to the bases of a subclass of torch's own, such as DTensorTestBase, to have the same there.
    """

    __job: "CaseJob | None" = None

    def _spawn_processes(self) -> None:
        if _harness.starts_its_own(self):
            super()._spawn_processes()
            return
        with importing():
            from rankrun.compat._torch_testing.jobs import CaseJob

        self.__job = CaseJob(self)
        self.processes = list(self.__job.processes)
        # tearDown does not run if the rest of setUp raises, and many override it without calling torch's.
        self.addCleanup(self.__end, self.__job)

    def _fork_processes(self) -> None:
        """Forks this very process, since such tests may rely on all that setUp has done to it."""
        _harness.fork_processes(self)

    def _join_processes(self, fn: Callable[..., Any]) -> None:
        judge = super()._join_processes
        if self.__job:
            self.__job.join(fn, judge)
        else:
            judge(fn)

    def __end(self, job: "CaseJob") -> None:
        self.__job = None  # unittest keeps every case to the end of the suite
        job.close()
