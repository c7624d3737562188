"""Gives a simulated job's CPU ranks copy engines, which reach the host buffer at the links' speed."""

import ctypes

from rigd.runtime.collectives import copyengine
from rigd.sim.slowlinks import Link


class _CopyEngine:
    """Each direction of the link carries one copy at a time. A copy blocks its stream's thread."""

    chunk_bytes = 72 * 2**10  # The simulated links are slow. This still holds a record for each of 32 ranks.

    def __init__(self, up: Link, down: Link) -> None:
        self._up, self._down = up, down

    def pin(self, host: int, size_bytes: int) -> None:
        pass

    def unpin(self, host: int) -> None:
        pass

    def upload(self, host: int, card: int, size_bytes: int) -> None:
        self._up.carry(size_bytes)
        ctypes.memmove(host, card, size_bytes)

    def download(self, card: int, host: int, row_bytes: int, rows: int, host_stride_bytes: int) -> None:
        self._down.carry(rows * row_bytes)
        copy_rows(card, host, row_bytes, rows, host_stride_bytes)


def copy_rows(target: int, source: int, row_bytes: int, rows: int, source_stride_bytes: int) -> None:
    for row in range(rows):
        ctypes.memmove(target + row * row_bytes, source + row * source_stride_bytes, row_bytes)


def attach(bytes_per_s: float) -> None:
    engine = _CopyEngine(Link(bytes_per_s), Link(bytes_per_s))
    copyengine.ENGINES["cpu"] = lambda _: engine
