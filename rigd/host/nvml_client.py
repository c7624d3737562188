"""The daemon's end of the NVML worker. Nothing here waits without a deadline."""

import asyncio
import math
import os
import re
import signal
import time
from collections import deque
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from subprocess import PIPE

import msgspec

from rigd.errors import RigError
from rigd.host import child
from rigd.host.nvml_protocol import (
    Answer,
    FansReleased,
    Glance,
    Glimpse,
    Hello,
    Notice,
    Peers,
    Question,
    Survey,
    Watching,
)
from rigd.model.readings import MAX_CARDS, Change, Driver, Fault, Identity, Reading, Sensors, SetFans

WORKER_MODULE = "rigd.host.nvml_worker"
RESTART_AFTER_S = 3
RELEASE_PATIENCE_S = 8  # A worker that is told to end has this long to release the fans.
_LINE_LIMIT_BYTES = 2**22


@dataclass
class Channel:
    """The latest answer from one card, and its open question."""

    asked_at: float  # When the latest answer was asked for, since a slow answer is old when it arrives.
    glanced_at: float = 0  # When a glance last found the card as it was.
    identity: Identity | None = None
    sensors: Sensors | None = None
    fault: Fault | None = None  # Why the last read failed, if it did.
    pending: "asyncio.Future[Answer] | None" = None
    change_waiting: bool = False  # True while a change waits for the open question. No read may pass it.


def _mapped_library(pid: int) -> str | None:
    with suppress(OSError), open(f"/proc/{pid}/maps", errors="replace") as maps:
        if found := re.search(r"/\S*/libnvidia-ml\.so\S*", maps.read()):
            return found[0]
    return None


class Nvml:
    def __init__(self, worker_command: Sequence[str]) -> None:
        self.driver: Driver | None = None
        self.fault: Fault | None = Fault("hung", "NVIDIA's driver has not answered yet")
        self.channels: list[Channel] = []
        # The bus address and code of each Xid that has not been handled yet.
        self.xids: deque[tuple[str, int]] = deque(maxlen=256)
        self.watched: tuple[int, ...] | None = None
        self.peers: tuple[tuple[int, int], ...] | None = None
        self.released_fans: set[str] = set()  # UUIDs of the cards whose fans a worker has released unasked.
        self._fans_set: set[str] = set()  # UUIDs of the cards whose fans the present worker may have set.
        self._library: str | None = None
        self._restart_after_s: float | None = None  # It is set while the worker is ended on purpose.
        self._command = worker_command
        self._worker: asyncio.subprocess.Process | None = None
        self._greeted = asyncio.Event()
        self._glimpse: asyncio.Future[Glimpse] | None = None  # It is set while a glance is open.
        self._surveying = asyncio.Lock()
        self._keeper: asyncio.Task[None] | None = None

    async def start(self, deadline_s: float) -> None:
        self._keeper = asyncio.create_task(self._keep_worker())
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._greeted.wait(), deadline_s)

    async def close(self) -> None:
        self._restart_after_s = math.inf
        await self._end_worker()
        if self._keeper:
            self._keeper.cancel()
        if self._worker:
            # One that is stuck in the driver may not die; it is abandoned.
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._worker.wait(), 1)

    async def sample(self, deadline_s: float) -> None:
        """Reads every card that is not still busy with an earlier question."""
        ready = (
            i for i, channel in enumerate(self.channels) if not (channel.pending or channel.change_waiting)
        )
        if asked := [self._ask(Question(index)) for index in ready]:
            await asyncio.wait(asked, timeout=deadline_s)

    async def is_unchanged(self, deadline_s: float) -> bool:
        """Returns True if every card has the limit and the memory in use that it had at its last reading."""
        read = [each.sensors for each in self.channels if each.sensors]
        if self._glimpse or self.xids or not (self.is_answering and len(read) == len(self.channels)):
            return False
        assert self._worker and self._worker.stdin
        self._glimpse = glimpse = asyncio.get_running_loop().create_future()
        self._worker.stdin.write(msgspec.json.encode(Glance()) + b"\n")
        await asyncio.wait([glimpse], timeout=deadline_s)
        expected = tuple((sensors.limit_w, sensors.memory_used_bytes) for sensors in read)
        if is_same := glimpse.done() and glimpse.result().cards == expected:
            for channel in self.channels:
                channel.glanced_at = time.monotonic()
        return is_same

    @property
    def library_removed(self) -> bool:
        """Returns True if the worker's libnvidia-ml is gone from the disk.

        The file has its version in its name, so an upgrade takes it away.
        """
        return self._library is not None and not os.path.exists(self._library)

    async def try_afresh(self, deadline_s: float) -> Hello:
        """Returns what a new process gets from NVML, which after an upgrade is not what the worker gets."""
        with suppress(OSError, asyncio.TimeoutError, msgspec.DecodeError):
            return msgspec.json.decode(await self._run_once("--check", 1, deadline_s), type=Hello)
        return Hello()

    async def release_fans_afresh(self, uuids: Iterable[str], deadline_s: float) -> None:
        """Has a new process release these cards' fans, and adds those that it did to `released_fans`."""
        left = set(uuids)

        async def listen(lines: asyncio.StreamReader) -> None:
            await lines.readline()  # The greeting.
            while left and (line := await lines.readline()):
                left.discard(uuid := msgspec.json.decode(line, type=FansReleased).uuid)
                self.released_fans.add(uuid)

        with suppress(OSError, asyncio.TimeoutError, msgspec.DecodeError):
            async with self._new_process("--release-fans", *left) as lines:
                await asyncio.wait_for(listen(lines), deadline_s)

    async def restart(self, deadline_s: float, pause_s: float = 0) -> None:
        """Replaces the worker, since NVML counts the cards only when it starts."""
        self._restart_after_s = pause_s
        self._greeted.clear()
        await self._end_worker()
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._greeted.wait(), pause_s + deadline_s)

    @property
    def is_answering(self) -> bool:
        """Returns False while a question is open. A worker that hangs on a card could not be replaced."""
        return self.fault is None and not any(channel.pending for channel in self.channels)

    def forget_readings(self) -> None:
        for channel in self.channels:
            channel.sensors = None

    async def survey(self, deadline_s: float) -> Survey:
        async with self._surveying:
            with suppress(OSError, asyncio.TimeoutError, msgspec.DecodeError):
                return msgspec.json.decode(await self._run_once("--survey", 2, deadline_s), type=Survey)
        raise RigError("a new process gets no answer from NVML.", "`rigctl health` has advice.")

    async def _run_once(self, option: str, line_number: int, deadline_s: float) -> bytes:
        async with self._new_process(option) as lines:
            return [await asyncio.wait_for(lines.readline(), deadline_s) for _ in range(line_number)][-1]

    @asynccontextmanager
    async def _new_process(self, *options: str) -> AsyncIterator[asyncio.StreamReader]:
        process = await asyncio.create_subprocess_exec(*self._command, *options, stdout=PIPE, cwd="/")
        assert process.stdout
        try:
            yield process.stdout
        finally:
            child.kill(process)
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(process.wait(), 1)

    async def wait_for_turn(self, index: int, deadline_s: float) -> bool:
        """Waits out the card's open question. Returns whether there was one."""
        if index >= len(self.channels) or not (earlier := (channel := self.channels[index]).pending):
            return False
        channel.change_waiting = True
        await asyncio.wait([earlier], timeout=deadline_s)
        channel.change_waiting = False
        return True

    async def change(self, index: int, uuid: str, change: Change, deadline_s: float) -> Reading | Fault:
        """Makes a change, and returns the card's reading afterwards or the fault."""
        silent = Fault("hung", "the card did not answer")
        if index >= len(self.channels) or self.channels[index].pending:
            return self.fault or silent
        if isinstance(change, SetFans):
            self._fans_set.add(uuid)
        future = self._ask(Question(index, change, uuid))
        await asyncio.wait([future], timeout=deadline_s)
        answer = future.result() if future.done() else Answer(index)
        if answer.reading and change == SetFans(None):
            self._fans_set.discard(uuid)
        return answer.reading or answer.fault or silent

    def _ask(self, question: Question) -> "asyncio.Future[Answer]":
        assert self._worker and self._worker.stdin
        channel, asked_at = self.channels[question.index], time.monotonic()
        future: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()

        def record(_: object) -> None:
            answer = future.result()
            channel.pending = None
            if reading := answer.reading:
                channel.identity, channel.sensors = reading.identity, reading.sensors
                channel.asked_at, channel.fault = asked_at, None
            elif not question.change:  # a refused write says nothing about the card's health
                channel.asked_at, channel.sensors, channel.fault = asked_at, None, answer.fault

        future.add_done_callback(record)
        channel.pending = future
        self._worker.stdin.write(msgspec.json.encode(question) + b"\n")
        return future

    async def _keep_worker(self) -> None:
        """Restarts the worker whenever it fails. Only one runs, as a second would hang beside the first."""
        while True:
            try:
                self._worker = await asyncio.create_subprocess_exec(
                    *self._command,
                    stdin=PIPE,
                    stdout=PIPE,
                    limit=_LINE_LIMIT_BYTES,
                    cwd="/",  # `python -m` imports from its folder, which root may not have chosen with care
                    start_new_session=True,  # This keeps a Ctrl-C for the daemon away from the worker.
                )
                self.fault = await self._listen(self._worker)
            except (OSError, ValueError, msgspec.DecodeError) as error:
                self.fault = Fault("driver", f"the NVML worker failed: {error}")
            for index, channel in enumerate(self.channels):
                if channel.pending and not channel.pending.done():
                    channel.pending.set_result(Answer(index, fault=self.fault))
            self.channels = []
            pause_s, self._restart_after_s = self._restart_after_s, None
            if pause_s is None:
                self._greeted.set()
            if self._worker:
                await self._end_worker()
                await self._worker.wait()
            await asyncio.sleep(RESTART_AFTER_S if pause_s is None else pause_s)

    async def _listen(self, worker: asyncio.subprocess.Process) -> Fault:
        """Takes answers until this worker is of no more use, and says why."""
        assert worker.stdout
        ended = Fault("driver", "the NVML worker ended, and is being started again")
        if not (line := await worker.stdout.readline()):
            return ended
        hello = msgspec.json.decode(line, type=Hello)
        if hello.driver is None:
            return hello.fault or ended
        self.driver, self.fault, self._fans_set = hello.driver, None, set()
        self.channels = [Channel(time.monotonic()) for _ in range(min(hello.driver.card_count, MAX_CARDS))]
        self.watched = self.peers = self._glimpse = None
        self._library = _mapped_library(worker.pid)
        self._greeted.set()
        decoder = msgspec.json.Decoder(Answer | Glimpse | Notice)
        async for line in worker.stdout:
            answer = decoder.decode(line)
            if not isinstance(answer, Answer):
                self._note(answer)
                continue
            if answer.fault and answer.fault.kind in ("driver", "mismatch", "no_driver"):
                return answer.fault
            if pending := self.channels[answer.index].pending:
                pending.set_result(answer)
        return ended

    def _note(self, notice: Glimpse | Notice) -> None:
        if isinstance(notice, Glimpse):
            assert self._glimpse
            self._glimpse.set_result(notice)
            self._glimpse = None
        elif isinstance(notice, Watching):
            self.watched = notice.indices
        elif isinstance(notice, Peers):
            self.peers = notice.pairs
        elif isinstance(notice, FansReleased):
            self.released_fans.add(notice.uuid)
        elif identity := self.channels[notice.index].identity:
            self.xids.append((identity.bus_id, notice.code))

    async def _end_worker(self) -> None:
        """Lets the worker release its fans first, since after a driver upgrade no new process could."""
        if not (worker := self._worker):
            return
        if self._fans_set and worker.stdin and worker.returncode is None:
            worker.stdin.close()
            with suppress(ProcessLookupError, asyncio.TimeoutError):
                os.kill(worker.pid, signal.SIGCONT)
                await asyncio.wait_for(worker.wait(), RELEASE_PATIENCE_S)
        child.kill(worker)
