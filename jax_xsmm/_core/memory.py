"""The process's memory."""

import ctypes
import platform

# The options of glibc's `mallopt`.
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_MAX, _ARENA_MAX = -1, -2, -4, -8
_HEAP_BYTES = 64 << 20  # Of a thread's arena, whose empty heaps are unmapped unless this much padding is asked for.


def _arenas(libc: ctypes.CDLL) -> int:
    """How many the threads have made so far."""
    text, size = ctypes.c_char_p(), ctypes.c_size_t()
    libc.open_memstream.restype = ctypes.c_void_p
    stream = ctypes.c_void_p(libc.open_memstream(ctypes.byref(text), ctypes.byref(size)))
    libc.malloc_info(0, stream)
    libc.fclose(stream)
    count = (text.value or b"").count(b"<heap nr=")
    libc.free(text)
    return count


def keep_memory() -> bool:
    """Tells the C library to keep freed memory, so that a step's buffers are not faulted in again at every step.

    It is for the whole process, whose resident memory then stays at its peak. Call it before any array is made or any
    thread is started.

    Returns:
        Whether it took full effect. Once another thread has run, as in a notebook, glibc keeps only buffers of up to
        64 MiB; start such a process with `MALLOC_ARENA_MAX=1`. Without glibc it does nothing.
    """
    if platform.libc_ver()[0] != "glibc":
        return False
    libc, options = ctypes.CDLL(None), {_ARENA_MAX: 1, _MMAP_MAX: 0, _TRIM_THRESHOLD: -1, _TOP_PAD: _HEAP_BYTES}
    return all([libc.mallopt(option, value) for option, value in options.items()]) and _arenas(libc) == 1
