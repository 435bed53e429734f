"""Makes the transport that a value of --via names, and imports its file only then."""

import sys
from contextlib import ExitStack

from rankrun._base.errors import UsageError
from rankrun._model.options import Options
from rankrun._transport.base import AgentRequest, Transport, TransportListener
from rankrun._transport.table import TRANSPORTS
from rankrun._wire.loop import Loop


def transport_for(
    via: str, loop: Loop, listener: TransportListener, hosts: list[str], options: Options, peer: str
) -> Transport:
    """Calls `transport` in the file of that name. Raises UsageError."""
    traits = TRANSPORTS[via]
    launcher = [] if traits.is_local else launcher_words(options.cmd, traits.launcher)
    file = "daemon" if traits.is_local and options.keep_warm and sys.platform == "linux" else via
    if options.image and options.keep_warm and not traits.runs_image:
        raise UsageError(
            "--keep-warm cannot be used with --image, whose container ends with the job. Leave it out."
        )
    if options.image and traits.is_local:
        file = "container.here"
    module = __import__(f"rankrun._transport.{file}", fromlist=["transport"])
    made: Transport = module.transport(
        AgentRequest(loop, listener, hosts, options, launcher, peer, ExitStack())
    )
    return made


def manifest_for(via: str, nodes: int, options: Options) -> dict[str, object] | None:
    """Returns what the transport would hand to a cluster, if it works so. Raises UsageError."""
    traits = TRANSPORTS[via]
    if not traits.runs_image:
        return None
    module = __import__(f"rankrun._transport.{via}", fromlist=["preview"])
    made: dict[str, object] = module.preview(launcher_words(options.cmd, traits.launcher), nodes, options)
    return made


def launcher_words(cmd: str | None, default: str) -> list[str]:
    import shlex  # a local job does without

    try:
        words = shlex.split(default if cmd is None else cmd)
    except ValueError as error:
        raise UsageError(
            f"--cmd is split like a shell's words, which failed ({error}). Check its quotes."
        ) from None
    if not words:
        raise UsageError(
            f'--cmd must name the command that starts a job, as in --cmd "{default or "slurm.pl"}".'
        )
    return words
