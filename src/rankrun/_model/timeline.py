"""The course of a job, as `timeline.json` in its log folder has it. Its size is bounded, whatever the job's.

The job's time is cut into periods, which grow longer as it goes on. A series has a row for each rank, and in
that a value for each period, or None where nothing is known. A reader takes a missing field as unknown.
"""

from typing import NamedTuple, TypedDict

TIMELINE = "timeline.json"
TIMELINE_FORMAT = 1

Series = list[list[float | None]]


class TimedAttempt(TypedDict):
    began: float  # seconds since the job's start
    ended: float


class HotLine(TypedDict):
    where: str  # file:line, the innermost of the program's own
    source: str  # may be empty
    doing: str  # running, loading (in a DataLoader) or waiting (for other ranks)
    seconds: float  # summed over all ranks
    rank: int  # the one with the most of those
    most: float  # its seconds


class Timeline(TypedDict):
    format: int
    attempts: list[TimedAttempt]  # the last ones, if there were very many
    times: list[float]  # when each period ended, in seconds since the job's start. The first begins at 0
    step: Series  # how many had ended by then, in that attempt
    step_seconds: Series
    waiting: Series  # the share of the period that it waited for other ranks, from 0 to 1
    loading: Series  # and that it was in a DataLoader
    cpu: Series  # cores in use by its own process
    memory: Series  # resident bytes of its own process, without mapped files
    gpu_memory: Series  # bytes in torch's CUDA tensors
    line: list[list[int | None]]  # where it mostly was, as an index into `lines`
    lines: list[HotLine]  # most seconds first


class RankProgress(NamedTuple):
    """How a rank did in the last few seconds."""

    step: int | None
    step_seconds: float | None
    waiting: float | None
    line: str  # file:line, or empty


class Progressed(NamedTuple):
    """Tells the observers of the rankrun that decides, every few seconds."""

    ranks: dict[int, RankProgress]
