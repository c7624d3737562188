"""Deals a single-GPU loader out to the ranks: in turn, or so that faster cards get more."""

import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from rigd.errors import BadInput
from rigd.runtime.sync import randomness
from rigd.runtime.sync.torchutil import World

# Just after a collective, gloo's threads enter Python to free its tensors. A worker that is forked at
# that moment inherits a lock of the interpreter's, and hangs for good under Python 3.11.
BEFORE_FORK_S = 0.05
_END = object()


@dataclass(frozen=True)
class Deal:
    """Micro-batch i of an epoch goes to rank turns[(i - origin) % len(turns)]."""

    turns: tuple[int, ...]
    origin: int = 0

    def owner(self, number: int) -> int:
        return self.turns[(number - self.origin) % len(self.turns)]

    def share(self, start: int, stop: int, rank: int) -> int:
        return sum(self.owner(number) == rank for number in range(start, stop))


def uneven_deal(counts: Sequence[int], position: int) -> Deal:
    """Returns a deal that gives each rank its count of a step's micro-batches, from this position on.

    Its first round is that of the even deal, since the ranks may have those batches in hand already.
    """
    ranks = [(position + offset) % len(counts) for offset in range(len(counts))]
    turns = sorted(
        (turn / counts[rank], place) for place, rank in enumerate(ranks) for turn in range(counts[rank])
    )
    return Deal(tuple(ranks[place] for _, place in turns), position)


class _Dealt:
    """This rank's items. All ranks draw the same random numbers for them, so that they shuffle alike."""

    def __init__(self, source: Iterable[Any], is_own: Callable[[int], bool]) -> None:
        self.seed = 0
        self.position = 0
        self.first: Any = None  # the epoch's first item, whichever rank it goes to
        self._source = source
        self._is_own = is_own

    def _own(self) -> Iterator[Any]:
        for number, item in enumerate(self._source):
            if number == 0:
                self.first = item
            if number >= self.position and self._is_own(number):
                yield item

    def __iter__(self) -> Iterator[Any]:
        stream = randomness.Stream(self.seed)
        own = self._own()
        while True:
            with stream.active():
                item = next(own, _END)
            if item is _END:
                return
            yield item


class Feed:
    """This rank's micro-batches, an epoch at a time, with the next one always in hand."""

    def __init__(self, source: Iterable[Any], world: World, sharded: bool) -> None:
        self.source = source
        self.deal = Deal(tuple(range(world.size)))
        self._world = world
        self._own: Iterator[Any] = iter(())
        self._next: Any = _END
        samplers = (
            getattr(source, "sampler", None),
            getattr(getattr(source, "batch_sampler", None), "sampler", None),
        )
        self._sampler = next((s for s in samplers if isinstance(s, DistributedSampler)), None)
        self.generator: torch.Generator | None = next(
            filter(None, (getattr(s, "generator", None) for s in samplers)), None
        )
        self._dealt: _Dealt | None = None
        self._loader: Iterable[Any] = source
        if sharded or self._sampler:
            return
        if _loads_by_index(source):
            # Dealing out the indices spares each rank from loading the other ranks' data.
            self._dealt = _Dealt(source.batch_sampler, self._is_own)  # type: ignore[attr-defined]
            self._loader = _with_batch_sampler(source, self._dealt)
        else:
            self._dealt = self._loader = _Dealt(source, self._is_own)

    def _is_own(self, number: int) -> bool:
        return self.deal.owner(number) == self._world.rank

    @property
    def can_be_dealt(self) -> bool:
        return self._dealt is not None

    @property
    def can_be_dealt_anew(self) -> bool:
        """Returns False where a rank may have read past batches that a new deal would give it."""
        return self._dealt is not self._loader or len(self.deal.turns) == self._world.size

    def redeal(
        self, counts: Sequence[int], seed: int, epoch: int, position: int, sampler_state: torch.Tensor | None
    ) -> None:
        """Changes to an uneven deal. It has to be called between two steps."""
        self.deal = uneven_deal(counts, position)
        if self._dealt is not self._loader:  # A loader's workers may have read ahead.
            if self.generator and sampler_state is not None:
                self.generator.set_state(sampler_state.cpu())
            with randomness.preserved(self._world.device):
                self.begin(seed, epoch, position)

    @property
    def batch_size(self) -> int | None:
        size = getattr(getattr(self.source, "batch_sampler", None), "batch_size", None)
        return size if isinstance(size, int) else None

    @property
    def batches_per_epoch(self) -> int | None:
        """Counts them over all ranks. A stream has no count."""
        try:
            return len(self.source) * (1 if self._dealt else self._world.size)  # type: ignore[arg-type]
        except (TypeError, NotImplementedError):
            return None

    def sampler_state(self) -> torch.Tensor | None:
        return self.generator.get_state() if self.generator else None

    def begin(self, seed: int, epoch: int, position: int) -> bool:
        """Opens an epoch at a position, on all ranks together. Returns False if none has a batch left."""
        if self._world.size > 1 and getattr(self.source, "num_workers", 0) > 0:
            time.sleep(BEFORE_FORK_S)
        if self._dealt:
            self._dealt.seed, self._dealt.position = zlib.crc32(b"%d/%d" % (seed, epoch)), position
            self._own = iter(self._loader)
        else:
            if self._sampler:
                self._sampler.set_epoch(epoch)
            self._own = islice(self._loader, self.deal.share(0, position, self._world.rank), None)
        self._next = next(self._own, _END)

        indices = self._dealt.first if self._dealt and self._dealt is not self._loader else None
        plain = isinstance(indices, list) and all(isinstance(index, int) for index in indices)
        more, orders = self._world.gather([self.has_next, zlib.crc32(repr(indices).encode()) if plain else 0])
        if len(set(orders)) > 1:
            raise BadInput(
                "the ranks' loaders shuffle differently, so samples would be repeated and missed.",
                "Seed the sampler alike on all ranks, or pass sharded=True if each rank has data of its own.",
            )
        return any(more)

    @property
    def has_next(self) -> bool:
        return self._next is not _END

    def peek(self) -> Any:
        return self._next

    def take(self) -> Any:
        batch, self._next = self._next, next(self._own, _END)
        return batch


def _loads_by_index(source: Iterable[Any]) -> bool:
    # A subclass may do more in its __iter__, so it is iterated as it is.
    if type(source) is not DataLoader:
        return False
    return source.batch_sampler is not None and not isinstance(source.dataset, IterableDataset)


def _with_batch_sampler(loader: Any, batch_sampler: Iterable[Any]) -> Iterable[Any]:
    kept = (
        "num_workers",
        "collate_fn",
        "pin_memory",
        "timeout",
        "worker_init_fn",
        "multiprocessing_context",
        "generator",
        "prefetch_factor",
        "persistent_workers",
    )
    return DataLoader(
        loader.dataset, batch_sampler=batch_sampler, **{name: getattr(loader, name) for name in kept}
    )
