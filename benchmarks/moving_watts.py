"""Throughput on two simulated rigs: watts that move to busy cards, against a fixed even split.

    .venv/bin/python benchmarks/moving_watts.py [--rig NAME] [--seed N] [--seconds N] [LOAD ...]

The real daemon runs on a virtual clock. A job advances at the speed of its slowest card, by the simulator's
curve for mixed precision, and one of the same size is submitted whenever one ends. Links play no part.
A load such as 2x8+5x2 keeps two jobs of eight cards and five of two running.

The fixed split is run twice, and the ratio is against the better: with the cards taken in their order, and
with each job on the free cards of the highest limits.
"""

import argparse
import asyncio
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from rigd.daemon.api import submission
from rigd.model.config import BenchSettings, Circuit, Config, GpuSettings, Psu
from rigd.model.jobs import Request
from rigd.model.values import CardId, CardRef, PowerLimit
from rigd.sim import curves
from rigd.sim.rigfile import load_rig
from support.virtual_rig import OWNER, Card, World, run

JOB_WORK_S = (60, 240)  # at the default limit
RACK = load_rig("rack26")


@dataclass
class Result:
    work_card_s: float = 0
    energy_j: float = 0
    fullest: float = 0  # the highest share of a circuit's budget that its limits reached


def make_cards() -> list[Card]:
    boards = (spec.board for spec in RACK.cards)
    return [Card(n, b.min_w, b.default_w, b.max_w, b.idle_w, b.default_w) for n, b in enumerate(boards)]


RENAMED = {str(spec.bus_id): CardId(card.bus_id) for spec, card in zip(RACK.cards, make_cards(), strict=True)}
CIRCUITS = tuple(replace(circuit, gpus=tuple(map(RENAMED.get, circuit.gpus))) for circuit in RACK.circuits)
IDS = tuple(RENAMED.values())
UNEQUAL = Config(
    circuits=(
        Circuit("a", 120, 20, IDS[:6]),
        Circuit("b", 120, 15, IDS[6:12]),
        Circuit("c", 120, 15, IDS[12:16]),
    ),
    psus=(Psu("small", 900, IDS[:3]), Psu("large", 1500, IDS[3:6])),
)
RIGS = {  # each with its budgets, its number of cards and its loads
    "rack26": (
        Config(circuits=CIRCUITS),
        26,
        "1x4 2x4 3x4 4x4 5x4 6x4 8x1 26x1 13x2 8x3 4x6 3x8 2x13 1x26 1x8+3x4+2x2+2x1",
    ),
    "unequal": (UNEQUAL, 16, "4x1 1x4 2x4 4x4 8x2 5x3 2x8 1x6+1x4+2x2+2x1"),
}


def even_split_w(budgets: Config) -> dict[CardRef, int]:
    """The limits of cards that rise together, a watt at a time, until each has filled one of its budgets."""
    groups: list[Circuit | Psu] = [*budgets.circuits, *budgets.psus]
    limits_w = {card: 0 for group in groups for card in group.gpus}
    rising = set(limits_w)
    while rising:
        for group in groups:
            if sum(limits_w[card] + (card in rising) for card in group.gpus) > group.room_w + 1e-6:
                rising -= set(group.gpus)
        limits_w |= {card: limits_w[card] + 1 for card in rising}
    return limits_w


async def measure(
    world: World, budgets: Config, sizes: list[int], work: random.Random, seconds: int, strongest_first: bool
) -> Result:
    result, left_s, named = Result(), dict[int, float](), dict[int, list[Card]]()
    size_of, due = dict[int, int](), list(sizes)
    await world.start_daemon()
    for _ in range(seconds):
        while due:
            size = due.pop(0)
            free = [card for card in world.cards if not any(card in taken for taken in named.values())]
            best = sorted(free, key=lambda card: -card.limit_w)[:size]
            gpus = "".join(f"{card.number}," for card in best) if strongest_first else str(size)
            job, _ = await submission.submit(world.rig, OWNER, Request(gpus, "none", ("job",)))
            left_s[job.id], size_of[job.id], named[job.id] = work.uniform(*JOB_WORK_S), size, best
        await asyncio.sleep(1)
        result.energy_j += sum(card.read().sensors.power_w or 0 for card in world.cards)
        for circuit in budgets.circuits:
            limits_w = sum(card.limit_w for card in world.cards if card.bus_id in circuit.gpus)
            result.fullest = max(result.fullest, circuit.load_w(limits_w) / circuit.budget_w)
        for job_id in world.running:
            own = [card for card in world.cards if card.job_id == job_id]
            speed = min(curves.speed("amp", card.limit_w / card.default_w) for card in own)
            result.work_card_s += speed * len(own)
            left_s[job_id] -= speed
            if left_s[job_id] <= 0:
                world.end_job(job_id)
                due.append(size_of.pop(job_id))
                del left_s[job_id], named[job_id]
    await world.stop_daemon(clean=True)
    return result


def compare(rig: str, load: str, seed: int, seconds: int) -> str:
    budgets, count, _ = RIGS[rig]
    parts = (map(int, part.split("x")) for part in load.split("+"))
    sizes = [size for jobs, size in parts for _ in range(jobs)]
    split = (
        GpuSettings(CardId(card), limit=PowerLimit.parse(w)) for card, w in even_split_w(budgets).items()
    )
    fixed, results = Config(gpus=tuple(split)), []
    for config, strongest_first in ((fixed, False), (fixed, True), (budgets, False)):
        with tempfile.TemporaryDirectory() as folder:
            world = World(
                make_cards(),
                replace(config, bench=BenchSettings(auto=False)),
                Path(folder),
                random.Random(1),
            )
            del world.cards[count:]
            results.append(run(measure(world, budgets, sizes, random.Random(seed), seconds, strongest_first)))
    in_order, strongest, moving = results
    peer = max(in_order, strongest, key=lambda result: result.work_card_s)
    return (
        f"{rig} {load:>16}: fixed {in_order.work_card_s / seconds:4.1f} in order and "
        f"{strongest.work_card_s / seconds:4.1f} strongest first, moving {moving.work_card_s / seconds:4.1f} "
        f"({moving.work_card_s / peer.work_card_s:.3f}x); {moving.energy_j / moving.work_card_s:.0f} J "
        f"against {peer.energy_j / peer.work_card_s:.0f} J; fullest circuit {moving.fullest:.0%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("loads", nargs="*", metavar="LOAD")
    parser.add_argument("--rig", choices=RIGS, default="rack26")
    parser.add_argument("--seed", type=int, default=1, help="for the lengths of the jobs")
    parser.add_argument("--seconds", type=int, default=600, help="on the virtual clock")
    options = parser.parse_args()
    print("SIMULATED. Throughput is in cards at their default limit; energy is for each unit of that work.")
    for load in options.loads or RIGS[options.rig][2].split():
        print(compare(options.rig, load, options.seed, options.seconds), flush=True)


if __name__ == "__main__":
    main()
