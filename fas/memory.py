"""Memory settings for the commands and the benchmarks. They hold for the whole process, so the library makes none."""

import atexit
import ctypes
import gc
import importlib
import platform
import sys

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Otherwise each step's activations go back to the system, and are zeroed and faulted in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def import_for_good(module: str) -> None:
    """Hides a large module's objects from the garbage collector, which would go through them again and again."""
    if module not in sys.modules:
        gc.disable()
        try:
            importlib.import_module(module)
        finally:
            gc.freeze()
            gc.enable()
            atexit.register(gc.unfreeze)  # or Triton's bindings report them as leaks
