"""The cards and running jobs, refreshed each second."""

import asyncio
from collections.abc import Iterable, Sequence
from typing import ClassVar

from rich.text import Text
from textual import work
from textual.app import App, ComposeResult
from textual.binding import BindingType
from textual.widgets import DataTable, Footer, Static

from rigd import rows, text
from rigd.client import Client
from rigd.errors import RigError

REFRESH_S = 1


class Dashboard(App[None]):
    CSS = "#title { text-style: bold; } #cards { height: 1fr; } #jobs { height: auto; max-height: 25%; }"
    BINDINGS: ClassVar[list[BindingType]] = [("q", "quit", "Quit")]

    def __init__(self, client: Client) -> None:
        super().__init__()
        self._client = client

    def compose(self) -> ComposeResult:
        yield Static(id="title", markup=False)
        yield DataTable(id="cards", cursor_type="row")
        yield DataTable(id="jobs", cursor_type="row")
        yield Static(id="remarks", markup=False)
        yield Footer()

    def on_mount(self) -> None:
        self.query_one("#cards", DataTable).add_columns(*rows.CARD_HEADER)
        self.query_one("#jobs", DataTable).add_columns(*rows.JOB_HEADER)
        self._poll()

    @work
    async def _poll(self) -> None:
        while True:
            try:
                self._show(await asyncio.to_thread(self._client.call, "GET", "status"))
            except RigError as error:
                self.query_one("#title", Static).update(text.printable(f"STALE: {error.cause}"))
            await asyncio.sleep(REFRESH_S)

    def _show(self, status: rows.Record) -> None:
        self.query_one("#title", Static).update(text.printable(rows.title(status)))
        self._fill("#cards", map(rows.card_row, status["gpus"]))
        self._fill("#jobs", map(rows.job_row, status["running_jobs"]))
        self.query_one("#remarks", Static).update("\n".join(map(text.printable, rows.remarks(status))))

    def _fill(self, selector: str, content: Iterable[Sequence[str]]) -> None:
        table = self.query_one(selector, DataTable)
        cursor_row = table.cursor_row
        # As Text, since a plain string would be read as markup.
        table.clear().add_rows([Text(text.printable(cell)) for cell in row] for row in content)
        table.move_cursor(row=cursor_row)
