"""The copy of rigd that supervisors, ranks and probes import."""

import hashlib
import os
import shutil
from collections.abc import Collection
from pathlib import Path

import rigd
from rigd.base import filecopy


def publish(folder: Path, boot_id: str, in_use: Collection[str | None]) -> str:
    """Returns a folder that holds the rigd package alone, so that rigd's torch never shadows a user's.

    It is a copy, so that an upgrade changes nothing under a running job. Each boot makes its own, since a
    power cut can leave files empty. The earlier copies go, but for those that are `in_use`.
    """
    source = Path(rigd.__file__).parent
    files = sorted(os.path.join(place, name) for place, _, names in os.walk(source) for name in names)
    versions = [(file, os.stat(file).st_mtime_ns) for file in files if "__pycache__" not in file]
    target = folder / hashlib.sha256(repr((boot_id, versions)).encode()).hexdigest()[:16]
    for other in folder.iterdir() if folder.exists() else ():
        if other != target and (other.suffix == ".new" or other.name not in in_use):
            if other.is_symlink():
                other.unlink()
            else:
                shutil.rmtree(other)
    if not target.exists():
        copy_to(target)
    return str(target)


def modules_in(folder: str) -> list[str]:
    return [
        os.path.join(place, name)
        for place, _, names in os.walk(folder)
        for name in names
        if name.endswith(".py")
    ]


def copy_to(target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.parent.chmod(0o755)
    draft = target.with_suffix(".new")
    try:
        filecopy.tree(Path(rigd.__file__).parent, draft / "rigd")
        shutil.rmtree(target, ignore_errors=True)
        draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)  # It would take the last of a disk that is nearly full.


def loader_variables() -> dict[str, str]:
    """Returns the variables that some builds of Python need in order to start at all."""
    return {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "PYTHONHOME") if name in os.environ}
