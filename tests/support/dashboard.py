"""The dashboard under Textual's Pilot, seen as its user sees it: as the text on the screen."""

import asyncio
import functools
import time
from contextlib import asynccontextmanager

from rigd_tui.app import Dashboard


def piloted(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


class Viewer:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    @property
    def strips(self):
        return self.app.screen._compositor.render_strips()

    @property
    def lines(self):
        return [strip.text.rstrip() for strip in self.strips]

    @property
    def text(self):
        return "\n".join(self.lines)

    def row(self, words):
        return next((line for line in self.lines if words in line), "")

    async def until(self, probe, timeout_s=30):
        deadline = time.monotonic() + timeout_s
        while not probe():
            assert time.monotonic() < deadline, self.text
            await asyncio.sleep(0.05)

    async def sees(self, *words):
        await self.until(lambda: all(each in self.text for each in words))

    async def told(self, words):
        await self.until(lambda: any(words in note.message for note in self.app._notifications))

    async def press(self, *keys):
        await self.pilot.press(*keys)

    async def click(self, words, times=1):
        y, line = next((y, line) for y, line in enumerate(self.lines) if words in line)
        await self.pilot.click(offset=(line.index(words), y), times=times)


@asynccontextmanager
async def dashboard(client, size=(120, 40), notifications=False):
    async with Dashboard(client).run_test(size=size, notifications=notifications) as pilot:
        viewer = Viewer(pilot)
        await viewer.sees("STATE")
        yield viewer
