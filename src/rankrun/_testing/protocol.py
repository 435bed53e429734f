"""Declares what a test's caller and its ranks say to each other. The agents pass it on unread.

One test on two ranks, of which rank 1 fails while rank 0 waits for it in a collective:

    rank 0                        caller                        rank 1
       <--------- RunTest ----------+---------- RunTest ---------->
       ---------- Begun ----------->|<--------- Begun -------------    the test's clock starts
       ---- StepDone setup passed ->|<- StepDone setup passed -----
       (in all_reduce)              |<--------- Raising -----------
                                    |<- StepDone call failed ------    it waits for PointSettled, in vain
                                    |<------ Disconnecting --------    which makes the all_reduce raise
       <------- WatchWaits ---------+--------- WatchWaits -------->
       --------- Raising ---------->|<-------- OrderDone ----------
       ------ Disconnecting ------->|
       ---- StepDone call lost ---->|                                  this only echoes rank 1's failure
       -------- OrderDone --------->|

A test that passes takes RunTest, Begun, two StepDone and OrderDone. Ranks that are reused wait for their next
order, and send Begun again only if that `loads`. Whatever the caller says goes to all ranks.
"""

from typing import Any, NamedTuple

from rankrun._wire.codec import ASIDE, message

# The phases of a test.
SETUP, SUBTEST, CALL, TEARDOWN = "setup", "subtest", "call", "teardown"

# How a step can end, the strongest first. EXPECTED is an expected failure. LOST is an error that shows
# only that a peer has gone.
FAILED, EXPECTED, SKIPPED, LOST, PASSED = KINDS = "failed", "expected", "skipped", "lost", "passed"

# What a rank's main thread may be waiting for. The first two are waits at the job's store, which no
# closed connection ends. NCCL's calls return at once, so with NCCL any line may wait for the DEVICE.
NEW_GROUP, STORE, COLLECTIVE, DEVICE, NOTHING = "group", "store", "collective", "device", ""

ItemKey = list[str]  # of a pytest test: its file, and its name in there


# What only pytest's ranks need


class PytestCommand(NamedTuple):
    """How the caller's pytest was started, so that another process can collect the same tests."""

    args: list[str]
    plugins: list[str]
    argv: list[str]
    options: dict[str, Any]  # as plugins have settled them since, such as a random seed
    xdist_worker: dict[str, Any] | None


class PytestItem(NamedTuple):
    """One of pytest's tests."""

    key: ItemKey
    location: list[Any]
    parameters: str  # a summary, which must come out the same on the rank
    temp: str  # the start of the paths of its temporary folders
    command: PytestCommand | None  # for new ranks only


@message(ASIDE)
class CollectFiles(NamedTuple):
    """Has a template collect these files. It travels as the data of a PreloadPlan."""

    command: PytestCommand
    files: list[str]
    temp: str  # pytest's base folder
    then: list[str]  # modules to import afterwards, since every rank would


# From the caller to a rank's main thread, between tests


@message(ASIDE)
class RunTest(NamedTuple):
    """Orders pytest's `item` to be run, or else the method that is pickled in the payload."""

    backend: str | None
    gpus: int  # for all ranks together
    last: bool  # the ranks exit afterwards
    following: ItemKey | None = None  # the fixtures that this test shares stay up
    coverage: dict[str, Any] | None = None  # the options with which to measure
    debug: bool = False  # a failure opens the debugger
    item: PytestItem | None = None
    loads: bool = False  # reused ranks may have to import its module, which is not on the test's clock


@message(ASIDE)
class TearDown(NamedTuple):
    """Orders reused ranks to tear down fixtures. Its fields are those of RunTest."""

    last: bool
    following: ItemKey | None = None
    coverage: dict[str, Any] | None = None


@message(ASIDE)
class CheckGroup(NamedTuple):
    """Orders one collective, whose result shows whether the ranks are still in step."""


@message(ASIDE)
class Disconnect(NamedTuple):
    """Has ranks that are done close their connections, since the others wait for them. It has no answer."""

    ranks: list[int]


# From the caller to a rank's link thread, during a test


@message(ASIDE)
class PointSettled(NamedTuple):
    """Ends the wait of the ranks at this point. Only the first word on a point counts."""

    point: str
    all_came: bool  # so they stay connected


@message(ASIDE)
class WatchWaits(NamedTuple):
    """Says that some rank is out of the test. Each answers with WaitingFor while it seems to wait."""


# From a rank


@message(ASIDE)
class Begun(NamedTuple):
    """Says that the rank has its group and begins its first test, or one that it had to load."""


@message(ASIDE)
class SetLimit(NamedTuple):
    """Restarts the test's clock, for pytest-timeout's `func_only`."""

    seconds: float


@message(ASIDE)
class Raising(NamedTuple):
    """Announces a StepDone that did not pass, which can take seconds to write up."""


@message(ASIDE)
class FaultRaised(NamedTuple):
    """Says that the next step failed with the error of `inject=`, which the test did not catch."""


@message(ASIDE)
class StepDone(NamedTuple):
    """Gives the rank's result for a phase or a subtest. The payload is the front end's own report."""

    phase: str
    point: str  # ranks that report the same point are in step there
    kind: str


@message(ASIDE)
class AwaitingPeers(NamedTuple):
    """Says that the rank will wait at this point, however long, for PointSettled."""

    point: str


@message(ASIDE)
class Disconnecting(NamedTuple):
    """Says that the rank closes its groups' connections, so that its peers' errors may be mere echoes."""


@message(ASIDE)
class WaitingFor(NamedTuple):
    """Says what the rank has been waiting for all through the last second, or NOTHING if it has moved."""

    what: str


@message(ASIDE)
class WarningGiven(NamedTuple):
    """Passes on a warning that pytest recorded."""

    module: str
    category: str
    text: str
    file: str
    line: int


@message(ASIDE)
class LinesMeasured(NamedTuple):
    """Carries the test's coverage in its payload, which has no limit on its size."""


@message(ASIDE)
class OrderDone(NamedTuple):
    """Ends the rank's part in an order.

    A payload is the report of a teardown that passed. That saves a StepDone, and messages are much of
    the cost of a test on reused ranks.
    """

    operations: int | None  # begun in the default group during the test; None if that group is gone
    in_step: bool = False  # the answer to CheckGroup
    has_unread_output: bool = False  # in its pipes


@message(ASIDE)
class BetweenOrders(NamedTuple):
    """Says that the rank has had no order for a second, so its peers may be waiting for it."""


# From a rank that then waits for the job to be stopped


@message(ASIDE)
class CannotRun(NamedTuple):
    """Skips the test, or fails its set-up."""

    why: str
    skip: bool


@message(ASIDE)
class CollectionDiffers(NamedTuple):
    """Says that the rank has no such test, or has it with other parameters."""

    rank: int
    names: list[str]  # of the tests that it found in the file
    errors: list[str]  # of its collection
    parameters: str | None  # None if the test is missing


@message(ASIDE)
class ExitPytest(NamedTuple):
    """Passes on a call of `pytest.exit`."""

    reason: str
    code: int | None


Order = RunTest | TearDown | CheckGroup  # each is answered with OrderDone
Refusal = CannotRun | CollectionDiffers | ExitPytest
