"""Draws the dashboard of `rigctl demo --top` into a PNG file. It needs the font DejaVu Sans Mono."""

import argparse
import asyncio
from pathlib import Path

import resvg_py

from rigd.cli.demo import busyrack
from rigd.client import Client
from rigd_tui.app import Dashboard

SIZE = 120, 40


def png(dashboard: Dashboard) -> bytes:
    svg = dashboard.export_screenshot(title="rigctl top").replace("Fira Code", "DejaVu Sans Mono")
    return bytes(resvg_py.svg_to_bytes(svg_string=svg))


async def draw(socket: str, file: Path) -> None:
    dashboard = Dashboard(Client(socket))
    async with dashboard.run_test(size=SIZE) as pilot:
        await pilot.pause(20)  # The jobs are under way by then.
        file.write_bytes(png(dashboard))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    file = parser.parse_args().file.absolute()
    with busyrack.running() as socket:
        asyncio.run(draw(socket, file))


if __name__ == "__main__":
    main()
