"""A week of jobs and faults on 28 cards, on a virtual clock. It prints what the daemon holds after each day.

.venv/bin/python benchmarks/week.py [DAYS]
"""

import asyncio
import gc
import logging
import random
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import psutil

from rigd.daemon.api import cardactions, submission
from rigd.errors import RigError
from rigd.model.config import BenchSettings, Circuit, Config, JobSettings, PowerSettings
from rigd.model.jobs import Request
from rigd.model.values import CardId, PowerLimit
from support import virtual_rig
from support.virtual_rig import OWNER, Card, World

CARDS = 28
ACT_EVERY_S = 30
TICK_S = 10  # with a pass each second, a week would take hours
KEEP_ENDED = 1000


class Failures(logging.Handler):
    count = 0

    def emit(self, record: logging.LogRecord) -> None:
        Failures.count += 1


async def act(world: World) -> None:
    pick, rig = world.generator, world.rig
    card, chance = pick.choice(world.cards), pick.random()
    if chance < 0.45 and len(rig.jobs.entries("queued")) < 10:
        request = Request(str(pick.choice((1, 1, 2, 4, 8))), "none", ("job",), power=pick.choice((None, 200)))
        with suppress(RigError):
            await submission.submit(rig, OWNER, request)
    elif chance < 0.85 and world.running:
        world.end_job(pick.choice(world.running), outcome=pick.random() > 0.05)
    elif chance < 0.93:
        card.limit_w = card.default_w
    elif chance < 0.95:
        card.fault = pick.choice(("denied", "deaf", "error", "slow", "hung", "lost"))
    elif chance < 0.99:
        for each in world.cards:
            each.fault = None
        await asyncio.sleep(5)
        cardactions.undrain(rig, OWNER, "all")
    else:
        world.worker.kill()


async def live(folder: Path, days: int) -> None:
    cards = [Card(index, 150, 450, 450, 20, 450) for index in range(CARDS)]
    circuits = (Circuit(f"wall-{n}", 120, 20, tuple(CardId(c.bus_id) for c in cards[n::4])) for n in range(4))
    config = Config(
        PowerSettings(PowerLimit("240 W")),
        circuits=tuple(circuits),
        bench=BenchSettings(auto=False),
        jobs=JobSettings(keep_ended=KEEP_ENDED),
    )
    world, process = World(cards, config, folder, random.Random(0)), psutil.Process()
    logging.getLogger("rigd").addHandler(Failures())
    await world.start_daemon()
    for day in range(1, days + 1):
        until = virtual_rig.Clock.now + 86_400
        while virtual_rig.Clock.now < until:
            await act(world)
            await asyncio.sleep(ACT_EVERY_S)
        world.forget_outcomes()
        gc.collect()
        database_mb = sum(file.stat().st_size for file in folder.glob("rigd.db*")) / 1e6
        print(
            f"Day {day}: {world.rig.store.last_job_id:,} jobs so far, "
            f"{process.memory_info().rss / 1e6:.1f} MB, database {database_mb:.1f} MB, "
            f"{len(list((folder / 'jobs').iterdir())):,} job folders, "
            f"{process.num_fds() - 3 * len(world.running)} descriptors besides the jobs', "
            f"{Failures.count} failed passes",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="rigd-week-") as name, patch("rigd.daemon.loop.TICK_S", TICK_S):
        virtual_rig.run(live(Path(name), int(sys.argv[1]) if sys.argv[1:] else 7))
