"""Every process on the cards, with keys that send it a signal."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType

from rigd.base import procfs, text
from rigd.client import rows
from rigd_tui import ink
from rigd_tui.dialogs import Confirm
from rigd_tui.feed import Query
from rigd_tui.ink import Line, Tone
from rigd_tui.keys import Key, bindings
from rigd_tui.pages.page import OPEN_CARD, Page
from rigd_tui.widgets.canvas import Sheet
from rigd_tui.widgets.table import Column, Table

if TYPE_CHECKING:
    from rigd.client import records

_EFFECTS = {
    "SIGTERM": "That asks it to end.",
    "SIGINT": "That is what Ctrl-C does.",
    "SIGKILL": "It ends at once, and loses whatever it has not saved.",
}
_SIGNAL_KEYS = (
    Key("x", "signal('SIGTERM')", "Terminate", "Ask the process to end (SIGTERM)"),
    Key("i", "signal('SIGINT')", "Interrupt", "Interrupt the process, as Ctrl-C does (SIGINT)"),
    Key("X", "signal('SIGKILL')", "Kill", "Kill the process (SIGKILL)"),
)


def _cell(heading: str, tone: Tone = "plain") -> Callable[[records.GpuProcess], Line]:
    return lambda process: ink.span(rows.process_row(process)[rows.PROCESS_HEADER.index(heading)], tone)


COLUMNS: tuple[Column[records.GpuProcess], ...] = (
    Column("PID", _cell("PID", "dim"), 7, right=True, key=lambda process: process["pid"], gap=1),
    Column("CARDS", _cell("GPUS"), most=12, key=lambda process: process["gpu_indices"]),
    Column("USER", _cell("USER"), most=10),
    Column("MEMORY", _cell("MEMORY"), 9, right=True, key=lambda process: process["memory_used_bytes"]),
    Column("JOB OR CONTAINER", _cell("JOB OR CONTAINER", "cool"), most=24, drop=1),
    Column("AGE", _cell("AGE", "dim"), most=11, right=True, key=lambda process: process["age_s"], drop=2),
    Column("COMMAND", _cell("COMMAND"), 7, fill=1),
)


class Processes(Page):
    TITLE = "Procs"
    KEYS = (*_SIGNAL_KEYS, OPEN_CARD)
    BINDINGS: ClassVar[list[BindingType]] = bindings(_SIGNAL_KEYS)

    def compose(self) -> ComposeResult:
        self._table = Table(
            COLUMNS, lambda process: process["pid"], "No process is using a card.", "processes"
        )
        yield self._table
        yield Sheet(self._draw_detail, "detail")

    def queries(self) -> Sequence[Query]:
        return [Query("ps", 2)]

    def fill(self) -> None:
        if answer := self.feed.get("ps"):
            self._table.show(answer["processes"])

    def on_table_moved(self) -> None:
        self.update()

    def on_table_chosen(self) -> None:
        if process := self._table.current:
            self.shared.bus_id = process["gpus"][0]
            self.post_message(self.Open("Card"))

    def action_signal(self, name: str) -> None:
        if not (process := self._table.current):
            return
        if process["start_ticks"] is None:
            self.say(
                f"Process {process['pid']} is outside rigd's view, as in another container.", refused=True
            )
            return
        detail = _EFFECTS[name]
        if process["job"]:
            detail += (
                f" It belongs to job {process['job']}, which will probably fail; the Jobs page cancels a job."
            )
        question = f"Send {name} to process {process['pid']}, {process['name']}, of {process['user']}?"
        self.confirm(Confirm(question, detail, "Send it"), lambda _: self._send(process, name))

    def _send(self, process: records.GpuProcess, name: str) -> None:
        """The dashboard sends it, and not the daemon, so the kernel checks the user's own rights."""
        pid = process["pid"]
        try:
            if not (found := procfs.read(pid)) or found.start_ticks != process["start_ticks"]:
                raise ProcessLookupError
            os.kill(pid, signal.Signals[name])
        except ProcessLookupError:
            self.say(
                f"Process {pid} has ended or is not visible from here, so nothing was sent.", refused=True
            )
        except PermissionError:
            self.say(f"Process {pid} belongs to {process['user']}. Ask them, or use sudo.", refused=True)
        else:
            self.say(f"Sent {name} to process {pid}.")
        self.feed.refresh()

    def _draw_detail(self, width: int, _height: int) -> list[Line]:
        answer, lines = self.feed.get("ps"), []
        for note in answer["notes"] if answer else ():
            lines += ink.wrap(ink.span(note, "warn"), width)
        if process := self._table.current:
            owner = rows.process_owner(process)
            aside = None if owner == text.UNKNOWN else ink.span(owner, "cool")
            lines.append(ink.heading(f"Process {process['pid']}", width, aside))
            lines += ink.wrap(ink.span(rows.process_command(process)), width)
        return lines
