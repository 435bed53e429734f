"""What the coordinating node and its followers work out in the same way."""

from rankrun._driver.context import JobContext
from rankrun._environ import network


def setup_of(context: JobContext) -> str:
    """The options that all nodes must share, as one would type them."""
    least, most, framework = context.plan.least, context.plan.most, context.options.framework
    nodes = str(most) if least == most else f"{least}:{most}"
    return f"--nnodes {nodes}" + (f" --framework {framework}" if framework != "torch" else "")


def interface_for(host: str) -> str:
    """For an address or a name of this machine; empty if it is neither."""
    return next(filter(None, map(network.interface_of, network.resolve(host))), "")
