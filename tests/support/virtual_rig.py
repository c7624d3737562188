"""The real daemon, less its HTTP, on a virtual clock: a day of a rig takes seconds.

Stand-ins take the place of the NVML worker's process, sysfs, the probes and the supervisors. `run` replaces
the process's clocks, so it is for programs of their own.
"""

import asyncio
import json
import logging
import os
import random
import selectors
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar
from unittest.mock import patch

import msgspec

from rigd.daemon.configfile import ConfigFile
from rigd.daemon.lifecycle import Daemon
from rigd.daemon.machine import Machine
from rigd.daemon.rig import Rig
from rigd.host.launchers import Spawn
from rigd.host.nvml_protocol import Answer, Glance, Glimpse, Hello, Question
from rigd.host.probe import Failed
from rigd.model.config import Config
from rigd.model.health import HostFacts
from rigd.model.jobs import Caller
from rigd.model.readings import (
    CardProcess,
    Driver,
    Fault,
    Hop,
    Identity,
    LockClocks,
    Reading,
    Sensors,
    SetLimit,
    Slot,
)
from rigd.runtime import jobfiles

T = TypeVar("T")
PROBE = -1  # A card under a probe has this in place of a job's id.
OWNER = Caller(os.geteuid(), os.getegid(), "owner")
# Stand-ins for what only real jobs need from the host.
NO_HOST: dict[str, object] = {
    "rigd.host.package.publish": lambda *_, **__: "/nowhere",
    "rigd.host.sockets.free_ports": lambda *_: [1, 2],
    "rigd.host.launchers.kill_strays": lambda *_: asyncio.sleep(0, 0),
}


class Clock(selectors.DefaultSelector):
    """Jumps ahead whenever the event loop would sleep."""

    now = 1000.0
    suspended_s = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if not (ready := super().select(0)):
            assert timeout is not None, "nothing is left that could happen"
            Clock.now += timeout
        return ready


@contextmanager
def clocks() -> Iterator[None]:
    Clock.now, Clock.suspended_s = 1000.0, 0.0
    with (
        patch("time.monotonic", lambda: Clock.now),
        patch("time.clock_gettime", lambda _: Clock.now + Clock.suspended_s),
        patch("time.time", lambda: 1.8e9 + Clock.now + Clock.suspended_s),
    ):
        yield


@clocks()
def run(main: Coroutine[Any, Any, T]) -> T:
    logging.getLogger("rigd").setLevel(logging.ERROR)
    loop = asyncio.SelectorEventLoop(Clock())
    try:
        return loop.run_until_complete(main)
    finally:
        for task in (left := asyncio.all_tasks(loop)):
            task.cancel()
        if left:
            loop.run_until_complete(asyncio.wait(left))
        loop.close()


@dataclass(eq=False)
class Card:
    number: int  # It stays with the card, as its UUID does.
    floor_w: float
    default_w: float
    max_w: float
    idle_w: float
    limit_w: float
    persistence: bool = False
    clock_mhz: int | None = None
    job_id: int | None = None
    foreign: bool = False
    rests: bool = False  # True while its job leaves it without load.
    # denied, deaf (it ignores limits), error, unsure (a write works, and reports failure), slow, hung or lost
    fault: str | None = None
    driver_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    bus: int = 0
    port: int | None = None  # The root port of its slot; None in a virtual machine.
    driver: str = "nvidia"

    def __post_init__(self) -> None:
        self.bus = self.bus or self.number + 1

    @property
    def bus_id(self) -> str:
        return f"0000:{self.bus:02x}:00.0"

    @property
    def slot(self) -> Slot:
        port = () if self.port is None else (f"0000:00:{self.port // 8:02x}.{self.port % 8}", self.bus_id)
        return Slot(
            self.bus_id, self.driver, None, (), tuple(Hop(each, None, None, None, None) for each in port)
        )

    @property
    def uuid(self) -> str:
        return f"GPU-{self.number:08x}-0000-0000-0000-000000000000"

    @property
    def busy(self) -> bool:
        return self.foreign or self.job_id is not None

    def read(self, index: int = 0) -> Reading:
        limits_w = self.floor_w, self.max_w, self.default_w
        return Reading(
            Identity(index, self.uuid, self.bus_id, f"{self.default_w:g} W card", 0, *limits_w),
            Sensors(
                power_w=self.limit_w if self.busy else self.idle_w,
                limit_w=self.limit_w,
                persistence=self.persistence,
                memory_used_bytes=2**33 * self.busy,
                utilization_percent=0 if self.rests else None,
                processes=(CardProcess(1, "other", None, None, False),) if self.busy else (),
            ),
        )


def toml(value: object) -> str:
    """Writes a value as inline TOML, whose strings and numbers are spelt as in JSON."""
    if isinstance(value, dict):
        return (
            "{" + ", ".join(f"{key} = {toml(each)}" for key, each in value.items() if each is not None) + "}"
        )
    return "[" + ", ".join(map(toml, value)) + "]" if isinstance(value, list | tuple) else json.dumps(value)


class World:
    """The cards and the jobs on them, which outlast a daemon. Subclasses watch through the `on_` methods."""

    def __init__(self, cards: list[Card], config: Config, folder: Path, generator: random.Random) -> None:
        self.cards = cards
        self.generator = generator
        self.daemon: Daemon
        self.worker: Worker
        self.folder = folder
        self.write_config(config)
        self._boots = 0
        self._supervisors: dict[Path, tuple[int, int]] = {}  # The ends of each supervisor's control pipe.
        self._outcomes: dict[Path, jobfiles.Outcome] = {}
        self._job_folders: dict[int, Path] = {}
        self._calls: set[asyncio.Task[None]] = set()

    @property
    def rig(self) -> Rig:
        return self.daemon.rig

    @property
    def listed(self) -> list[Card]:
        """Returns the cards that NVML would list if it started now."""
        return sorted((card for card in self.cards if card.driver == "nvidia"), key=lambda card: card.bus)

    def write_config(self, config: Config) -> None:
        self.config = config
        tables = msgspec.to_builtins(config, enc_hook=str).items()
        (self.folder / "rigd.toml").write_text("".join(f"{key} = {toml(table)}\n" for key, table in tables))

    def on_question(self, card: Card) -> object:
        """Is called when the daemon asks a card. Whatever it returns is passed to `on_write`."""
        return None

    def on_write(self, card: Card, before_w: float, token: Any) -> None:
        pass

    def on_answer(self, card: Card, read_at: float | None) -> None:
        pass

    def on_job_start(self, job_id: int, cards: list[Card]) -> None:
        pass

    @property
    def running(self) -> list[int]:
        return list(self._job_folders)

    async def start_daemon(self) -> None:
        async def spawn(*_: object, **__: object) -> Worker:
            self.worker = Worker(self)
            return self.worker

        stand_ins: dict[str, object] = {
            "asyncio.create_subprocess_exec": spawn,
            "rigd.host.child.kill": Worker.kill,
            "rigd.host.probe.Runner.run": lambda _, task, cards, *rest: (
                asyncio.sleep(0.3) if task["kind"] == "driver" else self._probe([c.uuid for c in cards])
            ),
            "rigd.base.pcifiles.aer_errors": lambda *_: None,
            "rigd.host.sysfs.Sysfs.slots": lambda _: [
                card.slot for card in sorted(self.cards, key=lambda c: c.bus)
            ],
            "rigd.host.nvml_client.Nvml.try_afresh": lambda *_: asyncio.sleep(
                0.2, Hello(Driver("virtual", len(self.listed)))
            ),
            **NO_HOST,
            "rigd.host.launchers.Detached.start": lambda _, spawn: self._launch(spawn),
            "rigd.host.jobfolder.JobFolder.open_control": lambda folder: self._control(folder.path),
            "rigd.host.jobfolder.JobFolder.open_file": lambda *_: None,
            "rigd.host.jobfolder.JobFolder.read": lambda folder, name, _: (
                self._outcomes.get(folder.path) if name == jobfiles.OUTCOME else None
            ),
        }
        self._patches = [patch(name, stand_in) for name, stand_in in stand_ins.items()]
        for each in self._patches:
            each.start()
        self._others = asyncio.all_tasks()
        machine = Machine("/nowhere", "/nowhere", [], str(self._boots), HostFacts)
        self.daemon = Daemon(machine, ConfigFile(self.folder / "rigd.toml", required=True), self.folder)
        await self.daemon.start()
        self._loop = asyncio.create_task(self.daemon.run())

    async def stop_daemon(self, clean: bool) -> None:
        if clean:
            self._loop.cancel()
            await self.daemon.stop()
        self.worker.kill()
        own = asyncio.all_tasks() - self._others - self._calls
        # It repeats for the tasks that would tidy up.
        while own := {task for task in own if not task.done()}:
            for task in own:
                task.cancel()
            await asyncio.sleep(0)
        self.rig.store.close()
        for each in self._patches:
            each.stop()

    def end_job(self, job_id: int, outcome: bool = True) -> None:
        path = self._job_folders.pop(job_id)
        if outcome:
            self._outcomes[path] = {
                "exit_code": 0,
                "stop": None,
                "error": None,
                "reason": "",
                "ended_unix_s": time.time(),
            }
        for end in self._supervisors.pop(path):
            os.close(end)
        for card in self.cards:
            card.job_id = None if card.job_id == job_id else card.job_id

    def forget_outcomes(self) -> None:
        """Drops the outcomes of pruned jobs, as real ones would be gone with their folders."""
        self._outcomes = {path: outcome for path, outcome in self._outcomes.items() if path.exists()}

    def cut_power(self) -> None:
        """Ends every job without an outcome, and resets the cards. Call it while no daemon runs."""
        self._boots += 1
        for job_id in self.running:
            self.end_job(job_id, outcome=False)
        for call in self._calls:
            call.cancel()
        for card in self.cards:
            card.limit_w, card.persistence, card.clock_mhz, card.foreign = card.default_w, False, None, False

    def call(self, question: Question, worker: "Worker") -> None:
        card = worker.cards[question.index]
        task = asyncio.create_task(self._serve(card, question, worker, self.on_question(card)))
        self._calls.add(task)
        task.add_done_callback(self._calls.discard)

    async def _serve(self, card: Card, question: Question, worker: "Worker", token: object) -> None:
        """Answers a question. A call that has reached the driver runs to its end, even if its caller dies."""
        async with card.driver_lock:
            await self._delay(card)
            fault = Fault("lost", "lost") if card.fault == "lost" or card.driver != "nvidia" else None
            if question.change and not fault:
                fault = self._change(card, question, token)
            answer, read_at = (
                Answer(question.index, None if fault else card.read(question.index), fault),
                Clock.now,
            )
            await self._delay(card)
        if worker.send(answer) and not (fault and question.change):
            self.on_answer(card, None if fault else read_at)

    async def _delay(self, card: Card) -> None:
        await asyncio.sleep(self.generator.uniform(0.001, 1.2 if card.fault == "slow" else 0.02))
        while card.fault == "hung":
            await asyncio.sleep(0.25)

    def _change(self, card: Card, question: Question, token: object) -> Fault | None:
        if card.fault in ("denied", "error"):
            return Fault("denied" if card.fault == "denied" else "failed", "refused")
        if card.fault != "deaf" or not isinstance(question.change, SetLimit):
            card.persistence = True
            if isinstance(question.change, SetLimit):
                before_w, card.limit_w = card.limit_w, question.change.limit_w
                self.on_write(card, before_w, token)
            elif isinstance(question.change, LockClocks):
                card.clock_mhz = question.change.clock_mhz
        return Fault("failed", "unknown error") if card.fault == "unsure" else None

    async def _launch(self, spawn: Spawn) -> None:
        path = spawn.folder.path
        taken = (path / jobfiles.ticket_file(spawn.ticket)).rename(path / jobfiles.LAUNCH)
        launch: jobfiles.Launch = json.loads(taken.read_text())
        job_id = int(launch["env"]["RIGD_JOB_ID"])
        cards = [card for card in self.cards if card.uuid in launch["env"]["CUDA_VISIBLE_DEVICES"]]
        self._supervisors[path], self._job_folders[job_id] = os.pipe(), path
        self.on_job_start(job_id, cards)
        for card in cards:
            card.job_id = job_id

    async def _probe(self, uuids: list[str]) -> Failed:
        """Stands in for a probe. It loads its cards like a job, and measures nothing."""
        cards = [card for card in self.cards if card.uuid in uuids]
        try:
            self.on_job_start(PROBE, cards)
            for card in cards:
                card.job_id = PROBE
            await asyncio.sleep(0.5)
        finally:
            for card in cards:
                card.job_id = None
        return Failed(None, "virtual", False)

    def _control(self, path: Path) -> int | None:
        return os.dup(self._supervisors[path][1]) if path in self._supervisors else None


class Worker:
    """A stand-in for the NVML worker, with as much of asyncio's Process as the daemon uses."""

    def __init__(self, world: World) -> None:
        self.pid = None  # A signal to any number would reach real processes.
        self.returncode: int | None = None
        self.stdin, self.stdout = self, asyncio.StreamReader()
        self._call: Callable[[Question, Worker], None] = world.call
        self.cards = world.listed
        self.send(Hello(Driver("virtual", len(self.cards))))

    def write(self, line: bytes) -> None:
        if self.returncode is not None:
            return
        if isinstance(question := msgspec.json.decode(line, type=Question | Glance), Question):
            self._call(question, self)
        elif any(card.fault in ("lost", "hung", "slow") or card.driver != "nvidia" for card in self.cards):
            self.send(Glimpse(()))
        else:
            readings = (card.read().sensors for card in self.cards)
            self.send(Glimpse(tuple((each.limit_w, each.memory_used_bytes) for each in readings)))

    def send(self, message: Hello | Answer | Glimpse) -> bool:
        if self.returncode is None:
            self.stdout.feed_data(msgspec.json.encode(message) + b"\n")
        return self.returncode is None

    def kill(self) -> None:
        self.returncode = -9
        self.stdout.feed_eof()

    async def wait(self) -> None:
        pass
