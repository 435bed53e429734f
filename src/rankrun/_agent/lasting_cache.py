"""Keeps the libraries from one command to the next, and nothing of the user's own."""

from rankrun._agent.children import Children
from rankrun._agent.runtime import NodeRuntime
from rankrun._agent.template_cache import OnFailure, OnReady, TemplateCache
from rankrun._agent.template_process import Template
from rankrun._model.program import PreloadPlan
from rankrun._warm.review import is_understood
from rankrun._wire.loop import Loop
from rankrun._wire.messages import Message, NotPreloaded, Prepare
from rankrun._wire.template_messages import Preloaded, Review


class LastingCache(TemplateCache):
    """Holds two templates: the trunk, with the libraries, and for one command a branch that is its fork.

    Only pytest needs the branch. Its plan's last step collects the user's tests, which must not be kept.
    """

    def __init__(self, loop: Loop, children: Children) -> None:
        super().__init__(loop, children)
        self.libraries = TemplateCache(loop, children)
        self.libraries.lasting = True
        self._trunk: Template | None = None
        self._reviewed: Review | None = None

    @property
    def pids(self) -> set[int]:
        return super().pids | self.libraries.pids

    def warm_up(
        self,
        prepare: Prepare,
        runtime: NodeRuntime,
        ready: OnReady,
        failed: OnFailure,
        note: NotPreloaded | None = None,
    ) -> None:
        steps, exact, _ = prepare.preload
        needs_branch = bool(steps) and steps[-1].endswith("()")

        def branch(trunk: Template | None, note: NotPreloaded | None) -> None:
            self._trunk = trunk
            if trunk is None and steps[:-1]:
                ready(None, note)
            else:
                usable = [*(trunk.steps if trunk else ()), steps[-1]]
                whole = prepare._replace(preload=prepare.preload._replace(steps=usable))
                TemplateCache.warm_up(self, whole, runtime, ready, failed, note)

        def go_on(answer: Message | int | None) -> None:
            if answer is not None and answer != Preloaded(0, ""):
                self.libraries.forget()
            # What an earlier --preload named may have done anything, and this command did not ask for it.
            kept = self.libraries.template.steps if self.libraries.template and steps else []
            if not all(step in steps or is_understood(step) for step in kept):
                self.libraries.forget()
            plain = prepare._replace(preload=PreloadPlan(steps[:-1] if needs_branch else steps, exact))
            self.libraries.warm_up(plain, runtime, branch if needs_branch else ready, failed)

        review = Review(runtime.program._replace(args=[]), runtime.folder, runtime.env)
        if steps and review != self._reviewed:
            self._reviewed = review
            if self.libraries.template:
                return self.libraries.template.ask(review, go_on)
        go_on(None)

    def end_attempt(self, keep: bool) -> None:
        super().end_attempt(keep)
        self.libraries.end_attempt(keep)

    def end_visit(self) -> None:
        self.forget()
        self._reviewed = None

    def forget_all(self) -> None:
        self.forget()
        self.libraries.forget()

    def _parent(self) -> Template | None:
        return self._trunk
