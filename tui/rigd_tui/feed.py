"""Keeps the daemon's answers current. Requests run in threads, so that no key waits for one."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from rigd.client import Client
from rigd.errors import NoDaemon, RigError

if TYPE_CHECKING:
    from rigd.client import records

T = TypeVar("T")

STALE_AFTER_S = 3
AFTER_SAMPLE_S = 0.25  # the daemon samples on each full second of the same clock
LEAST_PAUSE_S = 0.05
DRAW_S = 0.08
EVENTS_PAUSE_S = 0.5
MOST_BUSY = 0.05  # a long answer, such as 10,000 jobs, is asked for less often
MOST_EVENTS = 500


async def in_thread(work: Callable[[], T]) -> T:
    """Runs it in a thread that, unlike asyncio.to_thread's, lets the program end while the daemon hangs."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()

    def run() -> None:
        try:
            settle = partial(future.set_result, work())
        except Exception as error:
            settle = partial(future.set_exception, error)
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(lambda: future.done() or settle())

    threading.Thread(target=run, daemon=True).start()
    return await future


@dataclass(frozen=True)
class Query:
    path: str
    every_s: float = 1
    parameters: Mapping[str, object] = field(default_factory=dict)


ALWAYS = (Query("status"), Query("health"), Query("bench", 5))


class Feed:
    def __init__(self, client: Client, on_change: Callable[[], None]) -> None:
        self.client = client
        self.wanted: tuple[Query, ...] = ()  # The page in view sets these.
        self.events: list[records.Event] = []
        self._on_change = on_change
        # For each path, this has the query, its answer, and when to ask again.
        self._answers: dict[str, tuple[Query, Any, float]] = {}
        self._trouble: str | None = None
        self._heard_at = time.monotonic()
        self._poked = asyncio.Event()

    @overload
    def get(self, path: Literal["status"]) -> records.Status | None: ...
    @overload
    def get(self, path: Literal["health"]) -> records.Health | None: ...
    @overload
    def get(self, path: Literal["bench"]) -> records.Bench | None: ...
    @overload
    def get(self, path: Literal["history"]) -> records.History | None: ...
    @overload
    def get(self, path: Literal["gpus/history"]) -> records.CardPasts | None: ...
    @overload
    def get(self, path: Literal["ps"]) -> records.Processes | None: ...
    @overload
    def get(self, path: Literal["jobs"]) -> records.JobList | None: ...
    @overload
    def get(self, path: Literal["energy"]) -> records.Energy | None: ...
    @overload
    def get(self, path: Literal["topo"]) -> records.Topology | None: ...
    @overload
    def get(self, path: str) -> Any: ...
    def get(self, path: str) -> object:
        """Returns the latest answer, or None until the daemon has answered the query as it now stands."""
        query, answer, _ = self._answers.get(path, (None, None, 0))
        return answer if query in (*ALWAYS, *self.wanted) else None

    @property
    def stale(self) -> tuple[str, float] | None:
        """Returns why the answers are stale and for how many seconds, or None if they are fresh."""
        age_s = time.monotonic() - self._heard_at
        why = self._trouble or ("the daemon does not answer." if age_s > STALE_AFTER_S else None)
        return (why, age_s) if why else None

    def want(self, *queries: Query) -> None:
        if queries != self.wanted:
            self.wanted = queries
            # The page is drawn first: decoding a long answer holds up every thread.
            asyncio.get_running_loop().call_later(DRAW_S, self._poked.set)

    def refresh(self, only: Sequence[Query] | None = None) -> None:
        """Makes these queries, or all, due at once, as after a change."""
        for path, (query, answer, _) in self._answers.items():
            if only is None or query in only:
                self._answers[path] = query, answer, 0
        self._poked.set()

    async def poll(self) -> None:
        while True:
            self._poked.clear()
            try:
                for query in filter(self._is_due, (*ALWAYS, *self.wanted)):
                    await self._ask(query)
            except RigError as error:
                self._trouble = error.cause
            self._on_change()
            await asyncio.sleep(LEAST_PAUSE_S)
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._poked.wait(), 1 - (time.monotonic() - AFTER_SAMPLE_S) % 1)

    def _is_due(self, query: Query) -> bool:
        asked, _, due_at = self._answers.get(query.path, (None, None, 0))
        return asked != query or time.monotonic() >= due_at or self._trouble is not None

    async def _ask(self, query: Query) -> None:
        began, answer = time.monotonic(), None
        try:
            answer = await in_thread(partial(self.client.call, "GET", query.path, **query.parameters))
        except RigError as error:
            if query in ALWAYS or isinstance(error, NoDaemon):
                raise
        self._heard_at, self._trouble = time.monotonic(), None
        slow_s = 0 if query in ALWAYS else min(10, (self._heard_at - began) / MOST_BUSY)
        turn_at = began - (began - AFTER_SAMPLE_S) % 1
        self._answers[query.path] = query, answer, turn_at + max(query.every_s, slow_s)

    async def follow_events(self) -> None:
        """Collects events and refreshes on each, so a card's trouble shows at once, not at the next poll."""
        after = None
        while True:
            ask = partial(self.client.call, "GET", "events", after=after, most=MOST_EVENTS, timeout_s=30)
            try:
                answer: records.Events = await in_thread(ask)
            except RigError:
                after = None  # the next daemon may have another history
                await asyncio.sleep(1)
                continue
            if new := answer["events"]:
                self.events = [*(self.events if after else ()), *new][-MOST_EVENTS:]
                after = new[-1]["id"]
                self.refresh(ALWAYS)
            await asyncio.sleep(EVENTS_PAUSE_S)
