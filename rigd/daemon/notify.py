"""Runs the owner's commands on chosen events."""

import asyncio
import logging
import os
from collections.abc import Sequence

import msgspec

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

    def configure(self, commands: Sequence[Notify]) -> None:
        for notify in self._lines.keys() - commands:
            self._lines.pop(notify)[1].cancel()
        for notify in commands - self._lines.keys():
            line = asyncio.Queue[Event](MOST_WAITING)
            self._lines[notify] = line, asyncio.create_task(self._serve(notify, line))

    def offer(self, event: Event) -> None:
        for notify, (line, _) in self._lines.items():
            if event.kind in notify.on:
                try:
                    line.put_nowait(event)
                except asyncio.QueueFull:
                    log.warning("%s is too far behind, and misses event %d", notify.command[0], event.id)

    async def _serve(self, notify: Notify, line: "asyncio.Queue[Event]") -> None:
        while True:
            event = await line.get()
            try:
                trouble = await asyncio.wait_for(self._send(notify, event), TIMEOUT_S)
            except asyncio.TimeoutError:
                trouble = f"it took more than {TIMEOUT_S} s"
            except (OSError, ValueError, RigError) as error:
                trouble = str(error)
            if trouble:
                log.warning("notifying through %s failed: %s", notify.command[0], trouble)

    async def _send(self, notify: Notify, event: Event) -> str | None:
        user = child.account(notify.user) if os.geteuid() == 0 else None
        env = {"PATH": PATH, "HOME": user.pw_dir if user else os.path.expanduser("~"), "LANG": "C.UTF-8"}
        record = {"simulated": self._simulated, "host": os.uname().nodename, **msgspec.structs.asdict(event)}
        async with child.running(notify.command, env, user, msgspec.json.encode(record) + b"\n") as running:
            said = b""
            while more := await running.output.read(4096):
                said = (said + more)[-200:]
            code = await running.process.wait()
        return f"it exited with code {code}: {said.decode(errors='replace').strip()}" if code else None
