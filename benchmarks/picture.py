"""Draws the dashboard of `rigctl demo --top` into a PNG file. It needs the font DejaVu Sans Mono."""

import argparse
import asyncio
import html
import re
from pathlib import Path

import resvg_py

from rigd.cli.demo import busyrack
from rigd.client import Client
from rigd_tui.app import Dashboard

SIZE = 140, 48
_TEXT = re.compile(r'(<text [^>]*?)x="([\d.]+)"([^>]*?)textLength="([\d.]+)"([^>]*)>([^<]+)</text>')


def png(dashboard: Dashboard) -> bytes:
    svg = dashboard.export_screenshot(title="rigctl top").replace("Fira Code", "DejaVu Sans Mono")
    return bytes(resvg_py.svg_to_bytes(svg_string=_TEXT.sub(_place_characters, svg)))


def _place_characters(found: re.Match[str]) -> str:
    """Gives each character its own cell, since Braille dots come from a font of another width."""
    before, left, between, length, after, content = found.groups()
    characters = html.unescape(content)
    step = float(length) / len(characters)
    return "".join(
        f'{before}x="{float(left) + step * position:.1f}"{between}{after}>{html.escape(character)}</text>'
        for position, character in enumerate(characters)
        if character.strip()
    )


async def draw(socket: str, file: Path) -> None:
    dashboard = Dashboard(Client(socket))
    async with dashboard.run_test(size=SIZE) as pilot:
        await pilot.pause(20)  # The jobs are under way by then.
        await pilot.press(*"zzzz")  # The graphs show a day.
        await pilot.pause(2)
        file.write_bytes(png(dashboard))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    file = parser.parse_args().file.absolute()
    with busyrack.running() as socket:
        asyncio.run(draw(socket, file))


if __name__ == "__main__":
    main()
