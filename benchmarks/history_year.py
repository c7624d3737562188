"""A year of history on 28 simulated cards: its size, the time of each view, and what a day writes.

.venv/bin/python benchmarks/history_year.py

The views come from a real daemon. The writes and the idle daemon's CPU time are those of a daemon on the
virtual clock, with a real database that has reached its full size.
"""

import asyncio
import math
import random
import shutil
import sqlite3
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from unittest.mock import patch

import msgspec
import psutil
from msgspec.structs import replace

from racks import BIN, CARDS, Rack, rack
from rigd.daemon.api import submission
from rigd.daemon.history import backfill
from rigd.daemon.history.recorder import Recorder
from rigd.daemon.store.store import Store
from rigd.model.cards import Card
from rigd.model.config import BenchSettings, Circuit, Config, PowerSettings
from rigd.model.jobs import Request
from rigd.model.readings import Reading
from rigd.model.values import CardRef, PowerLimit
from rigd.policy.history.tiers import DAY_S, HOUR_S
from rigd.sim import past
from rigd.sim.hardware import Hardware
from support import virtual_rig

YEAR_S = 366 * DAY_S
EVERY_TIER_FULL = ((HOUR_S, math.inf), (60, 32 * DAY_S), (10, 25 * HOUR_S), (1, HOUR_S))
SPANS_S = {"2 min": 120, "10 min": 600, "1 h": HOUR_S, "6 h": 6 * HOUR_S, "1 d": DAY_S, "7 d": 7 * DAY_S}
SPANS_S |= {"30 d": 30 * DAY_S, "1 y": 365 * DAY_S}
VIRTUAL_HOURS = 2


def configuration(uuids: list[str]) -> Config:
    circuits = (Circuit(f"wall-{n}", 230, 16, tuple(map(CardRef, uuids[n::4]))) for n in range(4))
    return Config(
        PowerSettings(PowerLimit("240 W")), circuits=tuple(circuits), bench=BenchSettings(auto=False)
    )


def fill(state_dir: Path) -> None:
    with rack(state_dir=state_dir) as rig:
        cards = msgspec.convert(rig.client.call("GET", "status")["gpus"], list[Card])
    with closing(Store(state_dir / "rigd.db")) as store, patch.object(past, "DETAIL", EVERY_TIER_FULL):
        recorder, config = Recorder(store, ""), configuration([card.uuid or "" for card in cards])
        story = past.Story(
            Hardware(state_dir / "sim"), cards, config, 1, recorder.boots[0].start_unix_s, YEAR_S
        )
        backfill.store_past(store, recorder, story.tell())
        print(f"A year with {store.last_job_id:,} jobs:", end=" ")
    print(f"{sum(file.stat().st_size for file in state_dir.glob('rigd.db*')) / 1e6:.0f} MB", flush=True)


def median_ms(call: Callable[[], object]) -> str:
    times_s = []
    for _ in range(9):
        began = time.perf_counter()
        call()
        times_s.append(time.perf_counter() - began)
    return f"{statistics.median(times_s) * 1000:6.0f}"


def time_views(rig: Rack) -> None:
    def fetch(path: str, **query: object) -> bytes:
        return b"".join(rig.client.stream(path, **query))

    def command(*words: str) -> None:
        subprocess.run([BIN / "rigctl", *words], env=rig.env, stdout=subprocess.DEVNULL, check=True)

    print(f"{'Milliseconds, the median of 9':34}", *(f"{name:>6}" for name in SPANS_S))
    views: dict[str, Callable[..., object]] = {
        "The rig and its circuits": partial(fetch, "history", gpus="none", points=720),
        "One card": partial(fetch, "history", gpus="0", points=720),
        "Eight cards": partial(fetch, "history", gpus="0-7", points=720),
        f"Every series of all {CARDS} cards": partial(fetch, "history"),
        "The report": partial(fetch, "report"),
        "rigctl report, with its start": lambda seconds: command("report", "--since", f"{seconds}s"),
    }
    for name, view in views.items():
        print(
            f"{name:34}", *(median_ms(partial(view, seconds=each)) for each in SPANS_S.values()), flush=True
        )
    for words in (
        ["events", "--gpus", "9", "--kind", "health"],
        ["events", "--since", "12h"],
        ["ps"],
        ["status"],
    ):
        print(f"{'rigctl ' + ' '.join(words):34}", median_ms(partial(command, *words)))


class NoisyCard(virtual_rig.Card):
    """A card whose readings vary, and so do not compress better than real ones."""

    swing_w = 0

    def read(self, index: int = 0) -> Reading:
        reading, pick = super().read(index), random.randint
        sensors = replace(
            reading.sensors,
            power_w=self.idle_w + random.random(),
            temperature_c=pick(30, 31),
            utilization_percent=0,
        )
        if self.busy:
            sensors = replace(
                sensors,
                power_w=self.limit_w - self.swing_w * random.random(),
                temperature_c=pick(65, 70),
                fan_percent=pick(60, 65),
                sm_clock_mhz=15 * pick(110, 120),
                utilization_percent=pick(90, 100),
                pcie_rx_gb_per_s=random.random(),
                pcie_tx_gb_per_s=random.random(),
            )
        return replace(reading, sensors=sensors)


async def measure_costs(folder: Path) -> None:
    cards: list[virtual_rig.Card] = [NoisyCard(index, 150, 450, 450, 20, 450) for index in range(CARDS)]
    world = virtual_rig.World(cards, configuration([c.uuid for c in cards]), folder, random.Random(0))
    await world.start_daemon()
    for state, new_jobs, swing_w in (("Idle", 0, 0), ("Four jobs", 4, 20), ("With a swinging draw", 0, 150)):
        NoisyCard.swing_w = swing_w
        for _ in range(new_jobs):
            await submission.submit(
                world.rig, virtual_rig.OWNER, Request(str(CARDS // new_jobs), "none", ("job",))
            )
        await asyncio.sleep(HOUR_S + 600)  # By then the seconds that are pruned are of this kind too.
        written_bytes, cpu_s = psutil.Process().io_counters().write_chars, time.process_time()
        await asyncio.sleep(VIRTUAL_HOURS * HOUR_S)
        daily_mb = (psutil.Process().io_counters().write_chars - written_bytes) * 24 / VIRTUAL_HOURS / 1e6
        share = (time.process_time() - cpu_s) / (VIRTUAL_HOURS * HOUR_S)
        print(f"{state}: {daily_mb:,.0f} MB written a day, {share:.3%} of a core", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="rigd-year-") as name:
        state_dir, copy = Path(name, "state"), Path(name, "copy")
        with ProcessPoolExecutor(1) as other:  # Its garbage would slow the measurements.
            other.submit(fill, state_dir).result()
        copy.mkdir()
        with closing(sqlite3.connect(shutil.copy(state_dir / "rigd.db", copy))) as database, database:
            # The virtual rig has other cards.
            database.execute("DELETE FROM records WHERE name IN ('ledger', 'logbook', 'vitals')")
        began = time.perf_counter()
        with rack(state_dir=state_dir) as rig:
            print(f"Start-up: {time.perf_counter() - began:.2f} s")
            time_views(rig)
            print(f"The daemon's memory after that: {psutil.Process(rig.pid).memory_info().rss / 1e6:.0f} MB")
        virtual_rig.run(measure_costs(copy))


if __name__ == "__main__":
    main()
