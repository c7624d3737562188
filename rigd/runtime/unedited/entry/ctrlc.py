"""Lets a script that saves on SIGTERM alone save at Ctrl-C too.

Ctrl-C arrives as SIGINT, as under torchrun, and a script that leaves SIGTERM alone is not touched. One that
handles SIGTERM and has made no plan for SIGINT would die unsaved, so it gets SIGTERM in its place.
"""

import functools
import sys
from contextlib import suppress
from types import FrameType
from typing import Any

from rigd.runtime import jobfiles

_SCRIPT = "__main__"


def attach(signal: Any) -> None:
    install = signal.signal
    handlers_owner: str | None = None

    def on_sigint(number: int, frame: FrameType | None) -> None:
        if not callable(signal.getsignal(signal.SIGTERM)):
            raise KeyboardInterrupt
        if _is_loader_worker():  # Its rank needs batches until it has saved, and ends it afterwards.
            return
        while frame:
            if "KeyboardInterrupt" in frame.f_code.co_names and _owner(frame) in (_SCRIPT, handlers_owner):
                raise KeyboardInterrupt
            frame = frame.f_back
        signal.raise_signal(signal.SIGTERM)

    @functools.wraps(install)
    def install_and_follow(signalnum: int, handler: Any) -> Any:
        nonlocal handlers_owner
        before = install(signalnum, handler)
        if signalnum == signal.SIGTERM and callable(handler):
            # A library that finds a handler of the script's in place calls that one too.
            if not (handlers_owner == _SCRIPT and callable(before)):
                handlers_owner = _owner(sys._getframe(1))
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                install(signal.SIGINT, on_sigint)
        return before

    signal.signal = install_and_follow
    with suppress(ValueError):  # Only the main thread may set a handler.
        install(jobfiles.PATCHED_SIGNAL, lambda *_: None)


def _owner(frame: FrameType) -> str:
    """Returns the package whose code this is. All of the user's own files count as the script."""
    # Most programs never come here, and start sooner without this import.
    from rigd.runtime.unedited.process import is_users_code

    if is_users_code(frame.f_code.co_filename):
        return _SCRIPT
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_loader_worker() -> bool:
    get_worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return bool(get_worker_info and get_worker_info())
