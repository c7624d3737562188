"""Starts, reloads and stops the daemon, and keeps it up while its configuration or its state is unusable.

Without its state the daemon runs on an empty database in memory, holds the caps, and takes no jobs. Once the
state can be opened, a new `Rig` takes the place of that one.
"""

import asyncio
import logging
import sqlite3
from contextlib import ExitStack, suppress
from pathlib import Path

from rigd.daemon.configfile import ConfigFile
from rigd.daemon.loop import Loop
from rigd.daemon.machine import Machine
from rigd.daemon.notify import Notifier
from rigd.daemon.rig import START_DEADLINE_S, Base, Rig
from rigd.daemon.store import eventtable, powerfile, schema
from rigd.daemon.store.rowtext import DamagedRecord
from rigd.daemon.store.store import Store
from rigd.errors import BadInput, RigError
from rigd.host.filewatch import FileWatch
from rigd.host.inhibitor import SleepInhibitor
from rigd.host.nvml_client import Nvml
from rigd.model.events import EventFilter
from rigd.model.powermemory import PowerMemory

log = logging.getLogger("rigd")

DATABASE = "rigd.db"
RETRY_EVERY_S = 1


def has_run_before(state_dir: Path) -> bool:
    return any((state_dir / name).exists() for name in (DATABASE, powerfile.NAME))


class Daemon:
    def __init__(self, machine: Machine, config_file: ConfigFile, state_dir: Path) -> None:
        self._base = Base(
            machine,
            config_file,
            state_dir,
            powerfile.PowerFile(state_dir),
            Nvml(machine.nvml_worker_command),
            Notifier(machine.simulated, lambda: self.rig.notifier.save(self.rig.store)),
            SleepInhibitor(machine.inhibit_sleep_command),
        )
        config_file.refuse_if_emptied(self._base.power_file.memory.config)
        self._database = state_dir / DATABASE
        self._database_watch = FileWatch(self._database, state_dir / f"{DATABASE}-wal")
        self._changing_over = asyncio.Lock()
        try:
            self.rig = self._open()
        except RigError as error:
            self.rig = Rig(self._base, Store(None), error)
        self._loop = Loop(self.rig)

    def _open(self) -> Rig:
        try:
            with ExitStack() as on_failure:
                store = Store(self._database, self._base.machine.boot_id)
                on_failure.callback(store.close)
                self._base.power_file.merge(store.record(PowerMemory) or PowerMemory())
                rig = Rig(self._base, store)
                on_failure.pop_all()
                return rig
        except DamagedRecord as error:
            raise schema.damaged(self._database, error) from None
        except (OSError, sqlite3.Error) as error:
            raise RigError(
                f"rigd cannot use its state in {self._base.state_dir}: {getattr(error, 'strerror', error)}.",
                "See that the disk has room and is writable, and that no other program has rigd.db locked.",
            ) from None
        except RigError:
            raise
        except Exception as error:  # Whatever it is, the caps have to hold.
            log.exception("the state cannot be opened")
            advice = "Please report this, with the traceback in its log, and keep the state folder as it is."
            raise schema.Refused(f"rigd fails at opening its state: {error!r}.", advice) from None
        finally:
            self._database_watch.mark_read()

    async def current_rig(self) -> Rig:
        async with self._changing_over:
            return self.rig

    async def start(self) -> None:
        nvml = self._base.nvml
        await nvml.start(START_DEADLINE_S)
        if nvml.fault and nvml.fault.kind == "no_driver":
            raise RigError(
                f"{nvml.fault.message}.",
                "Get `nvidia-smi` to work first. Without cards, try `rigctl demo` or `rigd --sim demo`.",
            )
        await self._loop.start()

    async def run(self) -> None:
        """Runs until it is cancelled."""
        passes = asyncio.create_task(self._loop.run())
        try:
            while self.rig.state_error or self._base.config_file.config is None:
                await asyncio.sleep(RETRY_EVERY_S)
                if self._base.config_file.may_be_mended():
                    await self.try_reload("rigd, as the file has changed")
                if self.rig.state_error and (rig := self._try_state(self.rig.state_error)):
                    await self._change_over(rig, passes)
                    passes = asyncio.create_task(self._loop.run())
            await passes
        finally:
            passes.cancel()

    def _try_state(self, before: RigError) -> Rig | None:
        """Opens the state if it can. A check is slow, so a refused database waits until it has changed."""
        watch = self._database_watch
        if not watch.poll() or (isinstance(before, schema.Refused) and not watch.has_changed):
            return None
        try:
            return self._open()
        except RigError as error:
            self.rig.state_error = error
            return None

    async def _change_over(self, rig: Rig, passes: "asyncio.Task[None]") -> None:
        old = self.rig
        old.power.retire()
        async with self._changing_over:
            async with old.turn:
                old.jobs.stopping = True
                passes.cancel()
                await old.close()
            self._base.nvml.forget_readings()  # A write of the old one may still be on its way.
            rig.metrics_address = old.metrics_address
            rig.events.take_over(old.store.run(eventtable.find, 0, eventtable.EVENTS_KEPT, EventFilter()))
            rig.events.record("recovered", f"rigd can use its state in {self._base.state_dir} again")
            self.rig, self._loop = rig, Loop(rig)
            await self._loop.start()

    async def reload(self, who: str) -> None:
        """Returns once the cards have been read back. A file that is bad, or gone, changes nothing."""
        rig, file = await self.current_rig(), self._base.config_file
        async with rig.turn:
            if config := file.read():
                await rig.configure(config)
        if error := file.error:
            rig.events.record("config", f"not reloaded (by {who}): {error}")
            rig.wake()
            raise BadInput(error.cause, f"{error.advice} The earlier configuration stays in force.")
        rig.events.record("config", f"reloaded {file.path} (by {who})")
        await self._loop.make_pass(START_DEADLINE_S)

    async def try_reload(self, who: str) -> None:
        with suppress(BadInput):  # It has become an event.
            await self.reload(who)

    async def stop(self) -> None:
        await self._loop.stop()

    async def close(self) -> None:
        self._base.inhibitor.hold(False)
        await self.rig.close()
        await self._base.nvml.close()
        self.rig.store.close()
