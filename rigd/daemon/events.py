"""Records what happened, in the log and in the database."""

import logging
import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from rigd.base import text
from rigd.daemon.broadcast import Broadcast
from rigd.daemon.store import eventtable
from rigd.daemon.store.store import Store
from rigd.model.events import Event, EventFilter, EventKind
from rigd.model.health import Finding

log = logging.getLogger("rigd")

REPEAT_WITHIN_S = 60
MOST_UNSAVED = MOST_RANGES = 1000


class Events:
    def __init__(
        self, store: Store, on_new: Callable[[Event], None], uuids_of: Callable[[Sequence[str]], list[str]]
    ) -> None:
        self._uuids_of = uuids_of
        self._store = store
        self._on_new = on_new
        self._recent: dict[str, Event] = {}  # by message
        self._unsaved: dict[tuple[float, str], Event] = {}  # By time and message, until the disk allows.
        self._recorded = Broadcast()

    def record(
        self,
        kind: EventKind,
        message: str,
        gpus: Sequence[str] = (),
        job_id: int | None = None,
        finding: Finding | None = None,
        is_failure: bool = False,
        is_ending: bool = False,
        job_ids: Sequence[int] = (),
    ) -> None:
        now, message = time.time(), text.printable(message)
        self._recent = {m: e for m, e in self._recent.items() if 0 <= now - e.at_unix_s < REPEAT_WITHIN_S}
        # Another tool that fights over a limit each second must not flush the history.
        if kind in ("drift", "cap_failed") and (earlier := self._recent.get(message)):
            event = replace(earlier, last_unix_s=now, count=earlier.count + 1)
        else:
            event = Event(0, kind, message, tuple(gpus), job_id, now, now, 1, finding, is_failure, is_ending)
            job_ranges = tuple((first, last) for first, last in text.spans(sorted(job_ids))[:MOST_RANGES])
            event = replace(event, uuids=tuple(self._uuids_of(gpus)), job_ranges=job_ranges)
            log.info("%s", message)
        if kind in ("drift", "cap_failed"):
            self._recent[message] = event
        if len(self._unsaved) >= MOST_UNSAVED:
            del self._unsaved[next(iter(self._unsaved))]
        self._unsaved[event.at_unix_s, message] = event
        event = self.flush() or event
        if event.count == 1:
            self._on_new(event)

    def take_over(self, earlier: Sequence[Event]) -> None:
        """Adds the events of the time in which the database could not be used."""
        self._unsaved |= {(event.at_unix_s, event.message): replace(event, id=0) for event in earlier}

    def flush(self) -> Event | None:
        """Returns the last one with its id, once all are stored."""
        if not self._unsaved:
            return None
        with self._store.attempting("events"):
            for key, event in list(self._unsaved.items()):
                stored = self._store.run(eventtable.save, event)
                del self._unsaved[key]
                if self._recent.get(event.message) is event:
                    self._recent[event.message] = stored
                self._recorded.notify_all()
            return stored
        return None

    async def after(
        self, event_id: int | None, most: int, timeout_s: float, wanted: EventFilter
    ) -> list[Event]:
        """Returns the events after an id, or without one the latest. It waits if there are none yet."""
        if timeout_s and not self._store.run(eventtable.find, event_id, 1, wanted):
            await self._recorded.wait(timeout_s)
        return self._store.run(eventtable.find, event_id, most, wanted)
