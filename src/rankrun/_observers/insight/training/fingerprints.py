"""Describes a few early iterations of each model, and then rare ones, for the driver to compare.

A model is a DistributedDataParallel, or else what one optimizer trains. Each counts its own iterations, so a
model that only one rank trains shifts nothing. Parameters are read in the backward pass and not after the
step, since some programs share them out in between. An iteration costs about a tenth more when described.
"""

import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from rankrun._observers.insight.shims import optimizers, parallel
from rankrun._observers.insight.shims.spies import GATE
from rankrun._observers.insight.steps import STEPS
from rankrun._observers.insight.training import probe
from rankrun._observers.insight.training.attention import Attention
from rankrun._observers.insight.training.messages import DIGITS, Fingerprint
from rankrun._observers.insight.training.tensors import (
    Reader,
    bytes_of,
    readable,
    sample,
    some,
    tensors_in,
    torch,
)
from rankrun._rank.link import AgentLink
from rankrun._rank.shims import c10d

_EARLY, _PERIOD = 4, 512  # iterations. Between these, each power of two is described
_ROUND = 1 << 32  # more steps than any model takes
_LONGEST_ITERATION = 8  # in steps, since another model may take several meanwhile
_MOST_MODELS, _MOST_AT_ONCE = 256, 8  # of those without a wrapper: a program may make optimizers without end


class _Iteration:
    """The samples of one, which are copies."""

    def __init__(self, number: int) -> None:
        self.number, self.step = number, -1  # until its backward pass
        self.parameters: list[Any] = []
        self.batch: list[Any] = []
        self.loss: list[Any] = []
        self.gradient: list[Any] = []
        self.generators: object = None  # their states as the wrapper was called
        self.is_random = False


class _Model:
    def __init__(self, owner: Any, key: str, members: list[int], *, is_wrapped: bool) -> None:
        self.owner, self.key, self.is_wrapped = weakref.ref(owner), key, is_wrapped
        self.size = len(members)
        self.gives_names = self.size > 1 and members[0] == torch.distributed.get_rank()
        self.iterations = self.next_described = 0
        self.has_new_phase = False  # an optimizer has come after the first few iterations
        self.described: _Iteration | None = None
        self.may_part = False
        self.operations = _operations_begun()  # as the last description ended

    def parameters(self) -> dict[str, Any]:
        """Returns those to compare. An optimizer rarely knows their names."""
        if self.is_wrapped:
            named = list(parallel.replicated(self.owner()).items())
        else:
            listed = enumerate(optimizers.parameters_of(self.owner()))
            named = [(f"{index} of the optimizer", one) for index, one in listed if one.requires_grad]
        return {name: found for name, one in some(named) if (found := readable(one)) is not None}


class Fingerprinter:
    def __init__(
        self,
        link: AgentLink,
        attention: Attention,
        inputs: Callable[[], list[Any]],
        note: Callable[[Any], object],
    ) -> None:
        """`inputs` gives the latest batch's tensors, and `note` gets one small gradient of each model."""
        self._link, self._attention, self._inputs, self._note = link, attention, inputs, note
        self._latest: list[_Model] = []  # those of the last step that was heard
        self._shared_steps = 0  # of wrapped models, which all replicas count alike
        self._reader = Reader()
        self._wrapped: weakref.WeakKeyDictionary[Any, _Model] = weakref.WeakKeyDictionary()
        self._trained: weakref.WeakKeyDictionary[Any, list[_Model]] = weakref.WeakKeyDictionary()
        self._plain: weakref.WeakKeyDictionary[Any, _Model] = weakref.WeakKeyDictionary()
        self._made: Counter[str] = Counter()  # how many models there have been of each kind
        self._plain_left = _MOST_MODELS
        self._due: list[_Model] = []  # whose parameters the next backward pass reads

    def wrapped(self, ddp: Any) -> None:
        members = torch.distributed.get_process_group_ranks(ddp.process_group)
        parameters = list(parallel.replicated(ddp).values())
        for earlier, model in self._wrapped.items():
            model.may_part |= earlier.module is ddp.module
        self._wrapped[ddp] = model = self._add(ddp, parameters, members, is_wrapped=True)
        if len(members) == self._world_size():  # all ranks are here, however their counts have drifted
            self._catch_up()
            self._shared_steps += _ROUND - self._shared_steps % _ROUND
        self._trained.clear()
        self._begin(model)

    def forward(self, ddp: Any, inputs: object) -> None:
        model = self._wrapped.get(ddp)
        if model and (iteration := model.described) and iteration.generators is None:
            iteration.batch, iteration.generators = _copies(tensors_in(inputs), 1024), _generators()

    def backward(self, loss: Any) -> None:
        while self._due:
            model = self._due.pop()
            if not (iteration := model.described) or model.owner() is None:
                continue
            iteration.step = STEPS.count
            iteration.parameters = _copies(list(model.parameters().values()))
            iteration.loss = _copies([loss])
            if iteration.generators is not None:
                iteration.is_random = iteration.generators != _generators()
            elif not model.is_wrapped:
                iteration.batch = _copies(self._inputs(), 1024)

    def stepped(self, optimizer: Any) -> None:
        self._catch_up()
        if (models := self._trained.get(optimizer)) is None:
            models = self._trained[optimizer] = self._models_of(optimizer)
        self._latest = models
        self._advance(1)
        for model in models:
            if (owner := model.owner()) is None:
                continue
            model.may_part |= model.is_wrapped and parallel.has_stepped_alone(owner)
            if model.described and model.described.step >= 0:
                self._describe(model, model.described)
            if model.iterations >= model.next_described and not model.described:
                self._begin(model)
            STEPS.spare = min(STEPS.spare, model.next_described - model.iterations - 1)
        self._reader.poll()

    def turn(self) -> int:
        """Returns a count of steps that is the same on all replicas."""
        self._catch_up()
        return self._shared_steps or STEPS.count

    def finish(self) -> None:
        self._reader.finish()

    def _catch_up(self) -> None:
        steps, STEPS.unheard = STEPS.unheard, 0
        self._advance(steps)

    def _advance(self, steps: int) -> None:
        for model in self._latest:
            model.iterations += steps
            self._shared_steps += steps * model.is_wrapped

    def _models_of(self, optimizer: Any) -> list[_Model]:
        parameters = optimizers.parameters_of(optimizer)
        known = set(map(id, parameters))
        models = [
            one for ddp, one in self._wrapped.items() if not known.isdisjoint(map(id, ddp.parameters()))
        ]
        for model in models:
            if model.iterations > _EARLY:  # only the ranks that begin this phase can still be compared
                model.key, model.has_new_phase = _digest(f"{model.key} {model.iterations}".encode()), True
        if models:
            return models
        if optimizer not in self._plain and self._plain_left and len(self._plain) < _MOST_AT_ONCE:
            self._plain_left -= 1
            everyone = list(range(self._world_size()))
            self._plain[optimizer] = self._add(optimizer, parameters, everyone, is_wrapped=False)
        return [self._plain[optimizer]] if optimizer in self._plain else []

    def _add(self, owner: Any, parameters: list[Any], members: list[int], *, is_wrapped: bool) -> _Model:
        kind = _digest(repr((is_wrapped, members, list(map(optimizers.whole_shape, parameters)))).encode())
        self._made[kind] += 1
        key = f"{kind}-{self._made[kind]}"
        model = _Model(owner, key, members if self._world_size() else [], is_wrapped=is_wrapped)

        def arrived(gradient: Any) -> None:
            self._note(gradient)
            if model.described and GATE.is_open:
                model.described.gradient = [gradient.detach().float().norm().reshape(1)]

        weakref.finalize(owner, probe.tap(parameters, self._attention, arrived)).atexit = False
        return model

    def _world_size(self) -> int:
        """Returns 0 unless torch's world is the job's. In any other, its ranks are not rankrun's."""
        dist = torch.distributed
        size: int = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 0
        return size if str(size) == self._link.variables.get("WORLD_SIZE") else 0

    def _begin(self, model: _Model) -> None:
        number = model.iterations
        rare = min(1 << number.bit_length(), number + _PERIOD - number % _PERIOD)
        model.next_described = number + 1 if number < _EARLY else rare
        if model.size > 1:
            model.described = _Iteration(number)
            self._due.append(model)
            self._attention.keep(_LONGEST_ITERATION)

    def _describe(self, model: _Model, iteration: _Iteration) -> None:
        model.described, owner, parameters = None, model.owner(), model.parameters()
        wrapper, gradients, is_compared = "", [], True
        if model.is_wrapped:
            wrapper = "bypassed" if iteration.generators is None else "used"
            model.may_part |= model.has_new_phase and wrapper == "bypassed"  # each rank tunes its own copy
            is_compared = not (model.may_part or parallel.may_part(owner))
        elif parallel.is_fully_sharded(optimizers.parameters_of(owner)):
            iteration.parameters = []
        else:
            gradients = [
                sample(found) for one in parameters.values() if (found := readable(one.grad)) is not None
            ]
            before, model.operations = model.operations, _operations_begun()
            if model.operations == before:  # these ranks do not work together
                return
        names = list(parameters) if model.gives_names else []
        parts = [iteration.parameters, iteration.batch, iteration.loss, iteration.gradient, gradients]
        counts = list(map(len, parts))

        def arrived(copies: list[Any]) -> None:
            rest = iter(copies)
            each, batch, loss, gradient, reduced = ([next(rest) for _ in range(count)] for count in counts)
            # A GPU's backward pass is not exactly repeatable.
            local = _checksum(loss) + _digest(" ".join(f"{one.item():.3g}" for one in gradient).encode())
            is_telling = gradient and any(one.any() for one in reduced)
            checksums = "".join(_checksum([one])[:DIGITS] for one in each) if is_compared else ""
            self._link.send(
                Fingerprint(
                    self._link.rank, model.key, model.size, number, step, wrapper, checksums, names,
                    local, _checksum(reduced) if is_telling else "", _checksum(batch), is_random,
                )
            )  # fmt: skip

        number, step, is_random = iteration.number, iteration.step, iteration.is_random
        self._reader.read([one for part in parts for one in part], arrived)


def _copies(tensors: Sequence[Any], count: int = 256) -> list[Any]:
    """Samples them. All of one kind are copied together, since each copy on a GPU is a launch."""
    samples = [sample(one, count) for one in map(readable, tensors) if one is not None]
    if len({(one.device, one.dtype) for one in samples}) != 1:
        return [one.clone() for one in samples]
    return list(torch.cat(samples).split([one.numel() for one in samples]))


def _checksum(copies: list[Any]) -> str:
    return _digest(b"".join(map(bytes_of, copies))) if copies else ""


def _digest(data: bytes) -> str:
    return f"{zlib.crc32(data):08x}"


def _generators() -> bytes:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    return b"".join(map(bytes_of, states))


def _operations_begun() -> int:
    return sum(c10d.operations_begun().values())
