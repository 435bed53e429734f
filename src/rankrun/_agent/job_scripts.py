"""Has job scripts in the style of Kaldi's slurm.pl cancel their jobs, at whatever point they are.

Such a script cancels in its handler of SIGINT and SIGTERM, but until it has its job's id the handler does
nothing. So the signal is repeated. It is kept from the script's children: an sbatch that is killed may have
submitted a job whose id nobody learns, and a killed scancel cancels nothing.
"""

import os
import signal
import time
from collections.abc import Callable, Mapping

from rankrun._agent import tree
from rankrun._base import proc

_REPEAT_TIME = 0.5
# A child that has run for longer is taken for the job itself, which a shell awaits before it runs its trap.
_ERRAND_TIME = 10.0


class Cancellation:
    def __init__(self, logs: Mapping[int, str], number: int, signal_group: Callable[[int], object]) -> None:
        """`logs` has each script's pid, which leads a process group, and the log that it was given.

        `signal_group` gets that pid once, when the signal is due to the whole group.
        """
        self._logs, self._number, self._signal_group = dict(logs), number, signal_group
        self._whole: set[int] = set()  # the groups that have had it
        self._next_round = 0.0

    def press(self) -> list[int]:
        """Sends what is due, and gives the groups that are not done. Call it until none is left."""
        if is_due := time.monotonic() >= self._next_round:
            self._next_round = time.monotonic() + _REPEAT_TIME
        for group, ages in self._members().items():
            # By the log's name, which a wrapper passes on to the real script and the job itself never gets.
            log = os.fsencode(self._logs[group])
            scripts = [pid for pid in ages if log in proc.read(f"{pid}/cmdline").split(b"\0")]
            # Perl ignores SIGINT while it runs a command, but keeps its handler of SIGTERM.
            heeding = [pid for pid in scripts if tree.handles(pid, signal.SIGTERM)]
            is_handled = heeding or any(tree.handles(pid, self._number) for pid in scripts)
            awaits_job = any(age > _ERRAND_TIME for pid, age in ages.items() if pid not in scripts)
            if group not in self._whole and (awaits_job or not is_handled):
                self._whole.add(group)
                self._signal_group(group)
            elif not is_handled:
                del self._logs[group]
            elif is_due:
                for pid in scripts:
                    tree.send(pid, signal.SIGTERM if pid in heeding else self._number)
        return list(self._logs)

    def _members(self) -> dict[int, dict[int, float]]:
        """Gives each group's processes, with the seconds for which they have run."""
        members: dict[int, dict[int, float]] = {group: {} for group in self._logs}
        for pid in proc.processes() if members else ():
            if (fields := proc.stat_fields(pid)) and int(fields[5]) in members:
                began = int(fields[22]) / os.sysconf("SC_CLK_TCK")
                members[int(fields[5])][pid] = time.clock_gettime(time.CLOCK_BOOTTIME) - began
        return members
