"""Replaces a library's functions inside a user's job, without showing in tracebacks or in torch.compile."""

import functools
import os
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any

from rigd.base import paths

_OWN = paths.PACKAGE + os.sep
_DISABLER = os.path.join("torch", "_dynamo", "eval_frame.py")


def patch(owner: Any, name: str, around: Callable[..., Any], *aliases: Any) -> None:
    """Replaces a function with `around`, which gets the original and then its arguments.

    `aliases` are other modules that export it. Patch a function once: hooks.py has those that several
    parts follow.
    """
    original = getattr(owner, name)
    patched = functools.wraps(original)(hidden(around, original))
    for each in (owner, *aliases):
        setattr(each, name, patched)


def hidden(function: Callable[..., Any], *first: Any) -> Callable[..., Any]:
    """Returns the function with its first arguments bound, and kept out of tracebacks and torch.compile."""
    untraced: Callable[..., Any] | None = None

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal untraced
        if untraced is None and (disable := getattr(sys.modules.get("torch._dynamo"), "disable", None)):
            untraced = disable(function)
        try:
            return (untraced or function)(*first, *args, **kwargs)
        except BaseException as error:
            error.__traceback__ = _without_own_frames(error.__traceback__)
            raise

    return call


def keep_from_compiler(dynamo: Any) -> None:
    """Has the compiler skip this file, or it would compile a patch that is called from a skipped frame."""
    dynamo.trace_rules.add(__name__)


def is_patch_file(file: str) -> bool:
    """Returns True for rigd's files, and for the one through which a patch is hidden from the compiler."""
    return file.startswith(_OWN) or file.endswith(_DISABLER)


def _without_own_frames(trace: TracebackType | None) -> TracebackType | None:
    """Drops rigd's leading frames. An error of rigd's own keeps its last, so that it can be found."""
    while trace and trace.tb_next and _is_own(trace):
        trace = trace.tb_next
    return trace


def _is_own(trace: TracebackType) -> bool:
    file = trace.tb_frame.f_code.co_filename
    if file.endswith(_DISABLER) and trace.tb_next:
        return _is_own(trace.tb_next)
    return file.startswith(_OWN)
