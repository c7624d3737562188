"""Wakes whoever is waiting at the moment, again and again."""

import asyncio
from contextlib import suppress


class Broadcast:
    def __init__(self) -> None:
        self._waiters: set[asyncio.Future[None]] = set()

    def notify_all(self) -> None:
        for waiter in self._waiters:
            with suppress(asyncio.InvalidStateError):
                waiter.set_result(None)

    async def wait(self, timeout_s: float | None = None) -> None:
        self._waiters.add(waiter := asyncio.get_running_loop().create_future())
        try:
            await asyncio.wait([waiter], timeout=timeout_s)
        finally:
            self._waiters.remove(waiter)
