"""The rank's part."""

from rankrun._observers.insight.steps import STEPS
from rankrun._rank.link import AgentLink


def serve(link: AgentLink) -> None:
    STEPS.watch()
