"""Makes and recognises the ids of jobs, such as 20260131-235959-a01f2c, which also name their folders."""

import os
import re
import threading
import time

RUN_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{6}")


class _RunIds:
    """Makes ids that sort by age, down to a few milliseconds.

    Those of one process end in the same four digits, by which pruning groups a Launcher's calls.
    """

    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._lock, self._tick, self._ending = threading.Lock(), 0, os.urandom(2).hex()

    def __call__(self) -> str:
        with self._lock:
            self._tick = max(self._tick + 1, int(time.time() * 256))
            second, part = divmod(self._tick, 256)
        return f"{time.strftime('%Y%m%d-%H%M%S', time.localtime(second))}-{part:02x}{self._ending}"


new_run_id = _RunIds()
