"""Runs in the processes of DistCall and TimedCall."""

import os
import time
import unittest
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

from rankrun._rank import pickles
from rankrun._rank.group import keep
from rankrun._rank.link import AgentLink
from rankrun._testing.shims import unittest_state
from rankrun._testing.unittest import bodies, case_pickle
from rankrun._wire.codec import ASIDE, message
from rankrun.compat._monai import DEFAULT_TIMEOUT
from rankrun.compat._outer import replace_job_variables


class Group(NamedTuple):
    backend: str | None
    init_method: str | None
    timeout: float
    variables: dict[str, str]


@message(ASIDE)
class CallBody(NamedTuple):
    """Its payload is the packed test or function."""

    outer: dict[str, str] | None  # for TimedCall, the variables that an enclosing job gave the caller


@message(ASIDE)
class BodyBegan(NamedTuple):
    """TimedCall's clock starts here, after the imports."""


@message(ASIDE)
class BodyReturned(NamedTuple):
    """Its payload is the pickled value."""

    seconds: float


def in_group(group: Group, body: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    import torch
    import torch.distributed as dist

    if not dist.is_available():
        raise unittest.SkipTest("this build of torch has no torch.distributed")
    os.environ.update(group.variables)
    if link := AgentLink.current:  # so that the store at this address is still known as the job's
        link.variables["MASTER_ADDR"] = os.environ["MASTER_ADDR"]
        link.all_meet = group.init_method != "no_init"
    if on_gpu := torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    if group.init_method != "no_init":
        if link and group.timeout == DEFAULT_TIMEOUT:
            link.harness_timeouts.add(group.timeout)
        dist.init_process_group(
            group.backend or ("nccl" if on_gpu and dist.is_nccl_available() else "gloo"),
            group.init_method,
            timedelta(seconds=group.timeout),
            world_size=int(os.environ["WORLD_SIZE"]),
            rank=int(os.environ["RANK"]),
        )
        keep(dist.group.WORLD)
    if link:  # gloo fails a peer that is still connecting to a rank that has gone
        link.linger = max(link.linger, 1.0)
    return body(*args, **kwargs)


def serve(link: AgentLink) -> None:
    """Runs the body that jobs.py sends, and then its clean-ups. It is the entry function of those jobs."""
    order, payload = link.hear()
    outer = order.outer
    if outer is not None:  # a mere child, which stands where its caller does
        replace_job_variables(outer)
    body, args, kwargs = case_pickle.unpack(payload)
    link.say(BodyBegan())
    began = time.monotonic()
    try:
        value = body(*args, **kwargs)
        seconds = time.monotonic() - began
    finally:
        if (case := bodies.case_of(args)) is not None:
            for cleanup in unittest_state.take_cleanups(case):
                cleanup()
    link.say(BodyReturned(seconds), pickles.pickle_value(None if outer is None else value))
