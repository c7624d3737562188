"""The copy of rigd that supervisors, ranks and probes import."""

import hashlib
import os
import shutil
from pathlib import Path

import rigd
from rigd.base import filecopy


def publish(folder: Path, boot_id: str, alone: bool) -> str:
    """Returns a folder that holds the rigd package alone, so that rigd's torch never shadows a user's.

    It is a copy, so that an upgrade changes nothing under a running job. Each boot makes its own, since a
    power cut can leave files empty. With `alone`, no job is running, and the earlier copies go.
    """
    source = Path(rigd.__file__).parent
    files = sorted(os.path.join(place, name) for place, _, names in os.walk(source) for name in names)
    versions = [(file, os.stat(file).st_mtime_ns) for file in files if "__pycache__" not in file]
    target = folder / hashlib.sha256(repr((boot_id, versions)).encode()).hexdigest()[:16]
    folder.mkdir(exist_ok=True)
    folder.chmod(0o755)
    for other in folder.iterdir():
        if other != target and (alone or other.suffix == ".new"):
            if other.is_symlink():
                other.unlink()
            else:
                shutil.rmtree(other)
    if not target.exists():
        draft = target.with_suffix(".new")
        try:
            filecopy.tree(source, draft / "rigd")
            draft.rename(target)
        finally:
            shutil.rmtree(draft, ignore_errors=True)  # It would take the last of a disk that is nearly full.
    return str(target)


def loader_variables() -> dict[str, str]:
    """Returns the variables that some builds of Python need in order to start at all."""
    return {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "PYTHONHOME") if name in os.environ}
