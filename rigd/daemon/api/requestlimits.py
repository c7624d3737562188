"""How many connections each user may have, so that one who is slow or stuck costs only themselves."""

import asyncio
import resource
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from aiohttp import web

from rigd.errors import TooMany
from rigd.host import sockets
from rigd.model.jobs import Caller

MOST_IDLE = 1024  # connections without a whole request; beyond it, the user's oldest is dropped
MOST_REQUESTS = 512
MOST_UPLOADS = 8
UPLOAD_BYTES = 2**18  # a larger body counts as an upload
UPLOAD_DEADLINE_S = 30
OPEN_FILES = 65_536


def raise_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < (wanted := min(hard, OPEN_FILES)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class RequestLimits:
    def __init__(self) -> None:
        self._idle: defaultdict[int, dict[Any, None]] = defaultdict(dict)  # by user: transports, oldest first
        self._counts: Counter[tuple[int, str]] = Counter()
        self._most_idle = min(MOST_IDLE, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)

    def protocol(self, make_handler: Callable[[], asyncio.Protocol]) -> asyncio.Protocol:
        return _Arrival(self._rest, make_handler)

    async def receive(self, caller: Caller, request: web.Request) -> None:
        size_bytes = request.content_length
        if request.body_exists and (size_bytes is None or size_bytes > UPLOAD_BYTES):
            with self._counted(caller, "large uploads", MOST_UPLOADS):
                try:
                    await asyncio.wait_for(request.read(), UPLOAD_DEADLINE_S)
                except asyncio.TimeoutError:
                    raise web.HTTPRequestTimeout() from None
        await request.read()

    @contextmanager
    def serving(self, caller: Caller, transport: object, may_wait: bool) -> Iterator[None]:
        """Requests that wait are counted apart, so that they never lock out those that control the rig."""
        with self._counted(caller, "waiting requests" if may_wait else "requests", MOST_REQUESTS):
            self._idle[caller.uid].pop(transport, None)
            try:
                yield
            finally:
                self._rest(caller.uid, transport)

    @contextmanager
    def _counted(self, caller: Caller, what: str, most: int) -> Iterator[None]:
        if self._counts[key := (caller.uid, what)] >= most:
            raise TooMany(f"you have {most} {what} under way already.", "End some, or let them finish.")
        self._counts[key] += 1
        try:
            yield
        finally:
            self._counts[key] -= 1

    def _rest(self, uid: int, transport: Any) -> None:
        idle = self._idle[uid]
        idle[transport] = None
        if len(idle) > self._most_idle:
            self._idle[uid] = idle = {
                each: None for each in idle if each.get_extra_info("socket").fileno() >= 0
            }
        if len(idle) > self._most_idle:
            del idle[oldest := next(iter(idle))]
            oldest.abort()


class _Arrival(asyncio.Protocol):
    def __init__(
        self, admit: Callable[[int, Any], None], make_handler: Callable[[], asyncio.Protocol]
    ) -> None:
        self._admit = admit
        self._make_handler = make_handler

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._admit(sockets.peer(transport.get_extra_info("socket"))[0], transport)
        transport.set_protocol(handler := self._make_handler())
        handler.connection_made(transport)
