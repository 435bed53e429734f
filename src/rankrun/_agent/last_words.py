"""Makes the news of a rank's end from its status and from what it last printed."""

import signal
from collections.abc import Callable

from rankrun._model import aborts, stacks
from rankrun._wire.messages import Exited

_LAST_WORDS = 4 << 10


def bad_end(rank: int, status: int, stderr: str, out_of_memory: Callable[[], bool], memory: int) -> Exited:
    words = aborts.without_backtraces(stacks.before_crash(stderr))[-_LAST_WORDS:]
    if status > 0:
        return Exited(rank, status, None, words)
    starved = status == -signal.SIGKILL and out_of_memory()
    return Exited(rank, None, -status, words, stacks.crashed_thread(stderr), starved, memory)
