"""Anonymous memory that other processes can map."""

import ctypes
import os

_MFD_CLOEXEC = 1
_LIBC = ctypes.CDLL(None, use_errno=True)


def create_memory_file(name: str) -> int:
    """The same as `os.memfd_create`, which conda's builds of Python lack."""
    descriptor: int = _LIBC.memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
