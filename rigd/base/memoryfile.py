"""Unnamed files in memory. Some of conda's Pythons lack os.memfd_create."""

import ctypes
import os

_MFD_CLOEXEC = 1


def create(name: str) -> int:
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
