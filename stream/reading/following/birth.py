"""When a file was created. A deleted file's inode number is soon given to another, so only this tells them apart."""

import ctypes
import os
import struct

# Python's `stat` has no such field on Linux, so this asks statx(2).
_statx = getattr(ctypes.CDLL(None), "statx", None)
_AT_FDCWD, _AT_EMPTY_PATH, _STATX_BTIME = -100, 0x1000, 0x800
_MASK_AND_BIRTH = struct.Struct("=I76xqI")


def birth_of(file: str | int) -> int | None:
    """In nanoseconds, of a path or an open file. None where the file system does not keep it, or there is no file."""
    if _statx is None:
        return None
    answer = ctypes.create_string_buffer(256)
    place = (file, b"", _AT_EMPTY_PATH) if isinstance(file, int) else (_AT_FDCWD, os.fsencode(file), 0)
    _statx(*place, _STATX_BTIME, answer)
    mask, seconds, nanoseconds = _MASK_AND_BIRTH.unpack_from(answer)
    return (seconds * 10**9 + nanoseconds or None) if mask & _STATX_BTIME else None
