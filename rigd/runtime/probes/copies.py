"""Copies between pinned host memory and the cards: each alone, then together."""

import os
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from rigd.base import pcifiles
from rigd.runtime.probes import cards, sharing
from rigd.runtime.probes.report import Target, Task, describe, report

BUFFER_BYTES = 32 * 2**20  # This is several times what it takes to fill a link.
MEASURE_S = 0.2
WARM_UP_S = 0.1
SPEED_UP_S = 3  # a link that is still slow after this will stay so
CHECK_ROUNDS = 4
_WORDS = BUFFER_BYTES // 8
_PATTERN_STEP = 0x61C8864680B583EB  # It is odd and has mixed bits, so adding it changes every byte lane.


@dataclass(frozen=True)
class Flow:
    stream: torch.cuda.Stream
    target: Tensor
    source: Tensor

    def copy(self) -> None:
        with torch.cuda.stream(self.stream):
            self.target.copy_(self.source, non_blocking=True)


def rates(
    flows: Sequence[Flow], guesses_gb_per_s: Sequence[float], during: Callable[[], object] = int
) -> list[float]:
    """Runs the flows at once, each with enough copies to last as long as the others."""
    counts = [max(1, round(guess * 1e9 * MEASURE_S / BUFFER_BYTES)) for guess in guesses_gb_per_s]
    starts = [cards.mark(flow.stream) for flow in flows]
    for turn in range(max(counts)):
        for flow, count in zip(flows, counts, strict=True):
            if turn < count:
                flow.copy()
    ends = [cards.mark(flow.stream) for flow in flows]
    during()
    return [
        n * BUFFER_BYTES / cards.seconds(a, b) / 1e9 for n, a, b in zip(counts, starts, ends, strict=True)
    ]


class Host:
    """Pinned buffers in the memory nearest to some CPUs."""

    def __init__(self, cpus: Sequence[int]) -> None:
        allowed = os.sched_getaffinity(0)
        with suppress(OSError):
            os.sched_setaffinity(0, cpus)
        self.source = torch.empty(_WORDS, dtype=torch.int64, pin_memory=True).random_()
        self.sink = torch.empty(_WORDS, dtype=torch.int64, pin_memory=True)
        os.sched_setaffinity(0, allowed)


class CardCopier:
    """The copies to one card and back, with their buffers and streams."""

    def __init__(self, index: int, target: Target, host: Host, sysfs_root: str) -> None:
        device = torch.device("cuda", index)
        inbox, outbox = (torch.empty(_WORDS, dtype=torch.int64, device=device) for _ in range(2))
        self.to_card = Flow(torch.cuda.Stream(device), inbox, host.source)
        self._from_card = Flow(torch.cuda.Stream(device), host.sink, outbox)
        self._echo = Flow(self.to_card.stream, host.sink, inbox)
        self._host, self._target, self._root = host, target, sysfs_root

    def measure(self) -> dict[str, object]:
        errors_before = self._errors()
        self.alone_gb_per_s = guess = self._warm_up()
        links: list[tuple[int | None, int | None]] = []
        (self.alone_gb_per_s,) = rates([self.to_card], [guess], lambda: links.extend(self._links()))
        (from_card,) = rates([self._from_card], [guess])
        both = rates([self.to_card, self._from_card], [self.alone_gb_per_s, from_card])
        bad_bytes, errors = self._check(), self._errors()
        return {
            "h2d_gb_per_s": self.alone_gb_per_s,
            "d2h_gb_per_s": from_card,
            "both_gb_per_s": sum(both),
            "links": links,
            "aer_errors": None if errors is None else max(0, errors - (errors_before or 0)),
            "bad_bytes": bad_bytes,
        }

    def _warm_up(self) -> float:
        started, gb_per_s = time.monotonic(), 0.0
        while True:
            (gb_per_s,) = rates([self.to_card], [gb_per_s / 4])
            wanted = (gen for _, gen in self._target["links"])
            up = all((gen or 99) >= (full or 2) for (gen, _), full in zip(self._links(), wanted, strict=True))
            if time.monotonic() - started >= (WARM_UP_S if up else SPEED_UP_S):
                return rates([self.to_card], [gb_per_s / 4])[0]

    def _check(self) -> int:
        """Copies new data to the card and back several times, and returns how many bytes changed."""
        bad_bytes = 0
        for _ in range(CHECK_ROUNDS):
            self._host.source.add_(_PATTERN_STEP)
            self.to_card.copy()
            self._echo.copy()
            self.to_card.stream.synchronize()
            if not torch.equal(self._host.source, self._host.sink):
                bad_bytes += int(
                    (self._host.source.view(torch.uint8) != self._host.sink.view(torch.uint8)).sum()
                )
        return bad_bytes

    def _links(self) -> list[tuple[int | None, int | None]]:
        return [pcifiles.trained_link(self._root, bus_id) for bus_id, _ in self._target["links"]]

    def _errors(self) -> int | None:
        counts = [
            pcifiles.aer_errors(self._root, d, kind)
            for d in self._target["devices"]
            for kind in pcifiles.AER_KINDS
        ]
        return None if set(counts) <= {None} else sum(filter(None, counts))


def run(task: Task) -> int:
    cards.require(task)
    hosts: dict[tuple[int, ...], Host] = {}
    copiers: dict[int, CardCopier] = {}
    for index, target in enumerate(task["cards"]):
        report("Doing", step="open", card=index)
        try:
            # Pinning memory needs a CUDA context, which should not be that of a failed card.
            torch.cuda.set_device(index)
            if (cpus := tuple(target["cpus"])) not in hosts:
                hosts[cpus] = Host(cpus)
            copiers[index] = CardCopier(index, target, hosts[cpus], task["sysfs_root"])
        except RuntimeError as error:
            report("Failed", card=index, message=describe(error), started=True)
    for index, copier in list(copiers.items()):
        report("Doing", step="copy", card=index)
        try:
            report("Copied", card=index, **copier.measure())
        except RuntimeError as error:
            report("Failed", card=index, message=describe(error), started=True)
            del copiers[index]
    alone = {index: copier.alone_gb_per_s for index, copier in copiers.items()}

    def together(indices: Sequence[int]) -> dict[int, float]:
        report("Doing", step="together", card=None)
        flows = [copiers[index].to_card for index in indices]
        # Whoever finishes early leaves the rest more than their share, so the first rounds find the counts.
        found = [statistics.median(alone[index] for index in indices) / 2] * len(flows)
        for _ in range(3):
            found = rates(flows, found)
        return dict(zip(indices, found, strict=True))

    if len(copiers) > 1:
        all_at_once = together(list(copiers))
        groups = sharing.find(alone, all_at_once, task["uplinks"], together)
        report("Together", gb_per_s=list(all_at_once.items()), groups=groups)
    return 0
