"""Records what a process does to files while its job may turn out to be a measuring run.

The supervisor undoes it afterwards, so that the real run finds neither a checkpoint nor a folder or a log
that would not be there without the measuring. Each line is written before the change that it describes.
"""

import builtins
import functools
import io
import itertools
import json
import os
import shutil
import stat
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rigd.runtime import jobfiles

MOST_COPIED_BYTES = 2**30  # One process copies no more, since the copies go to the daemon's disk.
MOST_IN_PLACE_BYTES = 2**26  # A larger file that is opened for updating is most likely a data set.
# Downloads and compiled kernels are the same in any run, and the real run gains from them.
_CACHE_FOLDERS = (".cache", ".triton", "__pycache__", "site-packages", "torchinductor_")
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME")
_journal: "_Journal | None" = None


class _Journal:
    def __init__(self, folder: str) -> None:
        self.recording = True
        self._folder = folder
        self._busy = threading.local()
        self._numbers = itertools.count()
        self._copied_bytes = 0
        self.handlers: dict[str, Callable[..., None]] = {
            "open": self._on_open,
            "os.mkdir": lambda name, _, folder: self._on_new_name(name, folder),
            "os.remove": self._on_remove,
            "os.rename": self._on_rename,
            "os.rmdir": self._on_rmdir,
            "os.symlink": lambda _, link, folder: self._on_new_name(link, folder),
            "os.link": lambda _, link, __, folder: self._on_new_name(link, folder),
        }

    def audit(self, event: str, args: tuple[Any, ...]) -> None:
        if self.recording and not getattr(self._busy, "now", False):
            self._busy.now = True
            try:
                with suppress(OSError, ValueError, TypeError):  # The call itself is about to fail too.
                    self.handlers[event](*args)
            finally:
                self._busy.now = False

    def counting(self, file: Any) -> None:
        """Notes how much is appended, so that lines which another job has added meanwhile are never cut."""
        write, path = file.write, self._place(file.name, follow=True)

        def write_and_count(data: Any) -> Any:
            written = write(data)
            file.flush()  # The file is now in a reference cycle, and may be closed late or never.
            if self.recording:
                size = len(data.encode(file.encoding, file.errors)) if isinstance(data, str) else written
                with suppress(OSError):
                    self._note("wrote", path, size)
            return written

        if path:
            file.write = write_and_count

    def _on_open(self, file: Any, _mode: object, flags: int) -> None:
        if not flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT) or not (path := self._place(file, follow=True)):
            return
        if not os.path.exists(path):
            self._note(*(("appended", path, None) if flags & os.O_APPEND else ("made", path)))
        elif os.path.isfile(path) and not flags & os.O_EXCL:
            if flags & os.O_APPEND and not flags & os.O_TRUNC:
                self._note("appended", path, os.path.getsize(path))
            elif flags & os.O_TRUNC or os.path.getsize(path) <= MOST_IN_PLACE_BYTES:
                self._save(path, may_link=False)

    def _on_new_name(self, name: Any, folder: int | None) -> None:
        if (path := self._place(name, folder)) and not os.path.lexists(path):
            self._note("made", path)

    def _on_remove(self, name: Any, folder: int | None) -> None:
        if (path := self._place(name, folder)) and not stat.S_ISDIR(os.lstat(path).st_mode):
            self._save(path, may_link=True)

    def _on_rmdir(self, name: Any, folder: int | None) -> None:
        if path := self._place(name, folder):
            self._note("removed folder", path, stat.S_IMODE(os.stat(path).st_mode))

    def _on_rename(self, old: Any, new: Any, old_folder: int | None, new_folder: int | None) -> None:
        source, target = self._place(old, old_folder), self._place(new, new_folder)
        if target and os.path.lexists(target):
            self._on_remove(new, new_folder)
        if target:
            self._note(*(("renamed", target, source) if source else ("made", target)))

    def _save(self, path: str, may_link: bool) -> None:
        copy = os.path.join(self._folder, jobfiles.SAVED, f"{os.getpid()}-{next(self._numbers)}")
        with suppress(OSError):
            os.makedirs(os.path.dirname(copy), exist_ok=True)
            if may_link:
                with suppress(OSError):  # It may be on another file system.
                    os.link(path, copy, follow_symlinks=False)
            size_bytes = os.lstat(path).st_size
            if not os.path.lexists(copy) and self._copied_bytes + size_bytes <= MOST_COPIED_BYTES:
                self._copied_bytes += size_bytes
                shutil.copy2(path, f"{copy}.part", follow_symlinks=False)
                os.rename(f"{copy}.part", copy)
        self._note("saved", path, copy)

    def _place(self, name: Any, folder: int | None = None, follow: bool = False) -> str | None:
        """Returns the absolute path, or None for a file that is not to be put back."""
        if isinstance(name, int):
            return None
        base = os.getcwd() if folder is None or folder < 0 else f"/proc/self/fd/{folder}"
        parent, last = os.path.split(os.path.join(base, os.fsdecode(name)).rstrip(os.sep))
        path = os.path.join(os.path.realpath(parent), last)
        path = os.path.realpath(path) if follow else path
        roots = ("/dev", "/proc", "/sys", self._folder, *filter(None, map(os.environ.get, _CACHE_VARIABLES)))
        if any((path + os.sep).startswith(os.path.join(root, "")) for root in roots):
            return None
        parts = path.removeprefix(os.getcwd()).split(os.sep)
        return None if any(part.startswith(_CACHE_FOLDERS) for part in parts) else path

    def _note(self, *entry: object) -> None:
        path = os.path.join(self._folder, jobfiles.JOURNAL)
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            os.write(descriptor, (json.dumps([os.getpid(), *entry]) + "\n").encode())
        finally:
            os.close(descriptor)


def attach(_builtins: object) -> None:
    global _journal
    _journal = journal = _Journal(os.path.realpath(os.environ[jobfiles.JOURNAL_VARIABLE]))
    events, plain_open = frozenset(journal.handlers), io.open

    def audit(event: str, args: tuple[Any, ...]) -> None:
        """Python keeps it for good and calls it for each id(), where a method takes four times as long."""
        if event in events:
            journal.audit(event, args)

    sys.addaudithook(audit)

    class CountingOpen:
        """This is no function, since a function would become a method where a class keeps `open`."""

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            file = plain_open(*args, **kwargs)
            if journal.recording and "a" in str(getattr(file, "mode", "")):
                journal.counting(file)
            return file

        def __reduce__(self) -> str:
            return "open"

    builtins.open = io.open = functools.wraps(plain_open)(CountingOpen())


def attach_torch(torch: Any) -> None:
    _follow_native_writer(torch, "save", "f")


def attach_safetensors(module: Any) -> None:
    _follow_native_writer(module, "save_file", "filename")


def _follow_native_writer(module: Any, name: str, parameter: str) -> None:
    """Journals a function that opens its second argument outside Python, where no audit event tells."""
    from rigd.runtime.unedited.patching import patch

    def note_and_write(write: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if _journal:
            _journal.audit(
                "open", (args[1] if len(args) > 1 else kwargs.get(parameter), "w", os.O_WRONLY | os.O_TRUNC)
            )
        return write(*args, **kwargs)

    patch(module, name, note_and_write)


def stop() -> None:
    """Ends the recording, in a process that has turned out to be the real run."""
    os.environ.pop(jobfiles.JOURNAL_VARIABLE, None)
    if _journal:
        _journal.recording = False
