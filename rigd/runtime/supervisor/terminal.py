"""The job's end of its user's terminal. The socket is in the job's folder, which no other user can enter.

What is typed goes to rank 0 and nowhere else, so the log holds only what the job or its terminal has echoed.
"""

import fcntl
import json
import os
import select
import socket
import struct
import termios
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from rigd.runtime import jobfiles, terminalwire

COMES_WITHIN_S = 10
MOST_UNSENT_BYTES = 2**20


def _listening() -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(jobfiles.TERMINAL)
    listener.listen()
    return listener


class Terminal:
    def __init__(self) -> None:
        self.job_side: int | None = None  # Rank 0 gets this as its standard input.
        self.screen: int | None = None  # With a pseudo-terminal, rank 0's output is read from this.
        self._keyboard = -1
        self._listener = _listening()
        self._due_at = time.monotonic() + COMES_WITHIN_S
        self._peer: socket.socket | None = None
        self._frames: Iterator[tuple[bytes, bytes]] = iter(())
        self._unsent = b""
        self._may_wait = True
        self._rest_files: list[int] = []  # rigctl's file for the output that is left at the end.

    def listen_again(self) -> None:
        """Makes the socket anew in a folder that has been made again, unless rigctl has come already."""
        if self._peer is None:
            self.accept(0)
        if self._peer is None:
            with suppress(OSError):
                listener = _listening()
                self._listener.close()
                self._listener, self._due_at = listener, time.monotonic() + COMES_WITHIN_S

    def accept(self, timeout_s: float) -> None:
        if not select.select([self._listener], [], [], timeout_s)[0]:
            return
        peer, _ = self._listener.accept()
        _, uid, _ = struct.unpack("iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        peer.settimeout(COMES_WITHIN_S)
        with suppress(OSError, ValueError, StopIteration, termios.error):
            if uid == os.getuid():
                self._rest_files = terminalwire.peek_descriptors(peer)
                self._frames = terminalwire.frames(peer.makefile("rb"))
                self._open(json.loads(next(self._frames)[1]))
                peer.settimeout(None)
                self._peer = peer
                self._listener.close()

    def _open(self, hello: terminalwire.Hello) -> None:
        if hello["modes"] is None:
            self.job_side, self._keyboard = os.pipe()
            return
        self._keyboard, job_side = os.openpty()
        os.fchmod(job_side, 0o600)  # Otherwise `write` and `wall` would reach it.
        termios.tcsetattr(job_side, termios.TCSANOW, hello["modes"])
        self._resize(hello["size"])
        self.screen, self.job_side = self._keyboard, job_side

    def _resize(self, size: list[int]) -> None:
        fcntl.ioctl(self._keyboard, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))

    def pass_input(self, on_ctrl_c: Callable[[], None]) -> None:
        """Call it once every rank has started, since it starts a thread."""
        if self.screen is None and self.job_side is not None:
            os.close(self.job_side)
        threading.Thread(target=self._pass_input, args=(on_ctrl_c,), daemon=True).start()

    def _pass_input(self, on_ctrl_c: Callable[[], None]) -> None:
        with suppress(OSError, ValueError, termios.error):
            for kind, content in self._frames:
                if kind == terminalwire.SIZE:
                    self._resize(json.loads(content))
                elif kind == terminalwire.END_OF_INPUT:
                    os.close(self._keyboard)
                    return
                elif self._interrupts(content):
                    on_ctrl_c()
                while kind == terminalwire.INPUT and content:
                    content = content[os.write(self._keyboard, content) :]

    def _interrupts(self, typed: bytes) -> bool:
        if self.screen is None:
            return False
        _, _, _, local_modes, _, _, keys = termios.tcgetattr(self.screen)
        return bool(local_modes & termios.ISIG) and keys[termios.VINTR] in typed

    @property
    def is_lost(self) -> bool:
        if self._peer is None:
            return time.monotonic() > self._due_at
        poller = select.poll()
        poller.register(self._peer, select.POLLRDHUP)
        return bool(poller.poll(0))

    def show(self, output: bytes) -> None:
        if self._may_wait or len(self._unsent) < MOST_UNSENT_BYTES:
            self._unsent += output
        self._send()

    def show_lines(self, lines: bytes) -> None:
        """Shows what has not come through the pseudo-terminal."""
        self.show(lines if self.screen is None else lines.replace(b"\n", b"\r\n"))

    def _send(self) -> None:
        try:
            if self._peer and self._unsent:
                self._unsent = self._unsent[self._peer.send(self._unsent, socket.MSG_DONTWAIT) :]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent = b""

    def stop_waiting(self) -> None:
        self._may_wait = False

    def wait_if_backed_up(self, control: int, timeout_s: float) -> bool:
        """Returns True if rigctl has yet to take some output, after waiting for that or for `control`."""
        self._send()
        if not (self._peer and self._unsent and self._may_wait):
            return False
        select.select([control], [self._peer], [], timeout_s)
        return True

    def close(self) -> bool:
        """Returns False if output was lost. It waits for no reader, since that would hold the cards."""
        self._send()
        with suppress(OSError):
            for descriptor in self._rest_files:
                with open(descriptor, "wb") as file:
                    file.write(self._unsent)
                self._unsent = b""
        if self._peer:
            with suppress(OSError):
                self._peer.shutdown(socket.SHUT_RDWR)
        return not self._unsent
