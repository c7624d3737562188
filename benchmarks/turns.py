"""Lets several training runs take turns of a few steps, so that all of them meet the same host.

A shared host's speed drifts by a third within minutes, which is more than most differences between runs.
The other end is the Stopwatch of workloads/common.py, whose clock stops while it waits.
"""

import socket
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

Way = Callable[[str], Any]  # It runs a workload with these further arguments, and returns its figures.


class Runner:
    def __init__(self, pool: ThreadPoolExecutor, way: Way, address: Path) -> None:
        address.unlink(missing_ok=True)
        self._server = socket.create_server(str(address), family=socket.AF_UNIX)
        self._server.settimeout(1)
        self._connection: socket.socket | None = None
        self.figures = pool.submit(way, f"--turns {address}")

    def wait_until_ready(self) -> None:
        while not self._connection:
            if self.figures.done():
                raise RuntimeError(f"a run ended before its first turn: {self.figures.result()}")
            with suppress(TimeoutError):
                self._connection = self._server.accept()[0]

    def take_turn(self) -> tuple[float, int]:
        """Returns the turn's median step in seconds, and the bytes of the gradients."""
        assert self._connection
        self._connection.sendall(b"\n")
        step_s, size_bytes = self._connection.recv(100).split()
        return float(step_s), int(size_bytes)

    def release(self) -> None:
        self._server.close()
        if self._connection:
            self._connection.close()


@contextmanager
def started(ways: Mapping[str, Way]) -> Iterator[list[Runner]]:
    """Starts all the runs, and lets them end together, so that neither disturbs a turn.

    A way's name decides its socket, so that it has the same arguments each time.
    """
    with ThreadPoolExecutor(len(ways)) as pool, ExitStack() as stack:
        runners = [
            Runner(pool, way, Path(f"turns-{name.replace(' ', '')}").absolute()) for name, way in ways.items()
        ]
        for runner in runners:
            stack.callback(runner.release)
        for runner in runners:
            runner.wait_until_ready()
        yield runners
