"""The queue and the history, and for the job at the cursor, its figures and its log."""

from __future__ import annotations

import asyncio
import shlex
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Container, Vertical

from rigd.base import text
from rigd.client import rows
from rigd.errors import NoDaemon, RigError
from rigd_tui import cells, ink, plots
from rigd_tui.dialogs import Confirm
from rigd_tui.feed import Query, in_thread
from rigd_tui.ink import Line
from rigd_tui.joblog import JobLog
from rigd_tui.keys import Key, bindings
from rigd_tui.pages.page import Page, Shared
from rigd_tui.widgets.canvas import Canvas, Sheet, Tail
from rigd_tui.widgets.table import Column, Table

if TYPE_CHECKING:
    from rigd.client import records

LATEST_ENDED = 1000
LOG_EVERY_S = 0.4
CURVE_HEIGHTS = 6, 11  # the least and the most
_OPEN = ("running", "queued", "held")


def _efficiency(job: records.Job) -> float | None:
    seen = job["observed"]
    if job["measured"]:
        return job["measured"]["efficiency"]
    return (
        1 - seen["lost_s"] / seen["step_s"]
        if seen and seen["lost_s"] is not None and seen["step_s"]
        else None
    )


def _percent(share: float | None) -> Line:
    return cells.figure(share and 100 * share, "%")


def _loss(job: records.Job) -> Line:
    return ink.span(rows.job_loss(job), "warn" if job["progress"]["nan_step"] else "plain")


def _curve_path(job: records.Job) -> str:
    return f"jobs/{job['id']}/loss"


def _draw_curve(job: records.Job, curve: records.LossCurve | None, width: int, height: int) -> list[Line]:
    points = curve["points"] if curve else []
    losses = [loss for _, loss in points]
    if len(known := [loss for loss in losses if loss is not None]) < 2:
        return []
    ends = plots.Ends(f"step {points[0][0]:,}", f"{points[-1][0]:,}")
    plot = plots.Plot("Loss", [plots.Trace(losses, "accent")], ends, _loss(job), reach=known[:1])
    return plots.draw(plot, width, min(max(CURVE_HEIGHTS[0], height - 5), CURVE_HEIGHTS[1]))


COLUMNS: tuple[Column[records.Job], ...] = (
    Column(
        "ID",
        lambda job: ink.span(str(job["id"]), "dim"),
        4,
        most=9,
        right=True,
        key=lambda job: job["id"],
        gap=1,
    ),
    Column("NAME", lambda job: ink.span(job["name"]), 12, most=24),
    Column("USER", lambda job: ink.span(job["user"], "dim"), most=10, drop=4),
    Column("STATE", lambda job: cells.state(rows.job_state(job)), 10),
    Column("CARDS", lambda job: ink.span(text.ranges(job["gpu_indices"]) or text.UNKNOWN), most=12, drop=1),
    Column("TIME", lambda job: ink.span(rows.job_time(job)), 11, right=True, key=rows.job_time_s),
    Column(
        "STEP",
        lambda job: ink.span(rows.job_step(job)),
        most=15,
        right=True,
        key=lambda job: job["progress"]["step"],
        drop=3,
    ),
    Column("LOSS", _loss, most=9, right=True, key=lambda job: job["progress"]["loss"], drop=2),
    Column(
        "LEFT",
        lambda job: ink.span(rows.job_time_left(job)),
        most=11,
        right=True,
        key=lambda job: job["progress"]["eta_s"],
        drop=3,
    ),
    Column("EFF", lambda job: _percent(_efficiency(job)), 4, right=True, key=_efficiency, drop=5),
    Column("REASON", lambda job: ink.span(rows.job_remark(job), "dim"), 16, fill=1),
)


def _place(job: records.Job) -> tuple[int, int, int]:
    """Sorts running jobs first, then waiting ones, and then those that have ended, the latest first."""
    return (
        (_OPEN.index(job["state"]), -job["priority"], job["id"])
        if job["state"] in _OPEN
        else (3, 0, -job["id"])
    )


def _state_line(job: records.Job) -> str:
    return f"Job {job['id']}: {rows.job_state(job)}."


class Jobs(Page):
    TITLE = "Jobs"
    KEYS = (
        Key("enter", "expand", "Log", "Give the whole page to the job's log, or return to the list"),
        Key("c", "cancel", "Cancel", "Cancel the job"),
        Key("r", "retry", "Retry", "Retry the job"),
        Key("h", "hold", "Hold", "Hold a waiting job, or release a held one"),
    )
    BINDINGS: ClassVar[list[BindingType]] = bindings(KEYS)

    def __init__(self, shared: Shared) -> None:
        super().__init__(shared)
        self._listed: records.JobList | None = None
        self._log: JobLog | None = None
        self._chosen = asyncio.Event()

    def compose(self) -> ComposeResult:
        self._table = Table(
            COLUMNS, lambda job: job["id"], "No jobs yet. Try `rigctl run train.py --gpus all`.", "queue"
        )
        self._tail = Tail(self._draw_log, "log")
        yield self._table
        with Container(id="job"):
            yield Sheet(self._draw_facts, "facts")
            with Vertical(id="output"):
                yield Canvas(lambda width, _: [ink.heading("Log", width)], "log-title")
                yield self._tail

    def on_mount(self) -> None:
        self.run_worker(self._follow_log())

    def queries(self) -> Sequence[Query]:
        job = self._table.current
        curve = [Query(_curve_path(job), 2)] if job and job["progress"]["step"] else []
        return [Query("jobs", 2, {"ended": LATEST_ENDED}), *curve]

    def fill(self) -> None:
        if (listed := self.feed.get("jobs")) and listed is not self._listed:
            self._listed = listed
            self._table.show(sorted(listed["jobs"], key=_place))
        self._table.styles.height = max(4, min(len(self._table.rows) + 2, self.room.height * 3 // 5 - 2))
        job = self._table.current
        if (job and (job["id"], job["attempt"])) != (self._log and self._log.key):
            self._log = JobLog(job) if job else None
            self._chosen.set()

    async def _follow_log(self) -> None:
        while True:
            self._chosen.clear()
            if (log := self._log) and self.display and not log.refusal:
                try:
                    changed = log.take(await in_thread(partial(log.fetch, self.feed.client)))
                except NoDaemon:
                    changed = False
                except RigError as error:
                    log.refusal, changed = str(error), True
                if changed:
                    self._tail.redraw()
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._chosen.wait(), LOG_EVERY_S)

    def on_table_moved(self) -> None:
        self.update()

    def on_table_chosen(self) -> None:
        self.action_expand()

    def action_expand(self) -> None:
        self.toggle_class("expanded")
        (self._tail if self.has_class("expanded") else self._table).focus()

    def back(self) -> bool:
        if expanded := self.has_class("expanded"):
            self.action_expand()
        return expanded

    def _change(self, job: records.Job, verb: str) -> None:
        self.act("POST", f"jobs/{job['id']}/{verb}", None, _state_line)

    def _confirm(self, verb: str, detail: str) -> None:
        if job := self._table.current:
            question = f"{verb.capitalize()} job {job['id']}, {job['name']}, of {job['user']}?"
            self.confirm(
                Confirm(question, detail, f"{verb.capitalize()} it"), lambda _: self._change(job, verb)
            )

    def action_cancel(self) -> None:
        self._confirm("cancel", "A running job is told to stop, and is killed if it does not.")

    def action_retry(self) -> None:
        self._confirm("retry", "It joins the queue again, with the same command and settings.")

    def action_hold(self) -> None:
        if job := self._table.current:
            self._change(job, "release" if job["state"] == "held" else "hold")

    def _draw_log(self, width: int, _height: int) -> list[Line]:
        return (self._log.draw(width) or [ink.span("No output.", "dim")]) if self._log else []

    def _draw_facts(self, width: int, height: int) -> list[Line]:
        if not (job := self._table.current):
            return []
        lines = [ink.heading(f"Job {job['id']}: {job['name']}", width, cells.state(rows.job_state(job)))]
        curve = _draw_curve(job, self.feed.get(_curve_path(job)), width, height)
        facts = ink.fields(_facts(job, width), width)
        lines += (
            [*facts, *curve] if job["reason"] or job["stall"] else [*curve, *facts]
        )  # Trouble comes first.
        earlier = (f"Attempt {run['attempt']}: {run['reason'] or 'it succeeded'}." for run in job["earlier"])
        for title, notes in (
            ("Warnings", job["warnings"]),
            ("Advice", job["advice"]),
            ("Plan", [*job["plan"]["reasons"], *job["notes"], *earlier]),
        ):
            if notes:
                lines += [[], ink.heading(title, width)]
                lines += (
                    line for note in notes for line in ink.wrap(ink.span(note), width, ink.span("· ", "dim"))
                )
        return lines


def _facts(job: records.Job, width: int) -> list[tuple[str, Line | None]]:
    def efficiency(share: float | None, step_s: float | None) -> Line:
        step = ink.span(f"  {text.duration(step_s)} a step" if step_s else "", "dim")
        gauge = ink.bar(share, max(4, min(20, width - 36)), "ok" if (share or 0) >= 0.8 else "warn")
        return [*gauge, (" ", "plain"), *_percent(share), *step]

    plan, seen, share = job["plan"], job["measured"] or job["observed"], _efficiency(job)
    timed = seen or plan["efficiency"] is not None
    lost = None
    if seen and share is not None:
        lost_s = (1 - share) * seen["step_s"]
        lost = f"{text.duration(lost_s)} a step, {text.duration(lost_s * seen['steps'])} in all"
    batch = f", global batch {plan['global_batch']:,}" if plan["global_batch"] else ""
    kind, (code, change) = rows.job_kind(job), rows.job_source(job)
    return [
        ("Kind", ink.span(kind) if kind else None),
        ("Idle for", ink.span(text.duration(job["idle_s"]), "warn") if job["idle_s"] else None),
        (
            "Reason",
            ink.span(job["reason"], "warn" if job["exit_code"] else "plain") if job["reason"] else None,
        ),
        ("Stall", ink.span(rows.job_remark(job), "warn") if rows.job_state(job) == "stalled" else None),
        *((label, ink.span(words) if words else None) for label, words in rows.job_progress(job).items()),
        ("Predicted", efficiency(plan["efficiency"], plan["step_s"]) if timed else None),
        ("Measured", efficiency(share, seen["step_s"] if seen else None) if timed else None),
        ("All-reduce", ink.span(f"costs {lost}") if lost else None),
        ("Batch", ink.span(f"k = {plan['accum']:.4g}{batch}") if plan["accum"] else None),
        ("Compress", ink.span(plan["compress"]) if plan["compress"] else None),
        ("Energy", ink.span(rows.job_energy(job) or text.UNKNOWN) if job["started_unix_s"] else None),
        ("Cards", ink.span(text.ranges(job["gpu_indices"])) if job["gpus"] else None),
        ("Submitted", [*cells.clock(job["submitted_unix_s"]), *ink.span(f" by {job['user']}", "dim")]),
        ("Started", cells.clock(job["started_unix_s"]) if job["started_unix_s"] else None),
        ("Ended", cells.clock(job["ended_unix_s"]) if job["ended_unix_s"] else None),
        ("Command", ink.span(shlex.join(job["command"]), "dim") if job["command"] else None),
        ("Code", ink.span(change or code or "", "warn" if change else "dim") if code else None),
    ]
