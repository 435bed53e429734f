"""Sets the hooks as the program loads torch. A program that never trains imports none of the checks."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from rankrun._observers.insight.shims import spies
from rankrun._observers.insight.steps import STEPS
from rankrun._observers.insight.training.messages import AskNonFinite, NonFinite
from rankrun._rank.link import AgentLink

if TYPE_CHECKING:
    from rankrun._observers.insight.training.trainee import Trainee


def serve(link: AgentLink) -> None:
    trainee: Trainee | None = None

    def make() -> "Trainee":
        nonlocal trainee
        from rankrun._observers.insight.training.trainee import Trainee

        trainee = Trainee(link)
        return trainee

    def tell(event: str) -> Callable[..., None]:
        return lambda *details: (trainee or make()).hear(event, *details)

    STEPS.listen(lambda optimizer: (trainee or make()).stepped(optimizer))
    spies.on_backward(tell("backward"))
    spies.on_ddp(tell("wrapped"), tell("forward"))
    spies.on_loader(tell("began"), tell("drawn"), tell("loaded"), tell("exhausted"))
    link.handlers[AskNonFinite] = lambda *_: link.send(NonFinite(link.rank))  # until there is a Trainee
