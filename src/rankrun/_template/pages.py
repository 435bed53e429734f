"""Makes a template that forks often cheaper to fork."""

import ctypes

from rankrun import _kernel

_HUGE = 2 << 20
_COLLAPSE = 25  # madvise, since Linux 6.1


def collapse() -> None:
    """Move the heap into huge pages, where the kernel will.

    Most of a fork and of a rank's exit goes on one table entry for each small page of the imports.
    """
    with open("/proc/self/maps", "rb") as maps:
        regions = [line.split() for line in maps]
    for span, access, _, _, _, *name in regions:
        start, end = (int(address, 16) for address in span.split(b"-"))
        start, end = -(-start // _HUGE) * _HUGE, end // _HUGE * _HUGE
        if access == b"rw-p" and name in ([], [b"[heap]"]) and start < end:
            _kernel.libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _COLLAPSE)
