"""Works out which modules of an unfit import are at fault, and which can still be shared."""

from collections import defaultdict
from typing import NamedTuple

from rankrun._warm.origins import lineage, top


class Part(NamedTuple):
    """Modules of one package that an unfit library imports, and that are fit themselves."""

    modules: list[str]
    variables: dict[str, str]  # that the library has set by then, to constants of its own source


class Unfit(NamedTuple):
    why: str  # a clause, such as "lightning.fabric.utilities.rank_zero reads RANK"
    for_one_rank: bool  # a template that serves one rank alone may import it
    parts: list[Part]
    is_discreet: bool = False  # it changes nothing outside its own modules that a later import could notice
    variables: list[str] = []  # noqa: RUF012  (that the modules at fault read, and that may be why)


class ImportGraph:
    """Who imported whom during one step."""

    def __init__(self) -> None:
        self.imports: dict[str, set[str]] = defaultdict(set)
        self.writes: list[tuple[str, str, str | None]] = []  # a module, a variable, and its value if constant
        self.completed: dict[str, int] = {}  # the libraries' modules, each with the count of earlier writes
        self.reads: dict[str, set[str]] = defaultdict(set)
        self.is_discreet = False
        self.faults: dict[str, tuple[str, bool]] = {}  # what a module does, and whether one rank may

    def blame(self, module: str, predicate: str, *, for_one_rank: bool = False) -> None:
        if self.faults.get(module, ("", True))[1] > for_one_rank or module not in self.faults:
            self.faults[module] = predicate, for_one_rank

    def tainted(self, known: set[str]) -> set[str]:
        """Adds to the known ones and those at fault all that import one, or lie in a package that does."""
        users: dict[str, set[str]] = defaultdict(set)
        for module in {*self.imports, *self.completed}:
            for used in (*self.imports.get(module, ()), *lineage(module)[:-1]):
                users[used].add(module)
        found, unseen = set(), [*known, *self.faults]
        while unseen:
            if (module := unseen.pop()) not in found:
                found.add(module)
                unseen += users[module]
        return found

    def parts(self, tainted: set[str]) -> list[Part]:
        """Lists what the tainted modules import of the others."""
        writes = [
            (index, name, value) for index, (by, name, value) in enumerate(self.writes) if by in tainted
        ]
        # No template can know a value that such a module works out, so what follows is left to it.
        known = next((index for index, _, value in writes if value is None), len(self.writes))
        unshared = self.tainted(tainted | {name for name, count in self.completed.items() if count > known})
        wanted = {name for module in unshared for name in self.imports.get(module, ())} - unshared
        parts: list[Part] = []
        for module, count in self.completed.items():
            if module in wanted:
                variables = {name: str(value) for index, name, value in writes if index < count}
                if parts and (top(parts[-1].modules[0]), parts[-1].variables) == (top(module), variables):
                    parts[-1].modules.append(module)
                else:
                    parts.append(Part([module], variables))
        return parts

    def verdict(self) -> Unfit | None:
        if not self.faults:
            return None
        module, (predicate, for_one_rank) = min(self.faults.items(), key=lambda fault: fault[1][1])
        tainted = self.tainted(set())
        is_discreet = self.is_discreet and not any(by in tainted for by, _, _ in self.writes)
        variables = [] if for_one_rank else sorted({name for it in tainted for name in self.reads[it]})
        return Unfit(f"{module} {predicate}", for_one_rank, self.parts(tainted), is_discreet, variables)
