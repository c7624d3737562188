"""Runs the owner's commands on chosen events."""

import asyncio
import logging
import os
from collections.abc import Sequence

import msgspec

from rigd.base import text
from rigd.errors import RigError
from rigd.host import child
from rigd.model.config import Notify
from rigd.model.events import Event

log = logging.getLogger("rigd")

TIMEOUT_S = 30
MOST_WAITING = 100
PATH = "/usr/local/bin:/usr/bin:/bin"


class Notifier:
    """Gives each command a queue of its own, so that one which hangs delays no other."""

    def __init__(self, simulated: bool) -> None:
        self._simulated = simulated
        self._lines: dict[Notify, tuple[asyncio.Queue[Event], asyncio.Task[None]]] = {}
        self._failures: dict[Notify, tuple[int, str]] = {}  # How many have failed in a row, and the last why.

    def configure(self, commands: Sequence[Notify]) -> None:
        for notify in self._lines.keys() - commands:
            self._lines.pop(notify)[1].cancel()
            self._failures.pop(notify, None)
        for notify in commands - self._lines.keys():
            line = asyncio.Queue[Event](MOST_WAITING)
            self._lines[notify] = line, asyncio.create_task(self._serve(notify, line))

    def offer(self, event: Event) -> None:
        for notify, (line, _) in self._lines.items():
            if event.kind in notify.on or (event.is_failure and "failed" in notify.on):
                try:
                    line.put_nowait(event)
                except asyncio.QueueFull:
                    self._note_failure(notify, "it is too far behind")

    def failures(self) -> list[tuple[str, int, str]]:
        """Returns each program whose last delivery failed, with how many have in a row, and why."""
        return [(notify.command[0], *failure) for notify, failure in self._failures.items()]

    async def test(self, event: Event) -> list[tuple[str, str | None]]:
        """Sends an event through every command, and returns each program with its trouble."""
        commands = list(self._lines)
        troubles = await asyncio.gather(*(self._deliver(notify, event) for notify in commands))
        return [(notify.command[0], trouble) for notify, trouble in zip(commands, troubles, strict=True)]

    async def _serve(self, notify: Notify, line: "asyncio.Queue[Event]") -> None:
        while True:
            await self._deliver(notify, await line.get())

    async def _deliver(self, notify: Notify, event: Event) -> str | None:
        try:
            trouble = await asyncio.wait_for(self._send(notify, event), TIMEOUT_S)
        except asyncio.TimeoutError:
            trouble = f"it took more than {TIMEOUT_S} s"
        except OSError as error:
            trouble = f"it cannot be started: {error.strerror}"
        except (ValueError, RigError) as error:
            trouble = str(error)
        if trouble:
            self._note_failure(notify, trouble := text.printable(trouble))
        else:
            self._failures.pop(notify, None)
        return trouble

    def _note_failure(self, notify: Notify, trouble: str) -> None:
        log.warning("notifying through %s failed: %s", notify.command[0], trouble)
        if notify in self._lines:
            self._failures[notify] = self._failures.get(notify, (0, ""))[0] + 1, trouble

    async def _send(self, notify: Notify, event: Event) -> str | None:
        user = child.account(notify.user) if os.geteuid() == 0 else None
        env = {"PATH": PATH, "HOME": user.pw_dir if user else os.path.expanduser("~"), "LANG": "C.UTF-8"}
        record = {"simulated": self._simulated, "host": os.uname().nodename, **msgspec.structs.asdict(event)}
        async with child.running(notify.command, env, user, msgspec.json.encode(record) + b"\n") as running:
            said = b""
            while more := await running.output.read(4096):
                said = (said + more)[-200:]
            code = await running.process.wait()
        return (
            f"it exited with code {code}: {said.decode(errors='replace').strip() or 'no output'}"
            if code
            else None
        )
