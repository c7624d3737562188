"""Findings on single cards: gone, hung, faulting, slowed, or not at their caps."""

import time
from collections.abc import Iterator

from rigd.base import text
from rigd.model.cards import Card, name_cards
from rigd.model.health import Finding, Severity
from rigd.policy.health import xids
from rigd.policy.health.facts import Facts
from rigd.policy.health.link_rules import error_lines, tallies_on
from rigd.policy.health.slowdown import Slowdown

COOL_CORE_C = 80
PROGRAM_XIDS_WARN = 3
DRIFTS_WARN = 3
_OUT = "It takes no jobs."
_BACK = "It returns after a reboot and a clean check, or with `sudo rigctl gpu undrain {}`."


def evidence(facts: Facts, bus_id: str) -> tuple[str, ...]:
    """Returns the errors that led up to a card's failure."""
    seen = facts.sightings.get(bus_id)
    devices = [hop.bus_id for hop in seen.slot.path] if seen and seen.slot else [bus_id]
    return (
        *error_lines(tallies_on(facts, devices), facts.now),
        *map(xids.describe, facts.xids.get(bus_id, ())),
        *(entry.text for entry in facts.start_up_errors.get(bus_id, ())),
    )


def incident(facts: Facts, card: Card) -> Finding | None:
    """Returns the finding that has put a card out of use, which stands for all else that is wrong with it."""
    hold = card.hold if card.hold and card.hold.kind == "quarantined" else None
    gpus = (card.bus_id,)
    if card.state == "missing":
        advice = f"{xids.POWER_AND_RISER} If you took it out, run `sudo rigctl gpu accept {card.uuid}`."
        message = f"{card.where} is missing: this {text.model(card.model)} is no longer on the PCI bus."
        return Finding("missing", "fail", gpus, message, advice, _OUT, hold.evidence if hold else ())
    if (
        card.state in ("lost", "unmanaged")
        and not facts.driver_fault
        and (failed := _not_started(facts, card))
    ):
        return failed
    if hold is None:
        if card.state != "lost":
            return None
        message = f"{card.where} is lost: {card.reason}."
        return Finding(
            "lost", "fail", gpus, message, xids.POWER_AND_RISER, _OUT, evidence(facts, card.bus_id)
        )
    advice = xids.POWER_AND_RISER if hold.xid is None else xids.meaning(hold.xid).advice
    cost = _OUT
    if hold.check == "corruption":
        advice = (
            "Power off, and reseat or swap its riser. If other cards fail this too, test the host's memory."
        )
        cost += " What it has computed lately may be wrong."
    when = time.strftime("%F %T", time.localtime(hold.since_unix_s))
    return Finding(
        hold.check,
        "fail",
        gpus,
        f"{card.where} is quarantined since {when}: {hold.reason}.",
        f"{advice} {_BACK.format(card.bus_id)}",
        cost,
        hold.evidence,
    )


def _not_started(facts: Facts, card: Card) -> Finding | None:
    slot = facts.sightings[card.bus_id].slot
    if slot is None or slot.driver not in (None, "nvidia"):
        return None
    lines = evidence(facts, card.bus_id)
    # The kernel also logs failures that it mends on a second try, so sysfs has the last word over it.
    logged = [entry.text for entry in facts.start_up_errors.get(card.bus_id, ()) if entry.kind == "bar"]
    if slot.bar1_bytes == 0 or any(line.startswith("NVRM") or slot.bar1_bytes is None for line in logged):
        return Finding(
            "bar",
            "fail",
            (card.bus_id,),
            f"{card.where} is on the bus, but got no address space (BAR), so the driver cannot start it.",
            "In the firmware, turn Above 4G Decoding on and CSM off, and raise the "
            "MMIO size or turn Resizable BAR "
            "off. The kernel option pci=realloc may help too.",
            _OUT,
            lines,
        )
    if slot.driver is None:
        advice = (
            "Read `dmesg` for NVRM lines, check its power cables, and check that the driver knows this model."
        )
        return Finding(
            "driver",
            "fail" if lines else "warn",
            (card.bus_id,),
            f"{card.where} has no driver.",
            advice,
            _OUT,
            lines,
        )
    return None


def troubles(facts: Facts, card: Card) -> Iterator[Finding]:
    if seen := facts.xids.get(card.bus_id):
        worst = max(
            seen,
            key=lambda entry: (
                {"companion": 0, "program": 1}.get(xids.meaning(entry.code).kind, 2),
                entry.count,
            ),
        )
        meaning = xids.meaning(worst.code)
        harmless = meaning.kind == "companion" or (
            meaning.kind == "program" and worst.count < PROGRAM_XIDS_WARN
        )
        message = f"{card.where} has had Xid {worst.code}: {meaning.words}."
        cost = None if meaning.kind == "companion" else "The program that was on it has probably failed."
        yield Finding(
            "xid",
            "info" if harmless else "warn",
            (card.bus_id,),
            message,
            meaning.advice,
            cost,
            tuple(map(xids.describe, seen)),
        )
    active = facts.slowdowns.active.get(card.bus_id)
    if slowdown := active if active and active.lasted else facts.slowdowns.past.get(card.bus_id):
        yield _slowdown(card, slowdown, None if slowdown is active else facts.now - slowdown.last)


def _slowdown(card: Card, slowdown: Slowdown, ago_s: float | None) -> Finding:
    core = text.figure(slowdown.temperature_c, " C")
    severity: Severity = "warn"
    if slowdown.cause == "power_brake":
        severity, why = "fail", "by the power brake, a signal from outside the card"
        advice = (
            "Check its supply, its power cables and the riser's power, and lower the caps on that supply."
        )
    elif slowdown.cause == "slowdown":
        why, advice = "by its hardware, for heat or for power", "Check its cooling and its power cables."
    elif (slowdown.temperature_c or COOL_CORE_C) < COOL_CORE_C:
        why = f"by heat while its core reads only {core}, so its memory or hot spot is probably too hot"
        advice = "Give its back plate air, lower its cap, or renew its thermal pads."
    else:
        why, advice = f"by heat, at {core}", "Give it more air, lower its cap, or set max_temperature_c."
    memory = "not available" if card.memory_temperature_c is None else f"{card.memory_temperature_c} C"
    return Finding(
        slowdown.cause,
        severity if ago_s is None else "info",
        (card.bus_id,),
        f"{card.where} is slowed {why}."
        if ago_s is None
        else f"{card.where} was slowed {why}, {text.duration(ago_s)} ago.",
        advice,
        f"Its clock is down to {text.figure(slowdown.clock_mhz, ' MHz')}, and a DDP job waits for it."
        if ago_s is None
        else None,
        (f"core {core}, memory temperature {memory}, for {text.duration(slowdown.last - slowdown.since)}",),
    )


def groups(facts: Facts, cards: list[Card]) -> Iterator[Finding]:
    """Yields one finding for each trouble that tends to strike many cards at once."""

    def finding(
        check: str, severity: Severity, some: list[Card], message: str, advice: str, cost: str | None
    ) -> Finding:
        gpus = tuple(card.bus_id for card in some)
        return Finding(check, severity, gpus, f"{facts.named(gpus)}: {message}.", advice, cost)

    if not facts.driver_fault and (hung := [card for card in cards if card.state == "unresponsive"]):
        age_s = max(card.age_s or 0 for card in hung)
        silent = "NVML does not answer"
        if age_s:
            silent += f", and the figures are {text.duration(age_s)} old"
        advice = "It recovers by itself when NVML answers. If it does not, reboot once its job has ended."
        yield finding(
            "unresponsive", "warn", hung, silent, advice, "No new job starts there. A running one goes on."
        )
    if drained := [card for card in cards if card.hold]:
        yield finding(
            "drained", "info", drained, "drained", "`sudo rigctl gpu undrain` returns a card.", None
        )
    answering = [card for card in cards if card.bus_id in facts.paths]
    for state, reason in dict.fromkeys((card.cap.state, card.cap.reason) for card in answering):
        if state in ("failed", "unenforced"):
            some = [card for card in answering if (card.cap.state, card.cap.reason) == (state, reason)]
            cost = "No job starts there." if state == "failed" else "Jobs there run uncapped."
            advice = "`rigctl power` shows the limits, and `rigctl events` the failed writes."
            yield finding(
                "cap",
                "fail" if state == "failed" else "warn",
                some,
                f"the cap does not hold: {reason}",
                advice,
                cost,
            )
    if drifting := [card for card in answering if facts.drifts.get(card.bus_id, 0) >= DRIFTS_WARN]:
        advice = f"Stop the other tool or script that sets limits on {name_cards(drifting)}."
        yield finding(
            "cap_drift",
            "warn",
            drifting,
            "the limit keeps being changed, not by rigd",
            advice,
            "Until rigd undoes each change, a budget may be exceeded.",
        )
