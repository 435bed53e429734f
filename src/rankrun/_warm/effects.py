"""Holds back what an import does to the process, so that it happens when, and if, the program asks for it.

Each effect becomes a function on the step. Where the import would have acted otherwise had the program come
first, the step also gets a condition.
"""

import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from rankrun._warm import generators
from rankrun._warm.origins import top
from rankrun._warm.shims import import_spies, registrations
from rankrun._warm.step import Step

STREAMS = ("stdout", "stderr")


@contextmanager
def holding_back(step: Step) -> Iterator[None]:
    def is_libraries(module: str) -> bool:
        return top(module) not in sys.stdlib_module_names

    with ExitStack() as stack:
        for part in (_warnings, _signals, _finalizers, _output):
            stack.enter_context(part(step))
        stack.enter_context(import_spies.exit_handlers(is_libraries, step.effects.append))
        yield


def take_generators(step: Step, watch: generators.GeneratorWatch) -> None:
    """A generator that the import loads gets a seed of its own in each rank, unless the import seeds it."""
    seeded = watch.seeded()
    step.others.update(f"generator in {name}" for name in watch.used() if name not in seeded)
    step.effects += [partial(generators.reseed, name) for name in generators.MODULES if name in step.modules]
    step.effects += seeded.values()


@contextmanager
def _output(step: Step) -> Iterator[None]:
    unlogged: dict[Any, int] = {}  # the highest level of such a message, by logger

    def note(logger: Any, level: int) -> None:
        unlogged[logger] = max(level, unlogged.get(logger, 0))

    streams = [getattr(sys, name) for name in STREAMS]
    with import_spies.output(step.effects.append, note, step.others.add):
        before = [*map(sys.getrefcount, streams)]
        yield
        after = [*map(sys.getrefcount, streams)]
    # A logging handler keeps the stream that it finds, and not one that the program puts there.
    step.others.update(
        f"sys.{name}" for name, old, new in zip(STREAMS, before, after, strict=True) if new != old
    )
    quiet = {logger: level for logger, level in unlogged.items() if not logger.isEnabledFor(level)}
    inherited = (level for it, level in quiet.items() if _inherits_level(it))
    step.unlogged = max(inherited, default=0)
    step.conditions.append(
        lambda: "lowers the level of logging" * any(it.isEnabledFor(level) for it, level in quiet.items())
    )


@contextmanager
def _warnings(step: Step) -> Iterator[None]:
    """Lets every warning through meanwhile, since only a rank knows the filters that it must pass."""
    own: list[Callable[[], object]] = []

    def later(effect: Callable[[], object]) -> None:
        step.effects.append(effect)
        own.append(effect)

    def would_raise() -> str:
        try:
            with warnings.catch_warnings(record=True):
                for effect in own:
                    effect()
        except Warning:
            return "makes an error of a warning"
        return ""

    filters = list(warnings.filters)
    import_spies.set_warning_filters([])
    with import_spies.warned(later):
        yield
    if own:
        step.conditions.append(
            lambda: would_raise() if any(it[0] == "error" for it in warnings.filters) else ""
        )
    for effects in (step.effects, own) if warnings.filters else ():
        effects.insert(0, partial(_add_filters, list(warnings.filters)))
    import_spies.set_warning_filters(filters)


@contextmanager
def _signals(step: Step) -> Iterator[None]:
    interrupt = signal.getsignal(signal.SIGINT)
    if interrupt == signal.SIG_DFL:  # as a program finds it
        signal.signal(signal.SIGINT, signal.default_int_handler)
    handlers = {number: signal.getsignal(number) for number in range(1, signal.SIGRTMIN - 2)}
    yield
    for number, old in handlers.items():
        if (new := signal.getsignal(number)) != old and old is not None:
            signal.signal(number, old)
            step.effects.append(partial(_set_handler, number, new))
            step.conditions.append(partial(_has_other_handler, number, old))
    signal.signal(signal.SIGINT, interrupt)


@contextmanager
def _finalizers(step: Step) -> Iterator[None]:
    known = set(registrations.finalizers())
    yield
    step.finalizers = [finalizer for finalizer in registrations.finalizers() if finalizer not in known]
    for finalizer in step.finalizers:
        # torch's only take an operator back, which no rank does at its exit.
        if finalizer.atexit and getattr(finalizer.peek()[1], "__module__", "") != "torch.library":
            finalizer.atexit = False
            step.effects.append(partial(setattr, finalizer, "atexit", True))


def _inherits_level(logger: Any) -> bool:
    """Whether the root logger's level is the one that counts for it."""
    return logger.parent is None or (not logger.level and _inherits_level(logger.parent))


def _add_filters(added: list[Any]) -> None:
    import_spies.set_warning_filters(added + [entry for entry in warnings.filters if entry not in added])


def _set_handler(number: int, handler: Callable[..., object] | int | None) -> None:
    with suppress(ValueError):  # in another thread, where the library's own call would have failed too
        signal.signal(number, handler)


def _has_other_handler(number: int, old: object) -> str:
    """A library often passes a signal on to the handler that it found."""
    now = signal.getsignal(number)
    is_ours = not callable(now) or top(str(getattr(now, "__module__", ""))) == "rankrun"
    return "" if now == old or is_ours else f"handles {signal.Signals(number).name}"
