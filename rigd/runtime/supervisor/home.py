"""The job's folder from the supervisor's side. Someone may delete it while the job runs.

The supervisor then lets go of the control FIFO. The daemon makes an empty folder, and this fills it.
"""

import errno
import json
import os
import time
from contextlib import suppress

from rigd.runtime import jobfiles

FOLDER_RETURNS_WITHIN_S = 120  # An outcome waits so long for a daemon to make the folder again.
_CONTROL_DRAFT = "control.draft"


class Home:
    def __init__(self, path: str, control: int) -> None:
        self._path = path
        self._control = control
        self._draft = os.open(jobfiles.OUTCOME_DRAFT, os.O_WRONLY)

    def take(self, ticket: str) -> jobfiles.Launch:
        """Takes the job, or raises FileNotFoundError and leaves it untaken."""
        with open(jobfiles.ticket_file(ticket)) as file:
            launch: jobfiles.Launch = json.load(file)
        os.pwrite(self._draft, jobfiles.TAKEN, 0)
        try:
            os.rename(jobfiles.ticket_file(ticket), jobfiles.LAUNCH)
        except FileNotFoundError:
            os.pwrite(self._draft, b" " * len(jobfiles.TAKEN), 0)
            raise
        return launch

    def is_gone(self) -> bool:
        return not self._has(jobfiles.CONTROL)

    def move_back(self) -> None:
        """Fills the folder if it is there. Either way, it replaces the file behind the control descriptor."""
        try:
            os.chdir(self._path)
            os.close(os.open(jobfiles.LAUNCH, os.O_WRONLY | os.O_CREAT, 0o600))
            with suppress(FileExistsError):
                os.mkfifo(_CONTROL_DRAFT, 0o600)
            other = os.open(_CONTROL_DRAFT, os.O_RDWR)
        except OSError:
            other = os.eventfd(0)  # It is never ready to be read.
        os.dup2(other, self._control, inheritable=False)
        os.close(other)
        # It gets its name last, since a FIFO with no reader means that the job has ended.
        with suppress(OSError):
            os.rename(_CONTROL_DRAFT, jobfiles.CONTROL)

    def record(self, outcome: jobfiles.Outcome) -> None:
        # The folder may have another draft by now, and the daemon's link is to this one.
        with suppress(OSError):
            os.pwrite(self._draft, json.dumps(outcome).encode(), 0)
        deadline = time.monotonic() + FOLDER_RETURNS_WITHIN_S
        while True:
            if self.is_gone():
                self.move_back()
            with suppress(FileNotFoundError):
                _write(outcome)
            if self._has(jobfiles.OUTCOME) or time.monotonic() > deadline:
                return
            time.sleep(0.1)

    def _has(self, name: str) -> bool:
        return os.path.exists(os.path.join(self._path, name))


def _write(outcome: jobfiles.Outcome) -> None:
    while True:
        try:
            with open(os.open(jobfiles.OUTCOME_DRAFT, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
                file.write(json.dumps(outcome).ljust(jobfiles.OUTCOME_BYTES))
                file.flush()
                os.fsync(file.fileno())
            os.replace(jobfiles.OUTCOME_DRAFT, jobfiles.OUTCOME)
            return
        except OSError as error:  # A copy-on-write file system needs new room even to overwrite a file.
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            time.sleep(1)
