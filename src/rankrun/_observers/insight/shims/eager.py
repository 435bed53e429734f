"""Keeps a hook out of compiled code and CUDA graphs, and its errors out of the program.

`torch.compiler.disable` would break the graph, and importing it takes a second. So a hook does nothing where
dynamo traces it, and elsewhere dynamo's native part is told to skip its frame and those that it calls. Nor
does it run under a dispatch mode, which would count or trace its operators.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType, SimpleNamespace
from typing import Any

from rankrun._rank import loading

APPLIES_TO = "torch 2.6 to 2.16"

CALLER = 3  # frames from a callback of `followed_by` to the one that made the call


# Gets a hook's first argument, and returns True if it has done all that is needed. Between two operators the
# processor's caches are cold, and each call costs microseconds. It may call only native functions.
Shortcut = Callable[[Any], bool]


class _Listener:
    def __init__(self, gate: SimpleNamespace, tell: Callable[..., None], ended: Callable[..., None]) -> None:
        self.gate, self.tell, self.ended = gate, tell, ended

    def __reduce__(self) -> tuple[object, ...]:
        """cloudpickle copies a program's own optimizer class whole. The copy tells nobody."""
        return SimpleNamespace, (), {"gate": SimpleNamespace(is_open=False), "ended": id}


def when_loaded(name: str, patch: Callable[[ModuleType], object]) -> None:
    """Patches a module of torch's once it is loaded. Under a version that does not fit, it is left alone."""

    def carefully(module: ModuleType) -> None:
        with suppress(Exception):
            patch(module)

    loading.when_loaded(name, carefully)


def hook(
    callback: Callable[..., object], shortcut: Shortcut | None = None, *, may_raise: bool = False
) -> Callable[..., None]:
    """Returns a function that passes its arguments on in eager code. torch must be loaded."""
    torch: Any = sys.modules["torch"]
    set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame
    count_modes, has_cuda = torch._C._len_torch_dispatch_stack, torch._C._has_cuda

    def call(*args: object) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        try:
            may_capture = has_cuda and torch.cuda.is_initialized()
            if count_modes() or (may_capture and torch.cuda.is_current_stream_capturing()):
                return
            if shortcut and shortcut(args[0]):
                return
            before = set_eval_frame(None)
            try:
                callback(*args)
            finally:
                set_eval_frame(before)
        except Exception:
            if may_raise:  # an error in a check ends only the check
                raise

    never_compile(call)
    if shortcut:
        never_compile(shortcut)
    return call


def followed_by(
    plain: Callable[..., object],
    callback: Callable[[Any, Any], object],
    gate: SimpleNamespace | None = None,
    ended: Callable[[Any], object] = id,
    shortcut: Shortcut | None = None,
) -> Callable[..., object]:
    """Wraps a function, so that a hook gets the first argument and the result of each call.

    It does only while `gate.is_open`. `ended` gets the first argument of a call that raises StopIteration.
    """
    torch: Any = sys.modules["torch"]
    listener = _Listener(gate or SimpleNamespace(is_open=True), hook(callback, shortcut), hook(ended))

    @functools.wraps(plain)
    def followed(*args: object, **options: object) -> object:
        try:
            result = plain(*args, **options)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # without this frame
            if args and isinstance(error, StopIteration):
                listener.ended(args[0])
            raise
        # In this order, or dynamo would compile anew whenever the gate moves.
        if not torch.compiler.is_dynamo_compiling() and listener.gate.is_open and args:
            listener.tell(args[0], result)
        return result

    never_compile(followed)
    return followed


def preceded_by(plain: Callable[..., object], callback: Callable[[Any], object]) -> Callable[..., object]:
    """Wraps a function, so that a hook gets the first argument before each call, and may raise."""
    torch: Any = sys.modules["torch"]
    listener = _Listener(SimpleNamespace(is_open=True), hook(callback, may_raise=True), hook(id))

    @functools.wraps(plain)
    def preceded(*args: object, **options: object) -> object:
        if not torch.compiler.is_dynamo_compiling() and listener.gate.is_open and args:
            listener.tell(args[0])
        return plain(*args, **options)

    never_compile(preceded)
    return preceded


def never_compile(function: Callable[..., object]) -> None:
    """Has dynamo run this function's own frame as it is. It may still trace it as a part of a caller."""
    native: Any = sys.modules["torch"]._C._dynamo.eval_frame
    if hasattr(native, "set_code_exec_strategy"):
        strategy = native._FrameExecStrategy(native._FrameAction.SKIP, native._FrameAction.DEFAULT)
        native.set_code_exec_strategy(function.__code__, strategy)
    else:  # torch 2.6
        native.skip_code(function.__code__)
