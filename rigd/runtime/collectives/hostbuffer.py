"""The transport through pinned host memory that the ranks of one rig share.

Without P2P every byte crosses host memory anyway, and a card's copy engines can move it faster than NCCL's
kernels do. Each exchange has three steps, all queued on the current stream:

1. Every rank uploads what the others need.
2. A small all-reduce signals that all have done so. That leaves ordering, timeouts and dead ranks to NCCL.
3. Every rank downloads what it needs.

A rank joins a signal only after its previous download. So once a signal has passed, the memory of all earlier
exchanges is free, and only consecutive exchanges must not overlap. They use opposite ends of the buffer.
"""

import ctypes
import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from rigd.base import memoryfile
from rigd.runtime.collectives.codec import Codec
from rigd.runtime.collectives.copyengine import ENGINES, CopyEngine
from rigd.runtime.collectives.members import Members


class Unavailable(Exception):
    """The host buffer cannot be used. All ranks raise this together, with the same reason."""


class HostTransport:
    """One communication stream's part of the buffer. Its methods do what GroupTransport's do."""

    def __init__(
        self, engine: CopyEngine, area: range, group: dist.ProcessGroup, device: torch.device
    ) -> None:
        self._engine, self._area, self._group = engine, area, group
        self._size: int = group.size()
        self._rank: int = group.rank()
        self._others = [ranks for ranks in (range(self._rank), range(self._rank + 1, self._size)) if ranks]
        self._token = torch.zeros(1, dtype=torch.float32, device=device)
        self._last_used = range(0)

    def all_gather(self, message: Tensor) -> None:
        card, row_bytes = message.data_ptr(), message.nbytes // self._size
        host = self._claim(message.nbytes)
        self._engine.upload(host + self._rank * row_bytes, card + self._rank * row_bytes, row_bytes)
        self._signal()
        for ranks in self._others:
            offset, size_bytes = ranks.start * row_bytes, len(ranks) * row_bytes
            self._engine.download(card + offset, host + offset, size_bytes, 1, size_bytes)

    def scatter(self, message: Tensor, _codec: Codec) -> Tensor:
        """The host holds every rank's message. Each row that is sent is replaced by one that arrives."""
        card, whole_bytes, row_bytes = message.data_ptr(), message.nbytes, message.nbytes // self._size
        host = self._claim(self._size * whole_bytes)
        for ranks in self._others:
            offset = ranks.start * row_bytes
            self._engine.upload(
                host + self._rank * whole_bytes + offset, card + offset, len(ranks) * row_bytes
            )
        self._signal()
        for ranks in self._others:
            first = host + ranks.start * whole_bytes + self._rank * row_bytes
            self._engine.download(card + ranks.start * row_bytes, first, row_bytes, len(ranks), whole_bytes)
        return message

    def _claim(self, size_bytes: int) -> int:
        """Returns the address of memory that no rank will still be reading."""
        assert size_bytes <= len(self._area)
        last = self._last_used
        if size_bytes + len(last) > len(self._area):
            self._signal()
        used = self._area[-size_bytes:] if last.start == self._area.start else self._area[:size_bytes]
        self._last_used = used
        return used.start

    def _signal(self) -> None:
        dist.all_reduce(self._token, group=self._group)


class HostBuffer:
    """The shared memory, and a transport for each communication stream.

    The memory is a memfd: it has no name, only its user can open it, and it goes with the last process that
    maps it, however that process ends.
    """

    def __init__(self, members: Members, groups: Sequence[dist.ProcessGroup]) -> None:
        if members.device.type not in ENGINES:
            raise Unavailable("the ranks are not on cards")
        if len(set(members.machines)) > 1:
            raise Unavailable("the ranks are on several rigs")
        with _on_all_ranks(members):
            engine = ENGINES[members.device.type](members.device)
        self.chunk_bytes = engine.chunk_bytes
        # Each stream has room for a whole chunk from every rank, and for the chunk's result.
        stream_bytes = (members.size + 1) * engine.chunk_bytes
        size_bytes = len(groups) * stream_bytes
        with ExitStack() as on_failure:
            memory = on_failure.enter_context(_share_memory(members, size_bytes))
            start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
            with _on_all_ranks(members):
                engine.pin(start, size_bytes)
                on_failure.callback(engine.unpin, start)
            self.close = on_failure.pop_all().close
        areas = (
            range(first, first + stream_bytes) for first in range(start, start + size_bytes, stream_bytes)
        )
        self.transports = [
            HostTransport(engine, area, group, members.device)
            for area, group in zip(areas, groups, strict=True)
        ]


def _share_memory(members: Members, size_bytes: int) -> mmap.mmap:
    """Rank 0 creates the memory, and all ranks open it through /proc."""
    with ExitStack() as descriptors:
        place = None
        with _on_all_ranks(members):
            if members.rank == 0:
                created = memoryfile.create(f"rigd-{os.urandom(8).hex()}")
                descriptors.callback(os.close, created)
                os.fchmod(created, 0o600)
                os.ftruncate(created, size_bytes)
                path = f"/proc/{os.getpid()}/fd/{created}"
                place = path, os.readlink(path)
        path, name = members.exchange(place)[0]
        with _on_all_ranks(members):
            if os.readlink(path) != name:  # In another PID namespace, the path would name some other file.
                raise OSError("the ranks cannot see each other's processes")
            descriptors.callback(os.close, opened := os.open(path, os.O_RDWR))
            # Each rank allocates a share, which spreads the buffer over the NUMA nodes of the cards.
            share_bytes = size_bytes // members.size
            os.posix_fallocate(opened, members.rank * share_bytes, share_bytes)
            memory = mmap.mmap(opened, size_bytes)
    return memory


@contextmanager
def _on_all_ranks(members: Members) -> Iterator[None]:
    """Raises Unavailable on every rank if the block fails on any."""
    problem = None
    try:
        yield
    except OSError as error:
        problem = str(error)
    if problem := members.first_problem(problem):
        raise Unavailable(f"it could not be set up ({problem})")
