"""Attributes of a process that Python's os module does not reach."""

import ctypes
import os
import signal

_PR_SET_PDEATHSIG = 1
_PR_SET_SECUREBITS = 28
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38
_SECBIT_NOROOT_LOCKED = 0b11  # With these bits, uid 0 never again gains capabilities at exec.
_prctl = ctypes.CDLL(None, use_errno=True).prctl


def _set(option: int, value: int) -> bool:
    return not _prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def die_with_parent() -> None:
    _set(_PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    """Makes descendants whose parents end this process's children, so that none can slip away."""
    if not _set(_PR_SET_CHILD_SUBREAPER, 1):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def renounce_privileges() -> None:
    if os.geteuid() == 0:  # This fails only for a root that has too few capabilities to do even this.
        _set(_PR_SET_SECUREBITS, _SECBIT_NOROOT_LOCKED)
    _set(_PR_SET_NO_NEW_PRIVS, 1)
