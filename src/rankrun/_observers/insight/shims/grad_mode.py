"""Tells another thread whether the program's thread has gradients on, and so trains and does not evaluate.

torch keeps that in a thread-local structure, which Python can ask only of its own thread. This takes the
structure's address from libc10, and finds the bit by turning the mode off and on.
"""

import ctypes
import sys
from collections.abc import Callable

APPLIES_TO = "torch 2.6 to 2.16"

_STATE = "_ZN3c1013AutogradState13get_tls_stateEv"
_LONGEST = 64  # bytes


def reader() -> Callable[[], bool]:
    """Call it on the thread in question, which must outlive the result. Under other versions it may raise."""
    native = sys.modules["torch"]._C
    function = ctypes.PyDLL(native.__file__)[_STATE]
    function.restype = ctypes.c_void_p
    address, was = function(), native.is_grad_enabled()
    for place in range(_LONGEST):  # a byte at a time, so that none is read beyond the structure
        byte = ctypes.c_uint8.from_address(address + place)
        native._set_grad_enabled(not was)
        other = byte.value
        native._set_grad_enabled(was)
        if bit := byte.value ^ other:
            return lambda: bool(byte.value & bit)
    raise LookupError
