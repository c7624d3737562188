"""Talks to the daemon, in HTTP/1.0 by hand: importing http.client would double rigctl's start-up."""

import io
import json
import re
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from rigd.base import paths
from rigd.errors import BadInput, Forbidden, HungUp, NoDaemon, NotFound, RigError, TooMany

TIMEOUT_S = (
    60  # The longest silence, after which a request fails or, if it is meant to wait, checks the daemon.
)
_WAITS = r"/wait(\?|$)|[?&](timeout_s|follow)="
_ERRORS = {400: BadInput, 403: Forbidden, 404: NotFound, 413: BadInput, 429: TooMany}


def error_for(status: int, cause: str, advice: str) -> RigError:
    return _ERRORS.get(status, RigError)(cause, advice)


class _Reader(io.RawIOBase):
    """Reads from a socket. Unlike the socket's own file object, it can go on after a timeout."""

    def __init__(self, connection: socket.socket, keeps_waiting: Callable[[], bool]) -> None:
        self._connection = connection
        self._keeps_waiting = keeps_waiting

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            try:
                return self._connection.recv_into(buffer)
            except TimeoutError:
                if not self._keeps_waiting():
                    raise


class Client:
    def __init__(self, socket_path: str | None = None) -> None:
        self.socket_path = paths.find_socket(socket_path)

    def call(self, method: str, path: str, body: object = None, **query: object) -> Any:
        """Returns the decoded answer. A refusal is raised as the RigError that it stands for."""
        with self._exchange(method, path, body, query) as answer:
            return json.load(answer)

    def frames(self, job_id: int, **query: object) -> Iterator[Any]:
        """Yields a job's log as it grows: finished `lines`, the `open_line`, and the next `offset`."""
        with self._exchange("GET", f"jobs/{job_id}/log", None, {**query, "frames": 1}) as answer:
            # A stream that is cut off before its last frame fails to decode, and so raises HungUp.
            while True:
                yield (frame := json.loads(answer.readline()))
                if frame["last"]:
                    return

    def stream(self, path: str, **query: object) -> Iterator[bytes]:
        with self._exchange("GET", path, None, query) as answer:
            while chunk := answer.read1(2**16):  # type: ignore[attr-defined]
                yield chunk

    @contextmanager
    def _exchange(self, method: str, path: str, body: object, query: dict[str, object]) -> Iterator[BinaryIO]:
        content = b"" if body is None else json.dumps(body).encode()
        target = f"/v1/{path}{_query_string(query)}"
        head = f"{method} {target} HTTP/1.0\r\nContent-Length: {len(content)}\r\n\r\n"
        with self._connect() as connection:
            answer = io.BufferedReader(_Reader(connection, lambda: self._keeps_waiting(target)))
            try:
                connection.settimeout(TIMEOUT_S)
                connection.sendall(head.encode() + content)
                code = int(answer.readline()[9:12])
                while answer.readline().strip():
                    pass
                if code == 200:
                    yield answer
                    return
                refusal = json.load(answer) if code != 500 or answer.peek(1)[:1] == b"{" else {}
            except (OSError, ValueError):
                cause = f"the daemon on {self.socket_path} stopped answering."
                raise HungUp(cause, "Check that rigd is running, and read its log.") from None
        cause = refusal.get("error", "the daemon failed on this request.")
        raise error_for(code, cause, refusal.get("advice", "Its log has the details."))

    def _keeps_waiting(self, target: str) -> bool:
        """Returns True if a silent request is meant to wait, and the daemon still answers other requests."""
        if not re.search(_WAITS, target):
            return False
        try:
            self.call("GET", "events", most=0)
        except RigError as error:  # A refusal is an answer too.
            return not isinstance(error, HungUp)
        return True

    def _connect(self) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(self.socket_path)
        except OSError as error:
            connection.close()
            if isinstance(error, PermissionError):
                advice = "Join the group with `sudo usermod -aG rigd $USER`, and log in again."
                raise Forbidden(
                    f"{self.socket_path} is for the group rigd, or the daemon's own user.", advice
                ) from None
            advice = "Start one with `sudo rigd`, or `rigd --sim demo` without cards; or give --socket."
            raise NoDaemon(f"no daemon is listening on {self.socket_path}.", advice) from None
        return connection


def _query_string(query: dict[str, object]) -> str:
    given = {key: value for key, value in query.items() if value is not None}
    if not given:
        return ""
    from urllib.parse import urlencode  # `status` starts faster without it

    return "?" + urlencode(given, errors="replace")
