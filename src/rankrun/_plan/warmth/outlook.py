"""What a program will do, in order, as far as that decides what may be imported ahead of it."""

from rankrun._plan.warmth import libraries
from rankrun._plan.warmth.finding import SourceFinder

_DYNAMO = "torch._dynamo"


class Outlook:
    """Imports count until the program may have changed something that they depend on.

    An import that may not happen, or not yet, counts only if no such change ever comes.
    """

    def __init__(self, finder: SourceFinder) -> None:
        self.change = ""  # the first such change, as the rest of a sentence about the program
        self.wants_dynamo = False
        self.init_is_torch = finder.framework in libraries.OF_TORCH
        self.knows_path = finder.same_python  # so a module that is not found here will not be there
        self._finder = finder
        self._certain: dict[str, None] = {}
        self._possible: dict[str, None] = {}
        self._against_dynamo = ""

    @property
    def settled(self) -> bool:
        """Nothing that follows can alter the steps."""
        return bool(self.change) and (bool(self._against_dynamo) or "torch" not in self._certain)

    def imports(self, module: str, name: str = "", *, certain: bool) -> None:
        """Of a known library."""
        package = module.partition(".")[0]
        if self.change or (self._finder.same_python and not self._finder.find(package)):
            return
        if package in libraries.MUST_COME_FIRST:
            self.changes(f"imports {package}")
        steps = ["torch"] if package in libraries.IMPLY_TORCH else [package, module, f"{module}:{name}"]
        noted = self._certain if certain else self._possible
        noted.update((step.rstrip(":"), None) for step in steps if libraries.may_preload(step))

    def sets(self, variable: str | None, where: str) -> None:
        """None stands for any variable."""
        if variable is None:
            self.changes(f"may set any variable {where}", unknown=True)
        elif libraries.imports_may_read(variable):
            self.changes(f"sets {variable} {where}", unknown=libraries.dynamo_may_read(variable))

    def changes(self, what: str, *, unknown: bool = False) -> None:
        """`unknown` if that may include the variables that torch._dynamo reads."""
        self.change = self.change or what
        if unknown:
            self._against_dynamo = self._against_dynamo or what

    def steps(self) -> list[str]:
        steps = dict(self._certain if self.change else self._certain | self._possible)
        if self.wants_dynamo and not self._against_dynamo and not {"torch", "transformers"}.isdisjoint(steps):
            steps[_DYNAMO] = None
        return list(steps)

    def why(self) -> str:
        """To follow "warm, because" or "cold, because"."""
        steps = self.steps()
        names = ", ".join(step for step in steps if step in libraries.PRELOADABLE)
        if not steps and self.change:
            return f"the program {self.change}, before it imports anything that could be preloaded"
        if not steps:
            return "the program imports nothing that is worth preloading"
        reason = (
            f"the program imports {names} before it {self.change or 'changes anything that an import reads'}"
        )
        if _DYNAMO in steps:
            return f"{reason}, and it will need {_DYNAMO}"
        if self.wants_dynamo and self._against_dynamo:
            return f"{reason}; each rank imports {_DYNAMO} itself, since the program {self._against_dynamo}"
        return reason
