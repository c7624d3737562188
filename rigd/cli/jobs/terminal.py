"""Lends this terminal, or this standard input, to a job.

It talks to the job's supervisor directly, so a restart of the daemon does not interrupt it.
"""

import os
import select
import signal
import socket
import sys
import termios
import tty
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING

from rigd.base import memoryfile
from rigd.cli.common import note
from rigd.cli.jobs import attach, submit
from rigd.cli.jobs.screenmodes import ScreenModes
from rigd.client import Client
from rigd.errors import RigError
from rigd.runtime import jobfiles, terminalwire

if TYPE_CHECKING:
    from rigd.client import records

INTERRUPTS = {signal.SIGINT, signal.SIGHUP, signal.SIGTERM, signal.SIGQUIT}
READ_BYTES = 2**16
SIZE_EVERY_S = 0.1
_STDIN, _STDOUT = 0, 1


class Session:
    def __init__(self, client: Client, job: "records.JobAnswer") -> None:
        self.is_terminal = os.isatty(_STDIN) and os.isatty(_STDOUT)
        self._client = client
        self._job = job
        self._connection: socket.socket | None = None
        self._rest = memoryfile.create("rigd-output")
        self._unsent = bytearray()
        self._has_input = True
        self._size = self._read_size()
        self._modes = ScreenModes()

    def follow(self, takes_input: bool = True) -> "records.JobAnswer":
        """Returns the job once it has ended. After an interrupt it can be called again."""
        while True:
            if not self._connection:
                self._job = (
                    submit.until_started(self._client, self._job, INTERRUPTS) if takes_input else self._job
                )
                self._connect()
            if self._connection:
                with self._raw_terminal() if self.is_terminal and takes_input else nullcontext():
                    self._relay(self._connection, takes_input)
                self._connection.close()
                self._connection = None
            attempt = self._job["attempt"]
            while self._is_running(attempt):
                self._job = attach.wait_for(self._client, self._job["id"], "ended", timeout_s=0.5)
            if attach.has_ended(self._job):
                return self._job
            self._job = attach.wait_for(self._client, self._job["id"], "started", timeout_s=0.5)

    def _is_running(self, attempt: int) -> bool:
        return self._job["state"] == "running" and self._job["attempt"] == attempt

    def _connect(self) -> None:
        attempt = self._job["attempt"]
        while self._is_running(attempt):
            with suppress(FileNotFoundError, ConnectionRefusedError):
                self._connection = _connection_in(self._job["terminal_folder"] or "")
                break
            self._job = attach.wait_for(self._client, self._job["id"], "ended", timeout_s=0.02)
        modes = termios.tcgetattr(_STDIN) if self.is_terminal else None
        hello = terminalwire.Hello(modes=modes, size=self._size)
        self._unsent = bytearray(terminalwire.json_frame(terminalwire.HELLO, hello))
        os.ftruncate(self._rest, os.lseek(self._rest, 0, os.SEEK_SET))
        with suppress(ConnectionError):
            if self._connection:
                del self._unsent[: socket.send_fds(self._connection, [self._unsent[:1]], [self._rest])]

    @contextmanager
    def _raw_terminal(self) -> Iterator[None]:
        before = termios.tcgetattr(_STDIN)
        try:
            tty.setraw(_STDIN, termios.TCSADRAIN)  # What has been typed ahead is kept.
            yield
        finally:
            with suppress(OSError, termios.error):
                termios.tcsetattr(_STDIN, termios.TCSADRAIN, before)
                os.write(_STDOUT, self._modes.undoing())

    def _relay(self, connection: socket.socket, takes_input: bool) -> None:
        while True:
            reads = [
                connection.fileno(),
                *([_STDIN] if takes_input and self._has_input and not self._unsent else []),
            ]
            readable, writable, _ = select.select(
                reads, [connection] if self._unsent else [], [], SIZE_EVERY_S
            )
            if (size := self._read_size()) != self._size:
                self._size = size
                self._unsent += terminalwire.json_frame(terminalwire.SIZE, size)
            if _STDIN in readable:
                self._take_input()
            if writable:
                with suppress(BlockingIOError, ConnectionError):
                    del self._unsent[: connection.send(self._unsent, socket.MSG_DONTWAIT)]
            if connection.fileno() in readable:
                output = b""
                with suppress(ConnectionError):
                    output = connection.recv(READ_BYTES)
                self._show(output or os.pread(self._rest, os.fstat(self._rest).st_size, 0))
                if not output:
                    return

    def _show(self, output: bytes) -> None:
        if self.is_terminal:
            self._modes.follow(output)
        sys.stdout.buffer.write(output)
        sys.stdout.buffer.flush()

    def _take_input(self) -> None:
        typed = b""
        with suppress(OSError):
            typed = os.read(_STDIN, READ_BYTES)
        if self.is_terminal and not typed:  # The terminal has been closed.
            raise KeyboardInterrupt
        self._has_input = bool(typed)
        frame = terminalwire.frame(terminalwire.INPUT if typed else terminalwire.END_OF_INPUT, typed)
        self._unsent += frame

    def _read_size(self) -> list[int]:
        with suppress(OSError):
            if self.is_terminal:
                columns, rows = os.get_terminal_size(_STDOUT)
                return [rows, columns]
        return [0, 0]


def _connection_in(folder: str) -> socket.socket:
    with ExitStack() as always, ExitStack() as on_failure:
        always.callback(os.close, descriptor := os.open(folder, os.O_PATH))
        connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        connection.connect(f"/proc/self/fd/{descriptor}/{jobfiles.TERMINAL}")  # Its own path may be too long.
        on_failure.pop_all()
    return connection


def follow(client: Client, job: "records.JobAnswer") -> "records.JobAnswer":
    """Stays with an interactive job. A signal or a closed terminal cancels it."""
    session = Session(client, job)
    try:
        return session.follow()
    except (KeyboardInterrupt, OSError, RigError) as error:
        is_ctrl_c = not session.is_terminal and job["kind"] != "shell"
        with suppress(RigError):  # Its supervisor ends it too, once this process has gone.
            client.call("POST", f"jobs/{job['id']}/cancel", {"ctrl_c": is_ctrl_c})
        if not isinstance(error, KeyboardInterrupt):
            raise
    try:
        note(f"cancelling job {job['id']}. Ctrl-C again stops watching.")
        return session.follow(takes_input=False)
    except OSError:  # There is no terminal to watch it on.
        raise KeyboardInterrupt from None
