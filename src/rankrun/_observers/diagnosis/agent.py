"""Gives each rank a ProgressMonitor once the driver asks for one, which a short job never does."""

from rankrun._agent.rank_process import RankProcess
from rankrun._observers.diagnosis.messages import Probed, Pulse, Watch


def attach(rank: RankProcess) -> None:
    farewells: list[Probed] = []  # of a rank that finished before anybody watched

    def watch(order: Watch) -> None:
        from rankrun._observers.diagnosis.monitor import ProgressMonitor

        monitor = ProgressMonitor(rank, order)
        rank.from_rank[Probed] = rank.from_rank[Pulse] = monitor.hear
        rank.on_close.append(monitor.close)
        while farewells:
            monitor.hear(farewells.pop())

    rank.from_driver[Watch], rank.from_rank[Probed] = watch, farewells.append
