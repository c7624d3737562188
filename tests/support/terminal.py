"""A program on a pseudo-terminal of its own."""

import fcntl
import os
import select
import struct
import subprocess
import termios
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress


class Terminal:
    def __init__(
        self, command: Sequence[object], env: Mapping[str, str], size: tuple[int, int] = (120, 40)
    ) -> None:
        self.output = ""
        self._fd, theirs = os.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", size[1], size[0], 0, 0))
        own = {"TERM": "xterm-256color", "COLORTERM": "truecolor", "LANG": "C.UTF-8"}
        env = {**{name: value for name, value in env.items() if name not in ("COLUMNS", "LINES")}, **own}
        self.process = subprocess.Popen(
            list(map(str, command)),
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            env=env,
            start_new_session=True,
        )
        os.close(theirs)

    def __enter__(self) -> "Terminal":
        return self

    def __exit__(self, *_error: object) -> None:
        self.process.terminate()
        self.finish()
        os.close(self._fd)

    def read(self, timeout_s: float) -> bool:
        """Returns whether anything came."""
        with suppress(OSError):  # it has ended
            if select.select([self._fd], [], [], timeout_s)[0]:
                self.output += os.read(self._fd, 2**16).decode(errors="replace")
                return True
        return False

    def wait_for(self, words: str, timeout_s: float = 30) -> None:
        deadline = time.monotonic() + timeout_s
        while words not in self.output:
            if not self.read(0.1) and (self.process.poll() is not None or time.monotonic() > deadline):
                raise TimeoutError(f"{words!r} did not appear, after {self.output[-2000:]!r}")

    def watch(self, seconds: float) -> None:
        """Reads the output for so long, and discards it."""
        deadline = time.monotonic() + seconds
        while (left_s := deadline - time.monotonic()) > 0:
            self.read(left_s)
            self.output = ""

    def type(self, keys: str) -> None:
        os.write(self._fd, keys.encode())

    def finish(self) -> int:
        while self.read(0.05) or self.process.poll() is None:
            pass
        return self.process.returncode
