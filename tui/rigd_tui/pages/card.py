"""One card: its history, and all that is known of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType

from rigd.base import text
from rigd.client import rows
from rigd_tui import cells, graphs, ink, plots
from rigd_tui.feed import Query
from rigd_tui.ink import Line, Tone
from rigd_tui.keys import Key, bindings
from rigd_tui.pages.page import GRAPH_KEYS, CardsPage
from rigd_tui.widgets.canvas import Canvas, Sheet

if TYPE_CHECKING:
    from rigd.client import records
    from rigd_tui.rig import BudgetView, CardView

LATEST_EVENTS = 6
LATEST_OF_HISTORY = 12
HISTORY_EVERY_S = 3
CURVE_HEIGHT = 8
_REASONS: tuple[tuple[int, str, Tone], ...] = (  # The numbers are NVML's bits.
    (0x80, "power brake", "fail"),
    (0x40, "hardware thermal slowdown", "fail"),
    (0x8, "hardware slowdown", "fail"),
    (0x20, "thermal slowdown", "warn"),
    (0x4, "power cap", "plain"),
    (0x2, "clock setting", "plain"),
    (0x10, "sync boost", "plain"),
    (0x100, "display clock", "plain"),
    (0x1, "idle", "dim"),
)
_STEPS = (
    Key("left", "step(-1)", "Previous", "The previous card"),
    Key("right", "step(1)", "Next", "The next card"),
)


class Card(CardsPage):
    TITLE = "Card"
    KEYS = (*_STEPS, *GRAPH_KEYS, *CardsPage.KEYS)
    BINDINGS: ClassVar[list[BindingType]] = bindings((*_STEPS, *GRAPH_KEYS))

    def compose(self) -> ComposeResult:
        yield Canvas(self._draw_title, "title")
        yield Canvas(self._draw_graphs, "graphs")
        yield Sheet(self._draw_facts, "facts")

    @property
    def _card(self) -> CardView | None:
        return self.rig.card(self.shared.bus_id)

    def fill(self) -> None:
        if self._card is None and self.rig.cards:
            self.shared.bus_id = self.rig.cards[0]["bus_id"]

    def queries(self) -> Sequence[Query]:
        if not (card := self._card):
            return []
        return [
            self.shared.period.query(card["bus_id"]),
            Query("gpus/history", HISTORY_EVERY_S, {"gpus": card["uuid"] or card["bus_id"]}),
        ]

    def action_step(self, by: int) -> None:
        if self._card:
            cards = self.rig.cards
            self.shared.bus_id = cards[(cards.index(self._card) + by) % len(cards)]["bus_id"]
            self.update()

    def _draw_title(self, width: int, _height: int) -> list[Line]:
        if not (card := self._card):
            return [ink.span("No cards. The Health page says why.", "dim")]
        label = cells.card_label(card)
        name = [*cells.mark(card["trouble"] or "ok"), *ink.span(f" {label[0].upper()}{label[1:]}", "bold")]
        state = cells.state(card["state"])
        return [
            ink.fit(ink.join((name, ink.span(text.model(card["model"])), state, cells.tenants(card))), width)
        ]

    def _draw_graphs(self, width: int, height: int) -> list[Line]:
        if not ((card := self._card) and (history := self.feed.get("history"))):
            return []
        every = graphs.of_card(card, history, history["gpus"][0])
        tries = (
            plots.grid(every[:n], width, height, least_rows=rows)
            for n, rows in ((8, 5), (6, 2), (4, 2), (2, 2))
        )
        return next(filter(None, tries), [])

    def _draw_facts(self, width: int, _height: int) -> list[Line]:
        if not (card := self._card):
            return []
        events = [event for event in self.feed.events if card["bus_id"] in event["gpus"]][-LATEST_EVENTS:]
        schedule, curve = self.rig.status["schedule"], []
        fan_max_percent = schedule["fan_max_percent"] if schedule else None
        if points := card["fan_curve"]:
            curve = [[], *plots.draw(graphs.fan_curve(card, points, fan_max_percent), width, CURVE_HEIGHT)]
        sections = (
            ("Findings", [line for found in card["findings"] for line in cells.finding(found, width)]),
            ("Readings", [*_readings(card, self.rig.budgets, fan_max_percent, width), *curve]),
            ("Processes", _processes(card["processes"], width)),
            ("Path", _path(card, width)),
            ("Card and slot so far", _past(self.feed.get("gpus/history"), width)),
            ("Events", [line for event in reversed(events) for line in _event(event, width)]),
        )
        return [
            line for title, lines in sections if lines for line in (ink.heading(title, width), *lines, [])
        ]


def _readings(
    card: CardView, budgets: Sequence[BudgetView], fan_max_percent: int | None, width: int
) -> list[Line]:
    bits, result = card["slowdown_reasons"], card["measured"]
    reasons = ink.join((ink.span(name, tone) for bit, name, tone in _REASONS if (bits or 0) & bit), ", ")
    errors = [ink.span(f"{text.figure(card['replays'])} PCIe replays")]
    if result:
        errors.append(ink.span(f"{text.figure(result['aer_errors'])} bus errors in its last bench"))
    memory_c = card["memory_temperature_c"]
    span_w = f"{text.figure(card['min_limit_w'])} to {text.figure(card['max_limit_w'])} W"
    pairs = (
        ("State", ink.span(card["reason"], "warn") if card["reason"] else None),
        ("Age", cells.figure(card["age_s"], " s old", "warn") if card["state"] == "unresponsive" else None),
        ("Throttle", cells.figure(None) if bits is None else reasons or ink.span("none")),
        ("Errors", ink.join(errors, ", ")),
        ("Memory", [*cells.memory(card), (" GiB", "dim")]),
        ("Mem heat", cells.figure(memory_c, "°") if memory_c else None),
        ("Clock", cells.figure(card["sm_clock_mhz"], " MHz")),
        (
            "Fan",
            [
                *cells.figure(card["fan_percent"], "%"),
                *ink.span(_describe_fans(card, fan_max_percent), "dim"),
            ],
        ),
        (
            "Limit",
            [
                *cells.figure(card["limit_w"], " W"),
                *ink.span(f" of {span_w}: {card['cap']['reason']}", "dim"),
            ],
        ),
        *(
            (each["kind"].capitalize(), [*ink.span(f"{each['name']}  "), *cells.budget_watts(each)])
            for each in budgets
            if card["bus_id"] in each["gpus"]
        ),
        ("UUID", ink.span(card["uuid"] or text.UNKNOWN, "dim")),
    )
    return ink.fields(pairs, width)


def _describe_fans(card: CardView, fan_max_percent: int | None) -> str:
    points = ", ".join(f"{percent:g}% at {each_c:g}°" for each_c, percent in sorted(card["fan_curve"] or ()))
    ceiling = f"; for now at most {fan_max_percent}%" if fan_max_percent else ""
    return f", on the curve {points}{ceiling}" if points else f", not on a curve of rigd's{ceiling}"


def _processes(processes: list[records.CardProcess] | None, width: int) -> list[Line]:
    if not processes:
        return [ink.span(text.UNKNOWN if processes is None else "None.", "dim")]
    return [
        ink.spread(
            [
                *ink.span(f"{each['pid']} ", "dim"),
                *ink.span(each["name"] or text.UNKNOWN),
                *ink.span(f" {each['user'] or ''}", "dim"),
            ],
            ink.span(text.UNKNOWN if each["memory_bytes"] is None else text.gib(each["memory_bytes"])),
            width,
        )
        for each in processes
    ]


def _path(card: CardView, width: int) -> list[Line]:
    lines = [
        ink.spread(
            [*ink.span("  " * (depth - 1) + "└ " if depth else "", "faint"), *ink.span(hop["bus_id"])],
            cells.of(
                ink.span(text.link(hop["gen"], hop["width"])), text.link(hop["max_gen"], hop["max_width"])
            ),
            width,
        )
        for depth, hop in enumerate(card["path"])
    ]
    result, link = card["measured"], card["link"]
    measured = result and f"{result['h2d_gb_per_s']:.1f} GB/s in, {result['d2h_gb_per_s']:.1f} out"
    pairs = (
        ("Expected", ink.span(text.link(link["expected_gen"], link["expected_width"]))),
        ("Measured", ink.span(measured or text.UNKNOWN)),
        ("Slot", ink.span(card["slot"]) if card["slot"] else None),
        ("NUMA", cells.figure(card["numa_node"])),
    )
    return lines + ink.fields(pairs, width)


def _past(answer: records.CardPasts | None, width: int) -> list[Line]:
    lines = []
    for past in answer["gpus"] if answer else ():
        lines += [line for words in past["conclusions"] for line in ink.wrap(ink.span(words, "warn"), width)]
        for entry in reversed(past["entries"][-LATEST_OF_HISTORY:]):
            whose = ink.span(f"{rows.whose_entry(past, entry)}, {entry['slot']}: ", "dim")
            what = ink.span(entry["text"], "warn" if entry["fault"] else "plain")
            lines += ink.wrap([*whose, *what], width, [*cells.clock(entry["at_unix_s"]), (" ", "plain")])
    return lines


def _event(event: records.Event, width: int) -> list[Line]:
    return ink.wrap(ink.span(event["message"]), width, [*cells.clock(event["at_unix_s"]), (" ", "plain")])
