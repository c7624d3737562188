"""Runs the owner's commands on chosen events, until each has succeeded.

What is still to be delivered is stored in the database, so it outlasts a restart and a reboot.
"""

import asyncio
import hashlib
import logging
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import msgspec

from rigd.base import text
from rigd.daemon.broadcast import Broadcast
from rigd.daemon.store.store import Store
from rigd.errors import RigError
from rigd.host import child
from rigd.model.config import Notify
from rigd.model.events import Alert, Event, Outbox
from rigd.policy import alerts

log = logging.getLogger("rigd")

TIMEOUT_S = 30
PATH = "/usr/local/bin:/usr/bin:/bin"


@dataclass
class _Recipient:
    notify: Notify
    backlog: alerts.Backlog = field(default_factory=alerts.Backlog)
    changed: Broadcast = field(default_factory=Broadcast)
    trouble: str | None = None  # Why the latest delivery failed.
    task: asyncio.Task[None] | None = None


def _key(notify: Notify) -> str:
    return hashlib.sha256(msgspec.json.encode(notify)).hexdigest()


class Notifier:
    """Gives each command a backlog of its own, so that one which hangs delays no other."""

    def __init__(self, simulated: bool, on_delivered: Callable[[], None]) -> None:
        self._simulated = simulated
        self._on_delivered = on_delivered
        self._recipients: dict[str, _Recipient] = {}
        self._orphans: list[Alert] = []  # Their command was removed, and no other is left.
        self._is_saved = True

    def configure(self, commands: Sequence[Notify], stored: Outbox | None = None) -> None:
        """A new command takes over the alerts of those that are gone, since it may be a corrected one."""
        wanted = {_key(notify): notify for notify in commands}
        earlier = stored.by_command if stored else {}
        new = wanted.keys() - (earlier or self._recipients).keys()
        for key in self._recipients.keys() - wanted.keys():
            gone = self._recipients.pop(key)
            assert gone.task
            gone.task.cancel()
            self._orphans += gone.backlog.alerts
        self._orphans += (alert for key in earlier.keys() - wanted.keys() for alert in earlier[key])
        for key, notify in wanted.items():
            if not (recipient := self._recipients.get(key)):
                recipient = self._recipients[key] = _Recipient(notify)
                recipient.task = asyncio.create_task(self._serve(recipient))
            recipient.backlog.take_over(earlier.get(key, []))
            for alert in reversed(self._orphans):
                if key in new and alerts.is_selected(notify, alert.event):
                    recipient.backlog.take_over([alert])
            recipient.changed.notify_all()
        if wanted:
            self._orphans = []
        self._is_saved = False

    def offer(self, event: Event) -> None:
        is_about_delivery = event.finding and event.finding.check == "notify"
        for recipient in self._recipients.values():
            if alerts.is_selected(recipient.notify, event) and not (is_about_delivery and recipient.trouble):
                recipient.backlog.add(event, "job" in recipient.notify.on, time.monotonic())
                recipient.changed.notify_all()
                self._is_saved = False

    def save(self, store: Store) -> None:
        if not self._is_saved:
            waiting = {key: recipient.backlog.alerts for key, recipient in self._recipients.items()}
            with store.attempting("the notifications that wait"):
                store.save_record(Outbox(waiting or {"": self._orphans}))
                self._is_saved = True

    def failures(self) -> list[tuple[str, int, str]]:
        """Returns each program whose last delivery failed, with how many alerts wait for it, and why."""
        failing = (recipient for recipient in self._recipients.values() if recipient.trouble)
        return [(each.notify.command[0], len(each.backlog.alerts), each.trouble or "") for each in failing]

    async def test(self, event: Event) -> list[tuple[str, str | None]]:
        """Sends an event through every command, and returns each program with its trouble."""

        async def test_one(recipient: _Recipient) -> tuple[str, str | None]:
            if not (trouble := await self._deliver(recipient, event)):
                recipient.backlog.retry_now()
                recipient.changed.notify_all()
            return recipient.notify.command[0], trouble

        return await asyncio.gather(*map(test_one, self._recipients.values()))

    async def _serve(self, recipient: _Recipient) -> None:
        backlog = recipient.backlog
        while True:
            if alert := backlog.begin(time.monotonic()):
                trouble = await self._deliver(recipient, alerts.as_event(alert))
                backlog.finish(alert, not trouble, time.monotonic())
                if not trouble:
                    self._is_saved = False
                    self._on_delivered()
            else:
                await recipient.changed.wait(backlog.wait_s(time.monotonic()))

    async def _deliver(self, recipient: _Recipient, event: Event) -> str | None:
        try:
            trouble = await asyncio.wait_for(self._send(recipient.notify, event), TIMEOUT_S)
        except asyncio.TimeoutError:
            trouble = f"it took more than {TIMEOUT_S} s"
        except OSError as error:
            trouble = f"it cannot be started: {error.strerror}"
        except (ValueError, RigError) as error:
            trouble = str(error)
        trouble = trouble and text.printable(trouble)
        if trouble and trouble != recipient.trouble:
            log.warning("notifying through %s failed: %s", recipient.notify.command[0], trouble)
        recipient.trouble = trouble
        return trouble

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
