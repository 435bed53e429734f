"""Tells a fault of the launcher's own machine from the loss of a node."""

import os
from collections.abc import Iterable

from rankrun._base.text import duration
from rankrun._driver.link import Link


def own_outage(lost: Link, links: Iterable[Link]) -> str:
    """What befell this machine, if that explains the loss of one of its links. Otherwise nothing."""
    if lost.lapse:
        return (
            f"it is the launcher's machine, where rankrun did not run for {duration(lost.lapse)}, so the "
            "nodes gave it up. Keep it from sleeping or being stopped, or raise --node-timeout."
        )
    elsewhere = [link for link in links if link.hello and link.hello.host != os.uname().nodename]
    machines = {link.hello.host for link in elsewhere if link.hello}
    # With one other machine, nothing shows which of the two was cut off.
    if len(machines) > 1 and lost in elsewhere and all(link.overdue for link in elsewhere):
        return (
            "it is the launcher's machine, and all other nodes fell silent together, so it was cut off from "
            "them or their whole network is down. Start rankrun nearer to them, or raise --node-timeout."
        )
    return ""
