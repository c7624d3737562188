"""Checks that code is fit for root to run at each boot, and for every user's jobs to import."""

import json
import os
import stat
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_DESCRIBE = (
    "import json, sys, importlib.util as u; s = u.find_spec('rigd');"
    "print(json.dumps([sys.version_info[:2], sys.path, s and s.origin]))"
)


class Python(NamedTuple):
    path: Path
    version: tuple[int, ...]
    package: Path | None  # This is the folder from which it imports rigd.
    flaw: str | None


def inspect(path: Path) -> Python:
    """Describes an interpreter. One that a user could have changed is not run."""
    settings = [
        file for file in (path.parent.parent / "pyvenv.cfg", path.parent / "pyvenv.cfg") if file.exists()
    ]
    if found := next(filter(None, map(flaw, (path, *settings))), None):
        return Python(path, (), None, found)
    answer = subprocess.run([path, "-I", "-c", _DESCRIBE], capture_output=True, env={}, check=False)
    if answer.returncode:
        return Python(path, (), None, f"{path} does not run in a clean environment")
    version, entries, origin = json.loads(answer.stdout.splitlines()[-1])
    package = Path(origin).parent if origin else None
    folders = [folder for folder in (*map(Path, entries), package) if folder and folder.exists()]
    return Python(path, tuple(version), package, next(filter(None, map(flaw, folders)), None))


def flaw(path: Path) -> str | None:
    """Returns why a file or a tree is unfit, counting the folders above it and what its links lead to."""
    for each in (*_way_to(path), *_below(path)):
        status = each.lstat()
        readable = stat.S_IXOTH if stat.S_ISDIR(status.st_mode) else stat.S_IROTH
        if status.st_uid != 0:
            return f"{each} does not belong to root"
        if stat.S_ISLNK(status.st_mode):
            continue
        if status.st_mode & stat.S_IWOTH or (status.st_mode & stat.S_IWGRP and status.st_gid != 0):
            return f"{each} can be changed by others"
        if not status.st_mode & readable:
            return f"{each} cannot be read by every user"
    return None


def _way_to(path: Path, hops: int = 0) -> Iterator[Path]:
    for each in (*reversed(path.absolute().parents), path.absolute()):
        if not os.path.lexists(each):
            return
        yield each
        if each.is_symlink() and hops < 16:
            yield from _way_to(each.parent / os.readlink(each), hops + 1)


def _below(path: Path) -> Iterator[Path]:
    for place, folders, files in os.walk(path):
        for name in (*folders, *files):
            each = Path(place, name)
            yield from _way_to(each) if each.is_symlink() else (each,)
