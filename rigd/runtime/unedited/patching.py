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
    """`around` gets the original and then its arguments. `aliases` are other modules that export it."""
    original = getattr(owner, name)
    untraced: Callable[..., Any] | None = None

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        nonlocal untraced
        if untraced is None and (disable := getattr(sys.modules.get("torch._dynamo"), "disable", None)):
            untraced = disable(around)
        try:
            return (untraced or around)(original, *args, **kwargs)
        except BaseException as error:
            error.__traceback__ = _without_own_frames(error.__traceback__)
            raise

    for each in (owner, *aliases):
        setattr(each, name, patched)


def keep_from_compiler(dynamo: Any) -> None:
    """Or it would try to compile a patch that is called from a frame which it skips."""
    if add := getattr(getattr(dynamo, "trace_rules", None), "add", None):
        add(__name__)


def _without_own_frames(trace: TracebackType | None) -> TracebackType | None:
    """An error of rigd's own keeps its last frame, so that it can be found."""
    while trace and trace.tb_next and _is_own(trace):
        trace = trace.tb_next
    return trace


def _is_own(trace: TracebackType) -> bool:
    file = trace.tb_frame.f_code.co_filename
    if file.endswith(_DISABLER) and trace.tb_next:
        return _is_own(trace.tb_next)
    return file.startswith(_OWN)
