"""The PCIe tree, and the bench that measures it."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType

from rigd.base import text
from rigd.client import rows
from rigd.client.topotree import Tree, TreeRow
from rigd.errors import NoDaemon, RigError
from rigd_tui import cells, ink
from rigd_tui.dialogs import Confirm
from rigd_tui.feed import Query, in_thread
from rigd_tui.ink import Line
from rigd_tui.keys import Key, bindings
from rigd_tui.pages.page import OPEN_CARD, CardsPage
from rigd_tui.rig import Trouble
from rigd_tui.widgets.canvas import Sheet
from rigd_tui.widgets.table import Column, Table

if TYPE_CHECKING:
    from rigd.client import records

_BRANCHES = str.maketrans("`|-", "└│─")
_BENCH = (
    Key("b", "bench", "Bench", "Bench all cards: measure their links and all-reduce"),
    Key("B", "bench_chosen", "Bench these", "Bench the cards at or below the cursor"),
    Key("x", "stop", "Stop", "Stop the bench"),
)


class LinkRow(TreeRow):
    best_gb_per_s: float  # The bars are drawn against this, the highest rate in the tree.
    trouble: Trouble | None


def _device(row: LinkRow) -> Line:
    branch = row["branch"].replace("|-", "├-").translate(_BRANCHES)
    return [
        *ink.span(branch, "faint"),
        *ink.span(row["device"], row["trouble"] or ("plain" if row["port"] else "bold")),
    ]


def _trained(row: LinkRow) -> Line:
    return ink.span(row["trained"], "fail" if row["below_expected"] else "plain")


def _meter(row: LinkRow, width: int) -> Line:
    share = cells.share(row["measured_gb_per_s"], row["best_gb_per_s"])
    return ink.bar(share, width, row["trouble"] or "cool") if row["port"] else []


COLUMNS: tuple[Column[LinkRow], ...] = (
    Column("", lambda row: cells.mark(row["trouble"]), 1, gap=0),
    Column("DEVICE", _device, most=48, gap=1),
    Column("PORT", lambda row: ink.span(row["port"], "dim"), most=16, drop=4),
    Column("EXPECTED", lambda row: ink.span(row["expected"]), most=19),
    Column("TRAINED", _trained, most=8),
    Column("THEORY", lambda row: cells.rate(row["gb_per_s"]) if row["port"] else [], right=True, drop=3),
    Column("GB/s", lambda row: cells.rate(row["measured_gb_per_s"]) if row["port"] else [], right=True),
    Column("", sized=_meter, width=8, fill=1, drop=2, gap=1),
    Column("NOTES", lambda row: ink.span(row["notes"], row["trouble"] or "dim"), 14, most=32, fill=2),
)


class Topology(CardsPage):
    TITLE = "Topology"
    KEYS = (*_BENCH, OPEN_CARD, *CardsPage.KEYS)
    BINDINGS: ClassVar[list[BindingType]] = bindings(_BENCH)
    _probe: records.Probe | None = None

    def compose(self) -> ComposeResult:
        self._table = Table(
            COLUMNS,
            lambda row: row["id"],
            "No links are in sight.",
            "tree",
            ordered=True,
            trouble=lambda row: row["trouble"],
        )
        yield self._table
        yield Sheet(self._draw_notes, "notes")

    def queries(self) -> Sequence[Query]:
        return [Query("topo", 2)]

    def fill(self) -> None:
        if topo := self.feed.get("topo"):
            rows = list(Tree(topo).rows())
            best_gb_per_s = max((row["measured_gb_per_s"] or 0 for row in rows), default=0)
            self._table.show(
                [{**row, "best_gb_per_s": best_gb_per_s, "trouble": self._trouble(row)} for row in rows]
            )
        self._table.styles.height = min(
            max(len(self._table.rows), len(self.rig.cards)) + 2, self.room.height * 5 // 6
        )

    def _trouble(self, row: TreeRow) -> Trouble | None:
        card = self.rig.card(row["id"])
        if card and card["trouble"]:
            return card["trouble"]
        return "warn" if row["below_expected"] else None

    def chosen_ids(self) -> Sequence[str]:
        return self._table.current["gpus"] if self._table.current else []

    def on_table_moved(self) -> None:
        self.update()

    def on_table_chosen(self) -> None:
        self.shared.bus_id = self.chosen_ids()[0]
        self.post_message(self.Open("Card"))

    def action_bench(self) -> None:
        self._offer("all", "all cards")

    def action_bench_chosen(self) -> None:
        if chosen := self.chosen_ids():
            self._offer(",".join(chosen), text.counted(len(chosen), "card"))

    @property
    def _under_way(self) -> records.Probe | None:
        return self._probe if self._probe and self._probe["state"] in ("waiting", "running") else None

    def _offer(self, gpus: str, which: str) -> None:
        if self._under_way:
            self.say("A bench is under way. x stops it.", refused=True)
            return
        detail = "It takes the cards like a job, and waits until they and their neighbours are idle."
        body = {"kind": "bench", "gpus": gpus}
        self.confirm(
            Confirm(f"Bench {which}?", detail, "Bench"),
            lambda _: self.act("POST", "probes", body, self._begun),
        )

    def _begun(self, probe: records.Probe) -> None:
        self._probe = probe
        self.run_worker(self._follow())

    async def _follow(self) -> None:
        while probe := self._under_way:
            self.update()
            await asyncio.sleep(0.2)
            try:
                self._probe = await in_thread(
                    partial(self.feed.client.call, "GET", f"probes/{probe['id']}", timeout_s=5)
                )
            except RigError as error:
                why = (
                    "The daemon went away, and the bench with it."
                    if isinstance(error, NoDaemon)
                    else str(error)
                )
                self._probe = {**probe, "state": "failed", "errors": [why]}
        assert self._probe
        self.say(f"Bench: {self._probe['state']}.", refused=self._probe["state"] == "failed")
        self.feed.refresh()

    def action_stop(self) -> None:
        if probe := self._under_way:
            self.act("POST", f"probes/{probe['id']}/cancel", None, lambda _: None)

    def _draw_notes(self, width: int, _height: int) -> list[Line]:
        probe, topo, row = self._probe, self.feed.get("topo"), self._table.current
        lines = [ink.heading("Bench", width, ink.span(probe["state"], "dim") if probe else None)]
        if probe and self._under_way:
            done = cells.share(probe["steps_done"], probe["steps"]) or 0
            lines.append([*ink.bar(done, width // 3, "accent"), *ink.span(f" {done:4.0%}  {probe['doing']}")])
        notes = [ink.span(words, "warn") for words in (*probe["errors"], *probe["notes"])] if probe else []
        if run := self.rig.bench["allreduce"]:
            rate = f"{run['busbw_gb_per_s']:.2f} GB/s of bus bandwidth"
            notes.append(ink.span(f"All-reduce on {text.counted(len(run['gpus']), 'card')}: {rate}."))
            notes += map(ink.span, rows.host_buffer(run))
        if row and row["notes"]:
            notes.append(ink.span(f"{row['device']}: {row['notes']}."))
        notes += (ink.span(remark, "dim") for remark in (Tree(topo).remarks() if topo else ()))
        return lines + [line for note in notes for line in ink.wrap(note, width)]
