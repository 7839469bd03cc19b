"""The process's memory."""

import ctypes
import platform

# The options of glibc's `mallopt`.
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_MAX, _ARENA_MAX = -1, -2, -4, -8
_HEAP_BYTES = 64 << 20  # Of a thread's arena, whose empty heaps are unmapped unless this much padding is asked for.


def keep_memory() -> bool:
    """Tells the C library to keep freed memory, so that a step's buffers are not faulted in again at every step.

    It is for the whole process, whose resident memory then stays at its peak. Call it before any array is made: the
    threads that run by then still map each buffer of over 64 MiB afresh.

    Returns:
        Whether it took effect. Without glibc it does nothing.
    """
    if platform.libc_ver()[0] != "glibc":
        return False
    options = {_ARENA_MAX: 1, _MMAP_MAX: 0, _TRIM_THRESHOLD: -1, _TOP_PAD: _HEAP_BYTES}
    return all([ctypes.CDLL(None).mallopt(option, value) for option, value in options.items()])
