"""A stand-in for the agent's RankProcess, with its hooks and no process."""

from support.still_time import StillLoop


class StillRank:
    def __init__(self, rank=0):
        self.rank, self.pid, self.loop = rank, 2**30, StillLoop()  # above the highest pid that Linux gives
        self.program_pid = self.pid
        self.alive = self.is_python = True
        self.ending = self.is_command = self.signalled_group = False
        self.printed = 0
        self.from_driver, self.from_rank, self.on_exit, self.on_close = {}, {}, [], []
        self.told, self.reported, self.signals, self.dumped = [], [], [], []
        self.tell, self.report, self.stop = self.told.append, self.reported.append, self.signals.append

    def begin_dump(self):
        self.signals.append("dump")

    def end_dump(self):
        return self.dumped

    def release(self):
        self.signals.append("release")

    def end_store(self):
        """It serves none."""
