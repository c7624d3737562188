"""Predicts DDP on machines that nobody has measured, from the rates of their links."""

import math
from dataclasses import dataclass, replace

from rigd.costmodel import batchplan, fast, steptime
from rigd.costmodel.batchplan import Sizing
from rigd.costmodel.methods import Compress
from rigd.costmodel.steptime import Timing

# These are assumed, not measured: what a network carries of its line rate, and the delay of one hop.
NETWORK_SHARE = 0.9
PCIE_HOP_S = 10e-6
NETWORK_HOP_S = 50e-6
WORTH_DOUBLING = 1.25  # Twice the cards have to be this many times as fast.
MOST_CARDS = 100_000


@dataclass(frozen=True)
class Layout:
    """So many boxes with so many cards in each, and the links between them."""

    boxes: int
    cards_each: int
    link_gen: int
    link_width: int
    network_gbit_per_s: float | None  # None for one box

    @property
    def cards(self) -> int:
        return self.boxes * self.cards_each


@dataclass(frozen=True)
class Work:
    gradient_bytes: int
    micro_s: float
    compress: Compress | None = None


@dataclass(frozen=True)
class Outlook:
    """The prediction for one layout. Its batch is in micro-batches, and in samples if their size is known."""

    slowest_hop: str | None
    busbw_gb_per_s: float | None
    accum: float
    efficiency: float
    step_s: float
    speedup: float  # against one card
    micro_batches: int
    global_batch: int | None
    accum_for_target: int
    micro_batches_for_target: int
    pays_up_to_cards: int  # the most cards that are worth having for this batch


def _hop(layout: Layout, boxes: int) -> tuple[float, str]:
    """Returns the bus bandwidth of the slowest hop, in GB/s, and its kind.

    A ring crosses each box's network card once in each direction, however many cards the box has.
    """
    link = steptime.Bottleneck(steptime.Wire("", layout.link_gen, layout.link_width), 1)
    pcie = steptime.within_host_memory(link.busbw_gb_per_s, layout.cards_each)
    if boxes == 1 or layout.network_gbit_per_s is None:
        return pcie, "pcie"
    return min((pcie, "pcie"), (layout.network_gbit_per_s / 8 * NETWORK_SHARE, "network"))


def timing(layout: Layout, cards: int, work: Work) -> Timing:
    """Predicts the timing on so many cards, in boxes like the layout's.

    Between boxes NCCL can use a tree, which has few hops.
    """
    boxes = math.ceil(cards / layout.cards_each)
    delay_s = (min(cards, layout.cards_each) - 1) * PCIE_HOP_S + math.ceil(math.log2(boxes)) * NETWORK_HOP_S
    allreduce_s = steptime.ring_bytes(work.gradient_bytes, cards) / (_hop(layout, boxes)[0] * 1e9)
    plain = Timing(work.gradient_bytes, work.micro_s, work.micro_s * steptime.BACKWARD_SHARE, allreduce_s)
    sent = fast.compressed(plain, work.compress if cards > 1 else None)[0]
    delays_s = 2 * delay_s * steptime.bucket_count(work.gradient_bytes)
    return replace(sent, allreduce_s=sent.allreduce_s + delays_s)


def _pays_up_to(layout: Layout, work: Work, micro_batches: int) -> int:
    """Doubles the cards for as long as that is worth it. A single box has no network to grow over."""
    most = min(micro_batches, MOST_CARDS if layout.network_gbit_per_s else layout.cards)
    counts = sorted({*(2**power for power in range(most.bit_length())), min(layout.cards, most)})
    best, best_s = 1, micro_batches * work.micro_s
    for cards in counts[1:]:
        step_s = timing(layout, cards, work).step_s(micro_batches / cards)
        if best_s / step_s >= WORTH_DOUBLING ** math.log2(cards / best):
            best, best_s = cards, step_s
    return best


def outlook(layout: Layout, work: Work, sizing: Sizing) -> Outlook:
    cards, own = layout.cards, timing(layout, layout.cards, work)
    choice = batchplan.choose_accum(sizing, cards, own)
    ideal = batchplan.choose_accum(Sizing(max_accum=2**31 - 1, efficiency=sizing.efficiency), cards, own)
    assert choice and ideal
    micro_batches, hop = round(choice.accum * cards), _hop(layout, layout.boxes) if cards > 1 else None
    return Outlook(
        slowest_hop=hop[1] if hop else None,
        busbw_gb_per_s=hop[0] if hop else None,
        accum=choice.accum,
        efficiency=own.efficiency(choice.accum),
        step_s=own.step_s(choice.accum),
        speedup=cards * own.efficiency(choice.accum),
        micro_batches=micro_batches,
        global_batch=sizing.micro_batch and sizing.micro_batch * micro_batches,
        accum_for_target=round(ideal.accum),
        micro_batches_for_target=round(ideal.accum) * cards,
        pays_up_to_cards=_pays_up_to(layout, work, micro_batches),
    )
