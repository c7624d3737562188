"""Lets the supervisor get the stack of a rank that holds the GIL in native code.

No Python thread of such a rank runs, so its heartbeat stops. The supervisor then sends a signal, whose
handler is faulthandler's and needs no GIL. The signal goes to the beating thread, since it would interrupt a
system call of the main one. faulthandler's timer is not used, as there is only one and a script may need it.
"""

import faulthandler
import os
from contextlib import suppress

from rigd.runtime import jobfiles


class Heartbeat:
    """The file's first line is the beating thread's id, and its modification time is the latest beat."""

    def __init__(self, folder: str, rank: int, thread_id: int) -> None:
        path = os.path.join(folder, jobfiles.heartbeat(rank))
        with suppress(FileNotFoundError):
            os.unlink(path)  # Another process may still be writing to the old file.
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._header_bytes = os.write(self._file, b"%d\n" % thread_id)
        faulthandler.register(jobfiles.STACK_SIGNAL, self._file)

    def beat(self) -> None:
        """Also drops a stack from a freeze that has passed. Neither step needs room on the disk."""
        os.ftruncate(self._file, self._header_bytes)
        os.utime(self._file)

    def stop(self) -> None:
        os.ftruncate(self._file, 0)
