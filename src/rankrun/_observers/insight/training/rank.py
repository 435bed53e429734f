"""Sets the hooks as the program loads torch. A program that never trains imports none of the checks."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rankrun._observers.insight.shims import optimizers, spies
from rankrun._observers.insight.steps import STEPS
from rankrun._observers.insight.training.messages import AskNonFinite, NonFinite
from rankrun._rank.link import AgentLink

if TYPE_CHECKING:
    from rankrun._observers.insight.training.trainee import Trainee


def serve(link: AgentLink) -> None:
    trainee: Trainee | None = None

    def tell(event: str) -> Callable[..., None]:
        def heard(*details: Any) -> None:
            nonlocal trainee
            if not trainee:
                from rankrun._observers.insight.training.trainee import Trainee

                trainee = Trainee(link)
            trainee.hear(event, details)

        return heard

    def stepped(optimizer: object) -> None:
        STEPS.stepped(optimizer)
        tell_step(optimizer)

    tell_step = tell("stepped")
    optimizers.after_each_step(stepped)
    spies.on_backward(tell("backward"))
    spies.on_ddp(tell("wrapped"), tell("forward"))
    spies.on_loader(tell("drawn"), tell("loaded"))
    link.handlers[AskNonFinite] = lambda *_: link.send(NonFinite(link.rank))  # until there is a Trainee
