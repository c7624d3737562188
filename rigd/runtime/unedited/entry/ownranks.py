"""The one check at run time for a script that starts its own ranks, and was started once for each card.

Every copy of such a script starts a whole group of ranks. So the job is stopped when a second copy starts
one, before either group has formed. One copy alone may, as when rank 0 starts an inference server. So may
any copy once it has joined the job's own group. Workers that join no group of several are never looked at.
"""

import fcntl
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from rigd.runtime import job, jobfiles
from rigd.runtime.unedited import hooks
from rigd.runtime.unedited.patching import patch

OTHER_COPIES_WAIT_S = 10  # How long the first copy's ranks wait to see whether another copy starts some too.
POLL_S = 0.05
_claim: int | None = None  # It stays open, and so locked, while this process is the rank.


def attach(brief: jobfiles.Brief) -> None:
    def before_join(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        rank, size = _place(args, kwargs)
        # What a rank starts after this inherits no such variable, and so is not checked.
        if size == "1" or not (copy := os.environ.pop(jobfiles.STARTED_AS_VARIABLE, None)):
            return
        is_child = os.getsid(0) != os.getpid()  # The supervisor starts each copy as a session's leader.
        # A child that only takes the place of its copy is the rank behind a wrapper such as `uv run`.
        if is_child and not ((rank, size) == (copy, str(brief["ranks"])) and _is_only(brief, copy)):
            _stop_if_others_start_ranks(brief, copy)

    if jobfiles.STARTED_AS_VARIABLE in os.environ:
        hooks.before_join(before_join)


def attach_torchrun(api: Any) -> None:
    """Checks as torchrun starts, since two of them would fail over one port before any rank joins."""

    def launch(call: Callable[..., Any], *args: Any) -> Any:
        if (copy := os.environ.pop(jobfiles.STARTED_AS_VARIABLE, None)) and (brief := job.read_brief()):
            _stop_if_others_start_ranks(brief, copy)
        return call(*args)

    if jobfiles.STARTED_AS_VARIABLE in os.environ:
        patch(api.elastic_launch, "__call__", launch)


def _stop_if_others_start_ranks(brief: jobfiles.Brief, copy: str) -> None:
    folder, deadline = Path(brief["folder"]), time.monotonic() + OTHER_COPIES_WAIT_S
    enough = 1 if os.environ.get("LOCAL_WORLD_SIZE") == "1" else 2  # The others may be on other machines.
    with suppress(OSError):
        (folder / f"copy{copy}.starts-ranks").touch()
    while len(list(folder.glob("copy*.starts-ranks"))) < enough:
        if time.monotonic() > deadline:
            return
        time.sleep(POLL_S)
    job.halt(brief, "own_ranks")


def _place(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, str]:
    """Returns the rank and the world size that a call of init_process_group asks for."""
    names = ("backend", "init_method", "timeout", "world_size", "rank")
    given = dict(zip(names, args, strict=False)) | kwargs
    in_url = dict(parse_qsl(urlsplit(str(given.get("init_method"))).query))

    def value(name: str) -> str:
        if given.get(name, -1) != -1:
            return str(given[name])
        return in_url.get(name) or os.environ.get(name.upper(), "")

    return value("rank"), value("world_size")


def _is_only(brief: jobfiles.Brief, copy: str) -> bool:
    """Returns False if another living process has inherited the same variables and joined first."""
    global _claim
    path = os.path.join(brief["folder"], f"rank{copy}.lock")
    try:
        _claim = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        fcntl.lockf(_claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True
