"""A node as the driver's shipping threads see it, and a way to deal with many of them at once."""

import threading
from collections import deque
from collections.abc import Callable, Iterable

from rankrun._shipping.line import CargoLine, LineCut
from rankrun._shipping.messages import Opened
from rankrun._shipping.waiting import WaitingCopy

LARGE = 100_000_000  # bytes whose transfer is worth a word
ROUNDS = 3  # for files that change while they travel

_AT_ONCE = 32


class Destination:
    def __init__(self, line: CargoLine, record: WaitingCopy, *, has_folder: bool = False) -> None:
        self.line, self.record, self.host = line, record, record.host
        self.has_folder = has_folder  # at the project's path, though not the driver's
        self.opened: Opened | None = None  # stays None if its own folder will do
        self.has_outputs = False  # ranks may have written there what has not come back
        self.in_use = False  # and processes may go on writing
        self.problem = ""  # a clause, once nothing more can be done with it


def leaders(nodes: Iterable[Destination]) -> list[Destination]:
    """Picks one node for each copy. Nodes that share a home have the same."""
    first: dict[str, Destination] = {}
    for node in nodes:
        if node.opened and not node.problem:
            first.setdefault(node.opened.claim, node)
    return list(first.values())


def each(nodes: Iterable[Destination], action: Callable[[Destination], object]) -> None:
    """Acts on those that have no problem. Raises the first error that is not a node's own."""
    queue, errors = deque(node for node in nodes if not node.problem), []

    def work() -> None:
        while queue:
            try:
                node = queue.popleft()
            except IndexError:
                return
            try:
                action(node)
            except LineCut as cut:
                node.problem = str(cut)
            except BaseException as error:
                node.line.cut("its transfer was called off.")  # it is in mid-sentence
                errors.append(error)

    # Not an executor, whose threads would keep the process from ending while a file server stalls.
    threads = [threading.Thread(target=work, daemon=True) for _ in range(min(len(queue), _AT_ONCE) - 1)]
    for thread in threads:
        thread.start()
    work()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
