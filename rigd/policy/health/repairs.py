"""Tells when a link that had a fault has been shown to work again."""

from collections.abc import Sequence

from rigd.base import text
from rigd.model.links import LinkResult, Segment
from rigd.model.logbook import LogbookEntry

REPAIRABLE = ("link", "bandwidth", "errors")
FASTER = 1.2  # A link has to beat its rate at the time of the fault by this factor.


def verdict(fault: str | None) -> str:
    """Errors come and go, so one clean test proves less than a link that has its speed back."""
    return "probably repaired" if fault == "errors" else "repaired"


def rates_gb_per_s(fault: str, path: Sequence[Segment], result: LinkResult | None) -> tuple[float, ...]:
    """Returns the rates that a repair of this fault has to improve on."""
    if fault == "bandwidth":
        return (result.gb_per_s,) if result else ()
    return tuple(segment.gb_per_s or 0 for segment in path) if fault == "link" else ()


def proof(fault: LogbookEntry, path: Sequence[Segment], result: LinkResult | None) -> str | None:
    """Returns what shows the repair. Call it only while the card has no finding on its link.

    A finding also ends when the owner accepts a slow link, which is no repair.
    """
    own, rates = path[-1], rates_gb_per_s(fault.fault or "", path, result)
    has_improved = all(segment.expected_from != "accepted" for segment in path)
    if fault.rates_gb_per_s:
        has_improved = any(
            now >= FASTER * then for now, then in zip(rates, fault.rates_gb_per_s, strict=False)
        )
    is_measured = result is not None and result.measured_unix_s > fault.at_unix_s
    if fault.fault == "link":
        is_loaded = is_measured or own.gen == own.loaded_gen
        is_proven = has_improved and is_loaded and all(segment.loaded_gen for segment in path)
        return (
            f"the link ran at {text.link(own.loaded_gen, own.working_width)} under load"
            if is_proven
            else None
        )
    if result is None or not is_measured:
        return None
    if fault.fault == "bandwidth":
        return f"the link moved {result.gb_per_s:.1f} GB/s" if has_improved else None
    counts = result.aer_errors, result.replays
    is_clean = counts != (None, None) and not any(counts) and not result.bad_bytes
    return f"a test of the link at {result.gb_per_s:.1f} GB/s had no errors" if is_clean else None
