"""Tells the driver that the program has come to its end, while threads or children keep the rank alive."""

from rankrun._rank.link import AgentLink
from rankrun._rank.shims import c10d, python_workers
from rankrun._wire.rank_messages import AskLingering, Lingering


def announce(link: AgentLink) -> None:
    """Call it before Python waits for them. Most ranks have none, and send nothing."""

    def tell(*_: object) -> None:
        if python_workers.may_linger() and not link.done:
            link.send(Lingering(link.rank, sum(c10d.operations_begun().values())))

    link.handlers[AskLingering] = tell
    tell()
