"""Settings of the whole process, for one that does nothing but pack."""

import ctypes
import gc
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_process() -> None:
    # A run makes millions of short-lived objects, and hardly a cycle.
    gc.set_threshold(100_000)
    # glibc would hand each batch's memory back to the system, and fault it in again for the next.
    with suppress(OSError, AttributeError):  # Other C libraries have no such call.
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 32 << 20)
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 8 << 20)
