"""Puts back the files that a measuring run changed, from the journal that its processes kept."""

import json
import os
import shutil
from collections import Counter
from collections.abc import Container
from contextlib import suppress
from typing import Any

from rigd.runtime import jobfiles


def undo(pids: Container[int]) -> list[str]:
    """Returns the paths that stay changed. It runs in the job's folder, once every process has ended.

    `pids` are those that were running at the end. What an earlier command of a shell script has finished,
    such as preparing the data, stays done.
    """
    entries = []
    with suppress(OSError), open(jobfiles.JOURNAL) as journal:
        for line in journal:
            with suppress(ValueError):  # Its writer may have been killed in the middle.
                entries.append(json.loads(line))
    written: Counter[str] = Counter()
    restored: dict[str, bool] = {}
    for pid, change, path, *details in reversed(entries):
        if pid in pids and change == "wrote":
            written[path] += details[0]
        elif pid in pids:
            try:
                restored[path] = _reverse(change, path, details, written)
            except OSError:
                restored[path] = False
    return sorted(path for path, done in restored.items() if not done)


def forget() -> None:
    shutil.rmtree(jobfiles.SAVED, ignore_errors=True)
    with suppress(OSError):
        os.unlink(jobfiles.JOURNAL)


def _reverse(change: str, path: str, details: list[Any], written: Counter[str]) -> bool:
    """Undoes one change, and returns False if it cannot.

    A change may have been noted in the journal and then have failed, so each case allows for that.
    """
    if change == "made" and os.path.isdir(path) and not os.path.islink(path):
        os.rmdir(path)  # It stays if anything is in it, which may be another job's.
    elif change == "made" and os.path.lexists(path):
        os.unlink(path)
    elif change == "removed folder":
        os.makedirs(path, details[0], exist_ok=True)
    elif change == "renamed" and os.path.lexists(path) and not os.path.lexists(details[0]):
        os.rename(path, details[0])
    elif change == "saved":
        _restore(details[0], path)
    elif change == "appended" and os.path.exists(path):
        (size_before,) = details
        if os.path.getsize(path) != (size_before or 0) + written[path]:
            return False
        del written[path]
        if size_before is None:
            os.unlink(path)
        else:
            os.truncate(path, size_before)
    return True


def _restore(copy: str, path: str) -> None:
    """Replaces the file in one step, so that a full disk cannot leave it half written."""
    draft = f"{path}.rigd-{os.getpid()}"
    try:
        shutil.move(copy, draft)
        os.replace(draft, path)
    finally:
        with suppress(OSError):
            os.unlink(draft)
