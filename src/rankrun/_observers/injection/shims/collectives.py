"""Hears of each operation that a process group is about to begin.

DDP begins its all-reduces in C++, where no patch of torch.distributed sees them, and the groups' counters
tell only afterwards. But every call of a ProcessGroup passes through the dispatcher, as a `c10d` operator.
So each of those gets a kernel for BackendSelect, a key that all calls have and that lies just above the
backends. The calls that list operators and pass one on with no Python frame are private.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from rankrun._observers.insight.shims import eager

APPLIES_TO = "torch 2.6 to 2.16"

_libraries: list[object] = []  # one that is freed takes its kernels back


def before_each_collective(callback: Callable[[], object]) -> None:
    """Calls back on the thread that begins it, once the program has loaded torch. The callback may raise."""

    def patch(module: ModuleType) -> None:
        torch: Any = sys.modules["torch"]
        tell, key = eager.hook(callback, may_raise=True), torch._C.DispatchKey
        backends = torch._C._dispatch_keyset_full_after(key.BackendSelect)

        def kernel_for(operator: Any) -> Callable[..., object]:
            def kernel(keys: Any, *args: object, **options: object) -> object:
                if not keys.has(key.Meta):  # a tracer's call reaches no peer
                    tell()
                return operator.redispatch_boxed(keys & backends, *args, **options)

            eager.never_compile(kernel)
            return kernel

        _libraries.append(library := module.Library("c10d", "IMPL"))
        for whole in torch._C._dispatch_get_all_op_names():
            space, _, name = whole.partition("::")
            operator = space == "c10d" and torch._C._dispatch_find_schema_or_throw(whole, "")
            if operator and "ProcessGroup" in str(operator.schema()):
                library.impl(name, kernel_for(operator), "BackendSelect", with_keyset=True)

    eager.when_loaded("torch.library", patch)
