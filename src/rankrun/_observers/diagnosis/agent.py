"""Passes on a rank's records, and monitors it once the driver asks, which a short job never does."""

from rankrun._agent import tree
from rankrun._agent.rank_process import RankProcess
from rankrun._observers.diagnosis.messages import Armed, AskRecord, Probed, Pulse, Record, Site, Watch


def attach(rank: RankProcess) -> None:
    marks: dict[int, int] = {}  # by process, of its last word

    def watch(order: Watch) -> None:
        from rankrun._observers.diagnosis.monitor import ProgressMonitor

        monitor = ProgressMonitor(rank, order, marks)
        rank.from_rank[Probed] = rank.from_rank[Pulse] = monitor.hear
        rank.on_close.append(monitor.close)

    def ask(question: AskRecord) -> None:
        if rank.is_python and not tree.is_stopped(rank.program_pid):
            rank.tell(question)
        elif rank.alive:
            rank.report(Record(rank.rank, question.round))

    rank.from_rank[Armed] = lambda armed: marks.update({rank.program_pid: armed.mark})
    rank.from_driver[Watch] = watch
    rank.from_driver[AskRecord], rank.from_rank[Record] = (
        ask,
        lambda record: rank.report(_with_source(record)),
    )


def _with_source(record: Record) -> Record:
    """Adds what the files say, which are read here, once for all of the node's ranks."""
    if not record.main:
        return record
    from rankrun._agent.stack_sampler import with_source
    from rankrun._model.stacks import is_ours
    from rankrun._observers.diagnosis import blocks

    def filled(site: Site) -> Site:
        frames = with_source([frame for frame in site.frames if not is_ours(frame.file)])
        return Site(frames, site.in_backward, blocks.around(frames, record.numbers or []))

    return record._replace(
        sites=list(map(filled, record.sites or ())), main=filled(record.main), numbers=None
    )
