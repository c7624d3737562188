"""A pseudo-terminal with rigctl on it, as a user has one."""

import fcntl
import os
import select
import struct
import subprocess
import termios
import time

from support.harness import BIN


class Terminal:
    def __init__(self, rig, *words, **env):
        self.keyboard, self.device = os.openpty()
        self.resize(24, 80)
        self.modes = termios.tcgetattr(self.device)
        self.shown = b""
        self._read_to = 0
        self.process = subprocess.Popen(
            ["setsid", "--ctty", BIN / "rigctl", *map(str, words)],
            cwd=rig.folder,
            env=rig.env(**{"SHELL": "/bin/bash", "HOME": str(rig.folder), **env}),
            stdin=self.device,
            stdout=self.device,
            stderr=self.device,
        )

    def resize(self, rows, columns):
        fcntl.ioctl(self.keyboard, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, keys):
        os.write(self.keyboard, keys.encode())

    def _read(self):
        if has_more := select.select([self.keyboard], [], [], 0.05)[0]:
            self.shown += os.read(self.keyboard, 2**16)
        return has_more

    def expect(self, words):
        deadline = time.monotonic() + 120
        while (found := self.shown.find(words.encode(), self._read_to)) < 0:
            assert time.monotonic() < deadline, self.shown
            assert self._read() or self.process.poll() is None or self._read(), self.shown
        self._read_to = found + len(words)

    def end(self):
        """Returns rigctl's exit code, after checking that the terminal is as it was."""
        deadline = time.monotonic() + 120
        while self._read() or self.process.poll() is None:
            assert time.monotonic() < deadline, self.shown
        assert termios.tcgetattr(self.device) == self.modes
        self.close()
        return self.process.returncode

    def close(self):
        os.close(self.keyboard)
        os.close(self.device)
