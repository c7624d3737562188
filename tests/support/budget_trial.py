"""Random rigs, budgets, jobs, faults, moves and crashes, with the budgets checked after every write.

The checks use the cards' true state and their own arithmetic, none of rigd's. A failure names its seed.
"""

import argparse
import asyncio
import logging
import math
import multiprocessing
import random
import sqlite3
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from rigd.daemon.api import accepting, cardactions, changes, submission
from rigd.errors import RigError
from rigd.model.config import Config
from rigd.model.jobs import Kind, Request
from rigd.model.values import PowerLimit
from support.random_rig import Group, RandomRig
from support.state_faults import STATE_FAULTS, StateFault
from support.virtual_rig import OWNER, PROBE, Card, Clock, World, run

ACTIONS = 20
# The first sequences have batch jobs only. More of those end, which tries the order of writes harder.
BATCH_ONLY_SEEDS = 60
KINDS: tuple[Kind, ...] = ("batch", "batch", "batch", "service", "service", "shell")
FAULTS = ("denied", "deaf", "error", "unsure", "slow", "slow", "hung", "hung", "lost")
# A reading is trusted for 3 s, the next sample comes within 1 s and takes up to 0.8 s.
BLIND_S = 4.8
SLACK_W = 1e-3

Told = dict[Card, float]  # When each card was read, going by the last answer that the daemon had.


class Trial(World, logging.Handler):
    def __init__(self, seed: int, folder: Path) -> None:
        generator = random.Random(seed)
        self.truth = RandomRig(generator)
        World.__init__(self, self.truth.cards, self.truth.config(by_uuid=False), folder, generator)
        logging.Handler.__init__(self)
        self.has_services = seed >= BATCH_ONLY_SEEDS
        self.counts: Counter[str] = Counter()
        self.violations: list[str] = []
        self.told: Told = {}
        self.surprised_at = defaultdict[Card, float](lambda: -math.inf)
        self.faulty_at = defaultdict[Card, float](lambda: -math.inf)
        self.state_fault: StateFault | None = None
        self.typed: PowerLimit | None = None
        self.asked_w: dict[int, float] = {}  # The --power of each job, by its id.

    @property
    def groups(self) -> list[Group]:
        return self.truth.groups

    def emit(self, record: logging.LogRecord) -> None:
        self.violations.append(f"the daemon logged {self.format(record)}")

    def require(self, holds: bool, what: str) -> None:
        if not holds:
            self.violations.append(f"at {Clock.now:.3f} s, {what}")

    def blind(self, cards: list[Card], told: Told, at: float) -> bool:
        """Returns True if something outside rigd changed one of these cards too recently for rigd to know."""
        return any(at - BLIND_S <= told.get(card, -math.inf) <= self.surprised_at[card] for card in cards)

    def on_question(self, card: Card) -> tuple[Told, float]:
        return dict(self.told), Clock.now

    def on_answer(self, card: Card, read_at: float | None) -> None:
        self.told[card] = read_at or -math.inf
        if read_at and card in self.truth.unseen:
            self.truth.unseen.remove(card)
            self.surprised_at[card] = Clock.now

    def on_write(self, card: Card, before_w: float, token: tuple[Told, float]) -> None:
        self.counts["writes"] += 1
        self.require(card.floor_w <= card.limit_w <= card.max_w, f"card {card.number} was set out of range")
        for group in self.groups:
            if card in group.cards and card.limit_w > before_w:
                if self.blind(group.cards, *token):
                    self.counts["raises that crossed with another program's change"] += 1
                    continue
                self.counts["raises checked against a budget"] += 1
                load_w = group.load_w(resting_at_idle=not group.floors_fit)
                what = f"raising card {card.number} made {load_w} W of {group.room_w:.1f} W"
                self.require(load_w <= group.room_w + SLACK_W, what)

    def on_job_start(self, job_id: int, cards: list[Card]) -> None:
        self.counts["probe starts" if job_id == PROBE else "job starts"] += 1
        if job_id != PROBE and self.state_fault and self.state_fault.met_at_start:
            self.require(False, f"job {job_id} started with {self.state_fault.name}")
        for card in cards:
            self.require(card.job_id is None, f"card {card.number} was given out twice")
            card.job_id = job_id
            if self.sound([card]) and not self.blind([card], self.told, Clock.now):
                most_w = min(
                    self.owner_w(card) or math.inf, max(self.asked_w.get(job_id, math.inf), card.floor_w)
                )
                self.require(card.limit_w <= most_w, f"job {job_id} started above its cap")
        for group in self.groups:
            if set(cards) & set(group.cards) and not self.blind(group.cards, self.told, Clock.now):
                load_w = group.load_w(resting_at_idle=not (group.floors_fit and self.sound(group.suspected)))
                self.require(load_w <= group.room_w + SLACK_W, f"job {job_id} started at {load_w} W")

    def sound(self, cards: list[Card]) -> bool:
        return all(
            not card.fault and card.driver == "nvidia" and Clock.now - self.faulty_at[card] > 12
            for card in cards
        )

    def owner_w(self, card: Card) -> float | None:
        limit = self.typed or self.config.power.limit
        return (limit and min(max(round(limit.watts(card.default_w) or 0), card.floor_w), card.max_w)) or None

    async def submit(self) -> None:
        pick = self.generator
        some = ",".join(map(str, pick.sample(range(len(self.cards)), pick.randint(1, 2)))) + ","
        power_w = pick.choice((None, None, pick.randint(90, 600)))
        kind = pick.choice(KINDS) if self.has_services else "batch"
        free = ("free",) if self.has_services else ()
        request = Request(
            kind=kind,
            preemptible=kind == "service" and pick.random() < 0.5,
            interactive=kind == "shell",
            gpus=pick.choice(("all", *free, "1", "2", str(pick.randint(1, len(self.cards))), some)),
            launcher="none",
            command=("job",),
            power=power_w,
            clock_mhz=pick.choice((None, None, None, 1400)),
        )
        if not self.rig.state_error:  # The API refuses it then.
            self.asked_w[self.rig.store.last_job_id + 1] = power_w or math.inf
            with suppress(RigError, sqlite3.Error):
                await submission.submit(self.rig, OWNER, request)

    async def restart(self, how: str, meanwhile: Callable[[], None] = lambda: None) -> None:
        self.counts[how] += 1
        await self.stop_daemon(clean=how == "clean stops")
        if how == "power cuts":
            self.cut_power()
        elif self.running and self.generator.random() < 0.3:
            self.end_job(self.generator.choice(self.running))
        # A new card that is dead by now may never have been stored, and then no daemon can know of it.
        self.truth.unseen |= {card for card in self.truth.unlisted if card.fault == "lost"}
        meanwhile()
        await asyncio.sleep(self.generator.uniform(0, 0.5))
        self.told = {}
        await self.start_daemon()
        for job in self.rig.jobs.open_jobs("held"):
            with suppress(sqlite3.Error):
                if changes.retry(self.rig, [job], {}):  # One of its cards has failed.
                    changes.cancel(self.rig, [job])
                else:
                    await submission.settled(self.rig, job.id)

    async def break_state(self, how: str) -> None:
        """Starts the daemon with a bad configuration, a damaged or locked database, or a full disk."""
        fault = self.generator.choice(STATE_FAULTS)(self.folder)
        self.counts[f"starts with {fault.name}"] += 1
        self.state_fault = fault
        await self.restart(how, fault.begin)

    async def mend_state(self) -> None:
        if fault := self.state_fault:
            self.state_fault = None
            fault.end()
            deadline = Clock.now + 9  # Slow cards can take a while over the first pass.
            while (await self.daemon.current_rig()).own_faults() and Clock.now < deadline:
                await asyncio.sleep(0.25)
            self.require(not self.rig.own_faults(), f"the daemon has not recovered from {fault.name}")

    async def move_cards(self) -> None:
        def move() -> None:
            for card in self.cards:
                card.fault, card.driver = None, "nvidia"
            self.counts[self.truth.move()] += 1

        await self.mend_state()
        await self.restart("power cuts", move)

    async def settle_cables(self) -> None:
        """Corrects the configuration to where each card really is, as the owner would."""
        await self.mend_state()
        self.truth.give_each_card_a_circuit()
        self.write_config(self.truth.config(by_uuid=True))
        await self.daemon.reload("the owner")
        accepting.accept(self.rig, OWNER, "all")
        self.truth.suspects.clear()
        self.truth.unlisted.clear()

    def pass_through(self, card: Card) -> None:
        """Gives an idle card to vfio-pci, or takes it back.

        One that the configuration does not list stays, since it would be a load that rigd is not told of.
        """
        if card.driver != "nvidia":
            self.counts["returns from vfio-pci"] += 1
            card.driver, card.limit_w, card.persistence = "nvidia", card.default_w, False
        elif not (card.busy or card.fault or card in self.truth.unlisted):
            card.driver, card.clock_mhz = "vfio-pci", None
        self.surprised_at[card] = self.faulty_at[card] = Clock.now

    async def act(self) -> None:
        pick = self.generator
        card = pick.choice(self.cards)
        weights: dict[str, float] = {
            "submit": 7,
            "end": 4,
            "fault": 3,
            "heal": 3,
            "drift": 2,
            "foreign": 2,
            "set": 1,
            "kills": 2,
        }
        weights |= {"clean stops": 1, "power cuts": 1, "suspends": 1, "worker deaths": 1, "probes": 1}
        weights |= {
            "move": 1.5,
            "plug in": 0.5,
            "vfio": 1,
            "break": 1.5,
            "mend": 1.5,
            "rest": 2 if self.has_services else 0,
        }
        match action := pick.choices(list(weights), list(weights.values()))[0]:
            case "submit":
                await self.submit()
            case "end" if self.running:
                self.end_job(pick.choice(self.running))
            case "rest":
                for each in self.cards:
                    each.rests = pick.random() < 0.8
                await asyncio.sleep(pick.choice((0, 12)))
                self.counts["cards lent by idle services"] += sum(
                    use.lends_watts for use in self.rig.jobs.uses().values()
                )
            case "fault":
                self.counts["card faults"] += 1
                card.fault = pick.choice(FAULTS)
            case "heal" if sick := [card for card in self.cards if card.fault]:
                card = pick.choice(sick)
                card.fault, self.faulty_at[card] = None, Clock.now
            case "drift":
                card.limit_w = pick.randint(math.ceil(card.floor_w), int(card.max_w))
                self.surprised_at[card] = Clock.now
            case "foreign" if card.driver == "nvidia":
                card.foreign, self.surprised_at[card] = not card.foreign, Clock.now
            case "move":
                await self.move_cards()
            case "plug in" if self.truth.add():
                self.counts["cards added while it ran"] += 1
            case "vfio":
                self.pass_through(next((each for each in self.cards if each.driver != "nvidia"), card))
            case "break" if not self.state_fault:
                await self.break_state(pick.choice(("kills", "clean stops", "power cuts")))
            case "mend":
                await self.mend_state()
            case "set" if not (self.state_fault and self.state_fault.stores_nothing):
                limit = pick.choice((None, PowerLimit.parse(pick.randint(90, 600))))
                self.typed, was = None, self.config
                self.config = Config()  # while the change is under way, either limit is right
                await self.rig.change_limit(OWNER, "all", limit)
                self.typed, self.config = limit, was
            case "probes" if not self.state_fault:
                with suppress(RigError):
                    probe = cardactions.probe(self.rig, OWNER, True, "links", "all")
                    asyncio.get_running_loop().call_later(5, self.rig.prober.cancel, probe.id)
            case "suspends":
                self.counts[action] += 1
                Clock.suspended_s += 100
                for card in self.cards:
                    card.limit_w, self.surprised_at[card] = card.default_w, Clock.now
                self.told = {}  # rigd can tell from the clocks, so it has no excuse
            case "worker deaths":
                self.counts[action] += 1
                self.worker.kill()
                self.faulty_at.update(dict.fromkeys(self.cards, Clock.now))
            case "kills" | "clean stops" | "power cuts":
                await self.restart(action)

    async def play(self) -> None:
        await self.start_daemon()
        for _ in range(ACTIONS):
            await self.act()
            # Most often within a round of writes, which takes some 40 ms.
            await asyncio.sleep(self.generator.choice((0.02, 0.05, 0.1, 1.5, 6)) * self.generator.random())
        for card in self.cards:
            card.fault, card.rests, self.faulty_at[card] = None, False, Clock.now
            if card.driver != "nvidia":
                self.pass_through(card)
        await asyncio.sleep(6)
        await self.settle_cables()
        cardactions.undrain(self.rig, OWNER, "all")
        await asyncio.sleep(8)
        while self.rig.prober.claims:
            await asyncio.sleep(1.5)
        self.check_settled()
        await self.check_drift()
        await self.check_liveness()
        changes.cancel(self.rig, self.rig.jobs.open_jobs())
        for job_id in self.running:
            self.end_job(job_id)
        await asyncio.sleep(1.5)
        self.require(not self.rig.jobs.open_jobs(), "a job did not end")
        self.require(not any(card.clock_mhz for card in self.cards), "a clock stayed locked")
        await self.break_state("power cuts")
        self.check_capped()
        await self.check_drift()
        await self.mend_state()
        await self.stop_daemon(clean=True)
        self.check_evened_out()

    async def check_liveness(self) -> None:
        """Lets every job with an end finish. None that is left may be waiting for a preemptible service."""
        jobs = self.rig.jobs
        if not any(job.preemptible for job in jobs.open_jobs()):
            return
        for _ in range(3 * ACTIONS):
            running = jobs.open_jobs("running")
            ending = [job.id for job in running if job.kind != "service" or job.stepping_aside_for]
            for job_id in set(ending) & set(self.running):
                self.end_job(job_id)
            if not (ending or any(entry.in_line for entry in jobs.entries("queued"))):
                break
            await asyncio.sleep(3)
        else:
            self.require(False, "the queue did not come to rest")
        waiting = [job.id for job in jobs.open_jobs("queued") if not job.preemptible]
        self.counts["queues checked for liveness"] += 1
        if waiting:
            changes.cancel(self.rig, yielding := [job for job in jobs.open_jobs() if job.preemptible])
            for job_id in {job.id for job in yielding} & set(self.running):
                self.end_job(job_id)
            await asyncio.sleep(3)
            self.require(not set(waiting) & set(self.running), "a job waited for a preemptible service")

    def ceiling_w(self, card: Card) -> float:
        owner_w, asked_w = self.owner_w(card), self.asked_w.get(card.job_id or 0, math.inf)
        if asked_w == math.inf:
            return owner_w or card.default_w
        return min(max(asked_w, card.floor_w), owner_w or card.max_w)

    def check_settled(self) -> None:
        """Checks that the watts are in use once all is well again, since being safe is not enough."""
        for card in self.cards:
            if not card.busy and any(card in group.cards for group in self.groups):
                self.require(card.limit_w <= card.floor_w, f"idle card {card.number} is not at its floor")
            elif card.busy:
                self.check_served(card)
        stuck = [job for job in self.rig.jobs.open_jobs("queued") if "read back" in (job.reason or "")]
        self.require(not stuck, "a job is still waiting for its caps")

    def check_capped(self) -> None:
        """Checks that every card is capped. Call it after a boot, with every card idle."""
        for card in self.cards:
            budgeted = any(card in group.cards for group in self.groups)
            most_w = card.floor_w if budgeted else self.owner_w(card) or math.inf
            self.require(card.limit_w <= most_w, f"card {card.number} is not capped after a faulty start")

    async def check_drift(self) -> None:
        card = self.generator.choice(self.cards)
        if self.owner_w(card) or any(card in group.cards for group in self.groups):
            self.counts["drifts timed"] += 1
            before_w, card.limit_w = card.limit_w, self.generator.choice((card.floor_w, card.max_w))
            self.surprised_at[card] = Clock.now
            await asyncio.sleep(2)
            self.require(
                card.limit_w == before_w, f"card {card.number} still has its drift after two samples"
            )

    def check_evened_out(self) -> None:
        for card in self.cards:
            card.foreign = True
        for card in self.cards:
            self.check_served(card)

    def check_served(self, card: Card) -> None:
        own = [group for group in self.groups if card in group.cards]
        if not (own or self.owner_w(card)):
            return
        self.require(card.limit_w <= self.ceiling_w(card), f"card {card.number} is above its ceiling")
        full = False
        for group in own:
            spare_w = group.room_w - group.load_w(resting_at_idle=not group.floors_fit)
            at_floors = all(other.limit_w <= other.floor_w for other in group.cards)
            self.require(spare_w >= -SLACK_W or at_floors, "a set stayed over its budget")
            # Whole watts, and idle draw in steps, leave a little unused.
            full |= spare_w < len(group.cards) * (1.5 if group.floors_fit else 10)
        self.require(full or card.limit_w >= self.ceiling_w(card), f"card {card.number} is held down")


def trial(seed: int) -> tuple[Counter[str], list[str]]:
    memory = "/dev/shm" if Path("/dev/shm").is_dir() else None
    with tempfile.TemporaryDirectory(dir=memory) as folder:
        world = Trial(seed, Path(folder))
        logging.getLogger().handlers = [world]
        try:
            run(world.play())
        except Exception as error:
            raise RuntimeError(f"seed {seed} failed") from error
        finally:
            if world.state_fault:
                world.state_fault.end()
    return world.counts, [f"seed {seed}: {violation}" for violation in world.violations[:1]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0, help="of the first sequence")
    parser.add_argument("--processes", type=int)
    options = parser.parse_args()
    started, counts, violations = time.monotonic(), Counter[str](), []
    with multiprocessing.get_context("fork").Pool(options.processes) as pool:
        for more, found in pool.imap(trial, range(options.seed, options.seed + options.sequences), 10):
            counts += more
            violations += found
    took_s = time.monotonic() - started
    print(f"SIMULATED: {options.sequences:,} sequences of {ACTIONS} actions, in {took_s:.0f} s")
    for name, count in (*counts.most_common(), ("violations", len(violations))):
        print(f"{count:>10,} {name}")
    sys.exit("\n".join(violations[:20]) or 0)
