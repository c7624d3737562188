"""Notices a command that starts ranks of its own after rigd has started it once for each card.

rigctl recognises most such commands beforehand. Any other is ended here, before its ranks have met, and the
job starts again with the command once.
"""

import fcntl
import inspect
import multiprocessing
import os
from collections.abc import Callable
from types import CodeType
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import torch.multiprocessing

from rigd.runtime import job, jobfiles
from rigd.runtime.unedited import hooks, process
from rigd.runtime.unedited.patching import patch

_SPAWNING_LIBRARIES = ("accelerate.", "lightning.", "lightning_fabric.", "pytorch_lightning.")
_claim: int | None = None  # It stays open, and so locked, while this process is the rank.


def attach(brief: jobfiles.Brief) -> None:
    if jobfiles.STARTED_AS_VARIABLE not in os.environ:
        return

    def check_join(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not (started_as := os.environ.get(jobfiles.STARTED_AS_VARIABLE)):
            return
        rank, size = _place(args, kwargs)
        if size == "1" and not multiprocessing.parent_process():  # A program that prepares data may do that.
            return
        is_child = os.getsid(0) != os.getpid()  # The supervisor starts each rank as a session's leader.
        if is_child and not ((rank, size) == (started_as, str(brief["ranks"])) and _is_only(brief)):
            job.halt(brief, "own_ranks")
        # From here on it is a rank, and what it starts, such as an inference server, is its own affair.
        del os.environ[jobfiles.STARTED_AS_VARIABLE]

    def spawn(
        start: Callable[..., Any], fn: Any, args: Any = (), nprocs: int = 1, *more: Any, **kwargs: Any
    ) -> Any:
        if nprocs > 1 and jobfiles.STARTED_AS_VARIABLE in os.environ and _makes_ranks(fn):
            job.halt(brief, "own_ranks")
        return start(fn, args, nprocs, *more, **kwargs)

    hooks.before_join(check_join)
    for name in ("spawn", "start_processes"):
        patch(torch.multiprocessing, name, spawn)


def attach_torchrun(api: Any) -> None:
    def launch(call: Callable[..., Any], *args: Any) -> Any:
        if jobfiles.STARTED_AS_VARIABLE in os.environ and (brief := job.read_brief()):
            job.halt(brief, "own_ranks")
        return call(*args)

    if jobfiles.STARTED_AS_VARIABLE in os.environ:
        patch(api.elastic_launch, "__call__", launch)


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


def _is_only(brief: jobfiles.Brief) -> bool:
    """Returns False if another living process has inherited the same variables and joined first."""
    global _claim
    path = os.path.join(brief["folder"], f"rank{os.environ[jobfiles.STARTED_AS_VARIABLE]}.lock")
    try:
        _claim = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        fcntl.lockf(_claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _makes_ranks(function: Any) -> bool:
    """Returns True if a function that is about to be spawned joins a process group, itself or by a call."""
    if str(getattr(function, "__module__", "")).startswith(_SPAWNING_LIBRARIES):
        return True
    functions = [function]
    for each in functions:
        if inspect.isfunction(each) and process.is_users_code(each.__code__.co_filename):
            if "init_process_group" in (names := _names(each.__code__)):
                return True
            called = filter(inspect.isfunction, map(each.__globals__.get, names))
            functions.extend(other for other in called if other not in functions)
    return False


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(each) for each in code.co_consts if isinstance(each, CodeType)))
