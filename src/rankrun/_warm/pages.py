"""Makes a template that forks often cheaper to fork, by moving its heap into huge pages.

Most of a fork and of a rank's exit goes on one table entry for each small page of the imports.
"""

import ctypes

from rankrun._base import kernel, proc

_HUGE = 2 << 20
_COLLAPSE = 25  # madvise, since Linux 6.1


def heap() -> list[int]:
    """Returns the address of each piece of the heap that can become one huge page."""
    pieces: list[int] = []
    for span, access, _, _, _, *name in map(bytes.split, proc.read("self/maps").splitlines()):
        start, end = (int(address, 16) for address in span.split(b"-"))
        if access == b"rw-p" and name in ([], [b"[heap]"]):
            pieces += range(-(-start // _HUGE) * _HUGE, end // _HUGE * _HUGE, _HUGE)
    return pieces


def collapse(piece: int) -> None:
    """Asks the kernel to make one huge page of a piece. A refusal only leaves the forks as slow as before."""
    kernel.libc.madvise(ctypes.c_void_p(piece), ctypes.c_size_t(_HUGE), _COLLAPSE)
