"""Copies of installed code that every user can read and only their maker can change, under umask 022."""

import os
import shutil
from contextlib import suppress


def file(source: str | os.PathLike[str], target: str | os.PathLike[str]) -> None:
    status = os.stat(source)
    shutil.copyfile(source, target)
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))  # This keeps its .pyc file valid.
    if status.st_mode & 0o100:
        os.chmod(target, 0o755)


def tree(source: str | os.PathLike[str], target: str | os.PathLike[str]) -> None:
    for place, _, names in os.walk(source):
        folder = os.path.normpath(os.path.join(target, os.path.relpath(place, source)))
        os.makedirs(folder, exist_ok=True)
        for name in names:
            with suppress(FileNotFoundError):  # Another Python may just have renamed its temporary .pyc file.
                file(os.path.join(place, name), os.path.join(folder, name))
