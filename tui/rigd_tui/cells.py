"""Readings as toned text. Whatever a colour says, a symbol or a word says too."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from rigd.base import text
from rigd.client import rows
from rigd_tui import ink
from rigd_tui.ink import Line, Tone

if TYPE_CHECKING:
    from rigd.client import records
    from rigd_tui.rig import CardView

MARKS: dict[str | None, tuple[str, Tone]] = {
    "fail": ("✖", "fail"),
    "warn": ("▲", "warn"),
    "info": ("i", "dim"),
    "ok": ("✔", "ok"),
    None: (" ", "plain"),
}
_STATES: dict[str, Tone] = {
    **dict.fromkeys(("busy", "running", "measuring", "succeeded"), "ok"),
    **dict.fromkeys(("idle", "unmanaged", "cancelled"), "dim"),
    **dict.fromkeys(("foreign", "queued"), "cool"),
    **dict.fromkeys(("drained", "held", "stalled", "stopping", "cancelling"), "warn"),
}
WARM_C, HOT_C = 75, 84


def mark(severity: str | None) -> Line:
    return [MARKS[severity]]


def state(name: str) -> Line:
    return ink.span(name.replace("_", " "), _STATES.get(name, "fail"))


def figure(value: float | None, unit: str = "", tone: Tone = "plain") -> Line:
    return ink.span(text.figure(value, unit), "dim" if value is None else tone)


def rate(gb_per_s: float | None) -> Line:
    return ink.span(text.UNKNOWN, "dim") if gb_per_s is None else ink.span(f"{gb_per_s:.1f}")


def share(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None


def clock(unix_s: float) -> Line:
    today = time.localtime(unix_s)[:3] == time.localtime()[:3]
    return ink.span(time.strftime("%T" if today else "%b %d %H:%M", time.localtime(unix_s)), "dim")


def card_name(card: CardView) -> Line:
    return ink.span(rows.card_name(card)[1], card["trouble"] or "plain")


def card_label(card: CardView) -> str:
    index, name = rows.card_name(card)
    return name if card["index"] is None else f"card {index} ({name})"


def temperature(card: CardView) -> Line:
    degrees_c = card["temperature_c"] or 0
    return figure(
        card["temperature_c"],
        "°",
        "fail" if degrees_c >= HOT_C else "warn" if degrees_c >= WARM_C else "plain",
    )


def of(part: Line, whole: str) -> Line:
    return [*part, *ink.span(f"/{whole}", "dim")]


def memory(card: CardView) -> Line:
    used, whole = card["memory_used_bytes"], card["memory_total_bytes"]
    return of(rate(None if used is None else used / 2**30), text.figure(whole and whole / 2**30))


def draw(card: CardView) -> Line:
    missed = card["cap"]["state"] in ("failed", "unenforced")
    return [
        *ink.span("!" if missed else "", "fail"),
        *of(figure(card["power_w"]), text.figure(card["limit_w"])),
    ]


def _short_link(gen: int | None, width: int | None) -> str:
    return text.UNKNOWN if gen is None and width is None else f"G{gen or '?'}x{width or '?'}"


def link(card: CardView) -> Line:
    """Shows the link against the expected one. An idle link rests at Gen1, so only a finding is a fault."""
    now = card["link"]
    has, expected = (
        _short_link(now["gen"], now["width"]),
        _short_link(now["expected_gen"], now["expected_width"]),
    )
    if any(found["check"] == "link" for found in card["findings"]) and has != expected:
        return [*ink.span(has, "fail"), *ink.span(f"<{expected}", "fail")]
    return of(ink.span(has, "plain" if has == expected else "dim"), expected)


def measured_gb_per_s(card: CardView) -> float | None:
    result = card["measured"]
    return rows.slower_way_gb_per_s(result) if result and card["state"] != "lost" else None


def tenants(card: CardView) -> Line:
    """Shows what is on the card, or else why nothing is."""
    if card["jobs"]:
        return ink.join(
            ([*ink.span(f"{job['id']} ", "dim"), *ink.span(job["name"])] for job in card["jobs"]), ", "
        )
    if card["probe"] == "running":
        return ink.span("probe", "cool")
    why = card["reason"] or (None if card["schedulable"] else "not schedulable")
    return ink.span(why or text.UNKNOWN, "dim")


def load_tone(used: float | None) -> Tone:
    return "ok" if used is None or used < 0.9 else "warn" if used <= 1 else "fail"


def gauge(budget: records.Budget, width: int) -> Line:
    """Shows the draw as a bar, which goes on dotted as far as the limits would allow."""
    used = share(budget["draw_w"], budget["budget_w"])
    return ink.bar(used, width, load_tone(used), share(budget["allocated_w"], budget["budget_w"]))


def budget_watts(budget: records.Budget) -> Line:
    over = (budget["draw_w"] or 0) > budget["budget_w"]
    drawn = [
        *ink.span("!" if over else "", "fail"),
        *ink.span("≥" if budget["draw_is_partial"] else "", "warn"),
        *figure(budget["draw_w"], tone="fail" if over else "plain"),
    ]
    return of(drawn, text.figure(budget["budget_w"], " W"))


def finding(found: records.Finding, width: int) -> list[Line]:
    tone: Tone = "bold" if found["severity"] == "info" else found["severity"]
    labelled = [
        *(("Seen", line) for line in found["evidence"]),
        ("Cost", found["cost"]),
        ("Try", found["advice"]),
    ]
    lines = ink.wrap(ink.span(found["message"], tone), width, [*mark(found["severity"]), (" ", "plain")])
    return lines + ink.fields(
        [(f"  {label}", ink.span(words) if words else None) for label, words in labelled], width
    )
