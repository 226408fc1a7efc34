"""Tells glibc to keep freed memory, for the commands and the benchmarks."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Otherwise each step's activations go back to the system, and are zeroed and faulted in again.

    This holds for the whole process, so the library never calls it by itself.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
