"""Writes and reads a checkpoint. Its file is either whole or absent, and loading it runs no code from it."""

import copyreg
import errno
import functools
import os
import pickle
import sys
import types
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch

from rigd.base import text
from rigd.errors import BadInput
from rigd.runtime import job
from rigd.train import safeload

_ZIP_MAGIC = b"PK\x03\x04"
_PROTOCOL = 2  # torch's default, and the only one that `weights_only` reads.


class _Pickler(pickle.Pickler):
    """Writes a placeholder for what cannot be pickled, so that one lambda does not cost the checkpoint."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, torch.Tensor) or kind in copyreg.dispatch_table:
            return NotImplemented
        try:
            if isinstance(value, type | types.FunctionType):
                pickle.dumps(value, _PROTOCOL)
                return NotImplemented
            reduced = value.__reduce_ex__(_PROTOCOL)
            if isinstance(reduced, tuple) and any(each is kind for each in (reduced[0], *reduced[1][:1])):
                pickle.dumps(kind, _PROTOCOL)
        except (pickle.PicklingError, AttributeError, TypeError, RuntimeError):
            return functools.partial, (object,)
        return reduced


def write(path: str | os.PathLike[str], states: dict[str, Any]) -> None:
    """Writes the file, and warns of anything in it that `restore` would not bring back."""
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f"{target.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            pickle_module: Any = types.SimpleNamespace(__name__=__name__, Pickler=_Pickler)
            torch.save(states, file, pickle_module, _PROTOCOL)
            file.flush()
            os.fsync(file.fileno())
        _check(draft, states)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _check(path: Path, states: dict[str, Any]) -> None:
    def current(key: safeload.Key, _: str | None) -> object:
        value = safeload.value_at(states, key)
        if not (callable(value) or type(value) is object):
            _warn(
                f"{safeload.describe(key)} is a {type(value).__name__}, which cannot be saved. A resumed run "
                "keeps the value that the script gives it. Have state_dict() return plain values to save it."
            )
        return value

    try:
        with suppress(OSError, RuntimeError):  # Some file systems cannot map a file.
            _load(lambda: str(path), current, mmap=True)  # Mapped tensors are not read.
    except safeload.Unloadable as error:
        _warn(f"the checkpoint is saved, but Loop.load will refuse it: {error}. {_advice(error)}")
    except Exception as error:  # Training goes on, whatever the check meets.
        _warn(f"the checkpoint is saved, but it could not be read back: {error}.")


@functools.cache  # Each warning is given once.
def _warn(message: str) -> None:
    with suppress(OSError, ValueError):
        sys.stderr.write(job.format_lines(job.read_brief(), [f"warning: {message}"]))


def restore(path: str | os.PathLike[str], parts: dict[str, Any]) -> None:
    """Changes no part unless the whole file can be loaded."""
    state_of = functools.cache(lambda name: parts[name].state_dict())

    def current(key: safeload.Key, saved_name: str | None) -> object:
        if key[0] not in parts:
            return None  # That part is not loaded.
        value = safeload.value_at(state_of(key[0]), key[1:])
        function = value.func if isinstance(value, functools.partial) else value
        if saved_name and saved_name != (name := getattr(function, "__name__", type(function).__name__)):
            _warn(
                f"{safeload.describe(key)} was {saved_name} in the checkpoint, and stays {name} as in the "
                "script, since functions are not loaded. To use the saved one, set it before Loop.load."
            )
        return value

    with open(path, "rb") as file:
        try:
            states = _read(file, current)
        except safeload.Unloadable as error:
            raise BadInput(text.printable(f"{path} is not loaded: {error}."), _advice(error)) from None
        except Exception as error:
            # torch seeks before the start of a file that is cut short, which gives EINVAL.
            if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno != errno.EINVAL):
                raise
            cause = f"{path} is damaged, or was not written by Loop.save: {str(error).partition('. ')[0]}."
            raise BadInput(
                text.printable(cause), "Use an earlier checkpoint, or move this one away."
            ) from None
    if missing := [name for name in parts if not isinstance(states, dict) or name not in states]:
        raise BadInput(f"{path} holds no {missing[0]!r}.", "Load the same parts that Loop.save was given.")
    for name, part in parts.items():
        part.load_state_dict(states[name])


def _read(file: BinaryIO, current: safeload.Current) -> Any:
    def rewound() -> BinaryIO:
        file.seek(0)
        return file

    # Some versions of torch run code from its older formats, and from TorchScript, despite `weights_only`.
    if file.read(len(_ZIP_MAGIC)) != _ZIP_MAGIC:
        raise ValueError("it is not a zip archive")
    if "constants.pkl" in torch._C.PyTorchFileReader(rewound()).get_all_records():
        raise ValueError("it is a TorchScript archive")
    return _load(rewound, current, mmap=False)


def _load(source: Callable[[], str | BinaryIO], current: safeload.Current, mmap: bool) -> Any:
    # It goes through the CPU, or every rank would load rank 0's tensors onto card 0.
    with suppress(pickle.UnpicklingError):
        return torch.load(source(), "cpu", weights_only=True, mmap=mmap)
    return torch.load(source(), "cpu", safeload.pickle_module(current), weights_only=False, mmap=mmap)


def _advice(error: safeload.Unloadable) -> str:
    if not error.own_class:
        return "Load only files that you trust, and have state_dict() return tensors and plain values."
    name = text.printable(error.own_class.removeprefix("__main__."))
    return f"If that class is yours, call torch.serialization.add_safe_globals([{name}]) before Loop.load."
