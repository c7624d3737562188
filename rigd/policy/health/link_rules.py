"""Findings on links: their speed and width, their errors, and what they measured."""

import statistics
from collections.abc import Iterator, Sequence

from rigd.base import text
from rigd.model.health import GRAVITY, Finding, Severity
from rigd.model.links import Segment, rate_gb_per_s
from rigd.policy.health.errors import Source, Tally
from rigd.policy.health.facts import Facts

BELOW_SIBLINGS = 0.7
BELOW_PAST = 0.75
_STANDARDS = {"configuration": "the configuration expects", "accepted": "`gpu accept` recorded"}
_NAMES: dict[Source, str] = {
    "correctable": "correctable AER error",
    "nonfatal": "non-fatal AER error",
    "fatal": "fatal AER error",
    "replays": "replay",
}


def links(facts: Facts) -> Iterator[Finding]:
    """Yields the findings on links. Each link gets its own once, however many cards are below it."""
    below: dict[str, tuple[Segment, list[str]]] = {}
    for bus_id, path in facts.paths.items():
        for segment in path:
            below.setdefault(segment.bus_id, (segment, []))[1].append(bus_id)
    degraded = set()
    for segment, bus_ids in below.values():
        if finding := _training(facts, segment, bus_ids):
            degraded.update(bus_ids)
            yield finding
        if finding := _errors(facts, segment, bus_ids):
            yield finding
    yield from (finding for finding in _bandwidth(facts) if degraded.isdisjoint(finding.gpus))


def _subject(facts: Facts, segment: Segment, bus_ids: Sequence[str]) -> tuple[str, str]:
    """Returns words for the link, and for the part to reseat."""
    if segment.bus_id in bus_ids:
        return (
            f"{facts.named(bus_ids)}: its link",
            "its cable" if segment.port_kind == "tunnelled" else "its riser",
        )
    return (
        f"{facts.named(bus_ids)}: the uplink from port {segment.port} to switch {segment.bus_id}",
        "that uplink's cable",
    )


def _training(facts: Facts, segment: Segment, bus_ids: Sequence[str]) -> Finding | None:
    # A card that is stuck in its resting state keeps its link at rest too.
    gen, width = None if segment.bus_id in facts.stuck else segment.loaded_gen, segment.working_width
    standards: list[tuple[int | None, int | None, Severity, str]] = []
    if segment.expected_from in _STANDARDS:
        standards.append(
            (segment.expected_gen, segment.expected_width, "fail", _STANDARDS[segment.expected_from])
        )
    if segment.expected_from != "configuration":
        standards.append((segment.best_gen, segment.best_width, "fail", "this slot has run at"))
    standards.append((segment.expected_gen, segment.expected_width, "warn", "both ends can do"))
    for want_gen, want_width, severity, source in standards:
        slow, narrow = gen and want_gen and gen < want_gen, width and want_width and width < want_width
        if not (slow or narrow):
            continue
        subject, part = _subject(facts, segment, bus_ids)
        has = f"runs at {text.link(gen, width)} under load" if slow else f"has trained at x{width}"
        have, want = (
            rate_gb_per_s(gen or want_gen, width),
            rate_gb_per_s(want_gen or gen, want_width or width),
        )
        meant = (
            "correct `expect`"
            if segment.expected_from == "configuration"
            else f"run `sudo rigctl gpu accept {bus_ids[0]} --link`"
        )
        setting = "bifurcation" if narrow else "link speed"
        return Finding(
            "link",
            severity,
            tuple(bus_ids),
            f"{subject} {has}, and {source} {text.link(want_gen, want_width)}.",
            f"Power off, and reseat or swap {part}; check the slot's {setting} in the "
            f"firmware. If it is meant so, {meant}.",
            _cost_of_slow_link(have, want),
        )
    return None


def _cost_of_slow_link(have_gb_per_s: float | None, want_gb_per_s: float | None) -> str | None:
    """Returns None if a rate is unknown, or if more lanes make up for a lower speed or the reverse."""
    if not (have_gb_per_s and want_gb_per_s) or round(have_gb_per_s / want_gb_per_s, 2) >= 1:
        return None
    return (
        f"{1 - have_gb_per_s / want_gb_per_s:.0%} slower: {have_gb_per_s:.1f} GB/s instead of "
        f"{want_gb_per_s:.1f}. A DDP job syncs at its slowest link's pace."
    )


def error_lines(counted: Sequence[tuple[str, Source, bool, Tally]], now: float) -> list[str]:
    lines = []
    for device, source, logged, tally in counted:
        rate = ""
        if recent := tally.within(60, now):
            rate = f", {recent:,} in the last minute"
        elif tally.peak_per_minute:
            rate = f", up to {tally.peak_per_minute:,} a minute"
        where = "in the kernel log for" if logged else "counted by"
        lines.append(f"{text.counted(tally.total, _NAMES[source])} {where} {device}{rate}")
    return lines


def tallies_on(facts: Facts, devices: Sequence[str]) -> list[tuple[str, Source, bool, Tally]]:
    keys = ((device, source, logged) for device in devices for source in _NAMES for logged in (False, True))
    return [(*key, tally) for key in keys if (tally := facts.tallies.get(key)) and tally.total]


def _errors(facts: Facts, segment: Segment, bus_ids: Sequence[str]) -> Finding | None:
    """Returns one finding for all of a link's errors.

    Either end may be the one that counts them, and the kernel log repeats what the counters say.
    """
    if not (counted := tallies_on(facts, segment.ends)):
        return None
    graded = [(tally.grade(source, facts.now) or "info", source, tally) for _, source, _, tally in counted]
    severity, source, tally = max(
        graded, key=lambda found: (GRAVITY[found[0]], found[1] != "replays", found[2].total)
    )
    subject, part = _subject(facts, segment, bus_ids)
    recent = tally.within(60, facts.now)
    amount = text.counted(recent or tally.total, _NAMES[source])
    if recent:
        amount += " in the last minute"
    check = "replays" if source == "replays" else "aer"
    evidence = tuple(error_lines(counted, facts.now))
    if severity == "info":
        return Finding(
            check,
            severity,
            tuple(bus_ids),
            f"{subject} has had {amount}.",
            "So few are harmless.",
            None,
            evidence,
        )
    return Finding(
        check,
        severity,
        tuple(bus_ids),
        f"{subject} has had {amount}.",
        f"Power off, and reseat or swap {part}; keep it short and away from power cables. "
        "Or set the slot one generation lower in the firmware, and turn ASPM off.",
        "Data was lost on the way."
        if source in ("nonfatal", "fatal")
        else "Each is a packet sent again. A rush of them often comes before a card falls off the bus.",
        evidence,
    )


def _bandwidth(facts: Facts) -> Iterator[Finding]:
    results = [
        result
        for result in facts.results.links.values()
        if result.bus_id in facts.paths.keys() - facts.stuck.keys()
    ]
    for result in results:
        like = (other for other in results if other.theoretical_gb_per_s == result.theoretical_gb_per_s)
        siblings = [other.gb_per_s for other in like if other is not result and result.theoretical_gb_per_s]
        if result.gb_per_s < BELOW_PAST * result.best_gb_per_s:
            usual, whose = result.best_gb_per_s, "it has moved"
        elif siblings and result.gb_per_s < BELOW_SIBLINGS * statistics.median(siblings):
            usual, whose = statistics.median(siblings), "cards on like links move"
        else:
            continue
        advice = (
            "Swap its riser with a sound card's, and run `rigctl bench` again. If the slot stays slow, it "
            "may hang on the chipset, whose uplink sysfs does not always show."
        )
        if facts.paths[result.bus_id][-1].port_kind != "slot":
            advice = "Other traffic may share its way to the host. Run `rigctl bench` again while that rests."
        yield Finding(
            "bandwidth",
            "warn",
            (result.bus_id,),
            f"{facts.named([result.bus_id])} moves {result.gb_per_s:.1f} GB/s, and {whose} {usual:.1f}.",
            advice,
            f"{result.gb_per_s / usual:.0%} of the bandwidth. rigd gives jobs the faster cards first.",
            (
                f"{result.h2d_gb_per_s:.1f} GB/s to the card and {result.d2h_gb_per_s:.1f} from it, "
                f"at {text.link(result.gen, result.width)}",
            ),
        )
