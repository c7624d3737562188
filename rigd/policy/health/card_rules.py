"""Findings on cards that are still in use: hung, faulting, slowed, or not at their caps."""

from collections.abc import Iterator

from msgspec.structs import replace

from rigd.base import text
from rigd.model.cards import Card, name_cards
from rigd.model.health import Finding, Severity
from rigd.model.readings import Sensors
from rigd.policy.health import xids
from rigd.policy.health.facts import Facts
from rigd.policy.health.slowdown import Slowdown

COOL_CORE_C = 80
COLD_CORE_C = 60  # Beside a core that is cooler than this, no working memory overheats.
PROGRAM_XIDS_WARN = 3
DRIFTS_WARN = 3
_COLD_START = "Power the host off and on, since a reboot may not reset the card."


def troubles(facts: Facts, card: Card) -> Iterator[Finding]:
    yield from _xids(facts, card)
    yield from _slowdowns(facts, card)
    if doubts := facts.sightings[card.bus_id].doubts:
        message = f"{card.where} has a sensor that cannot be right: {'; '.join(doubts)}."
        advice = f"{_COLD_START} If it stays, try another driver version, and then have the card repaired."
        cost = "rigd shows that reading as unknown, and adds it to no total. The card may slow itself by it."
        yield Finding("sensor", "warn", (card.bus_id,), message, advice, cost)
    if card.bus_id in facts.paths and card.bus_id in facts.blocked:
        count, first = facts.blocked[card.bus_id]
        yield Finding(
            "iommu",
            "warn",
            (card.bus_id,),
            f"{card.where}: the IOMMU has blocked its access to memory {text.counted(count, 'time')}.",
            "Boot with iommu=pt, or turn the IOMMU (AMD-Vi, VT-d) off in the firmware. Until then, run jobs "
            "with NCCL_P2P_DISABLE=1.",
            "Copies to and from it may arrive as zeros, with no error.",
            (first,),
        )


def _xids(facts: Facts, card: Card) -> Iterator[Finding]:
    seen = facts.xids.get(card.bus_id, ())
    if facts.reboot_signs:  # That finding stands for the Xids which only echo it.
        seen = [entry for entry in seen if xids.meaning(entry.code).kind != "companion"]
    if seen:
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


def _slowdowns(facts: Facts, card: Card) -> Iterator[Finding]:
    active, stuck = facts.slowdowns.active.get(card.bus_id), facts.stuck.get(card.bus_id)
    slowdown = active if active and active.lasted else facts.slowdowns.past.get(card.bus_id)
    is_warm = bool(slowdown and (slowdown.temperature_c or 0) >= COLD_CORE_C)
    is_suspect = bool(stuck or facts.sightings[card.bus_id].sensors.is_power_doubted)
    if slowdown and (slowdown.cause == "power_brake" or is_warm or not is_suspect):
        finding = _slowdown(card, slowdown, None if slowdown is active else facts.now - slowdown.last)
        if slowdown.cause != "power_brake" and (fans := facts.fans.get(card.bus_id)) and fans.setting:
            finding = replace(finding, advice=f"{finding.advice} {fans.setting}.")
        yield finding
    elif stuck:
        yield _stuck(card, stuck)


def _stuck(card: Card, loaded: Sensors) -> Finding:
    clock = text.figure(loaded.sm_clock_mhz, " MHz")
    state = "" if loaded.pstate is None else f" in P{loaded.pstate}"
    readings = (
        f"load {loaded.utilization_percent}%, core {text.figure(loaded.temperature_c, ' C')}, "
        f"draw {text.figure(loaded.power_w, ' W')}, clock event reasons {loaded.slowdown_reasons or 0:#x}"
    )
    return Finding(
        "clock",
        "warn",
        (card.bus_id,),
        f"{card.where}: its clock stays at {clock}{state} under full load.",
        f"Lift any lock of another tool with `sudo nvidia-smi -rgc`. {_COLD_START} Check its power cables.",
        "It works at a fraction of its speed, and a DDP job waits for it.",
        (readings,),
    )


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
        if (slowdown.temperature_c or 0) < COLD_CORE_C:
            why = f"by heat while its core reads only {core}, so its memory or hot spot is hot, or misread"
            advice = f"Give its back plate air. If a cold card does it too, a sensor errs. {_COLD_START}"
    else:
        why, advice = f"by heat, at {core}", "Give it more air, lower its cap, or set max_temperature_c."
    memory = "not available (the card has the sensor, but NVML does not show it)"
    if card.memory_temperature_c is not None:
        memory = f"{card.memory_temperature_c} C"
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

    hung = [card for card in cards if card.state == "unresponsive" and card.bus_id not in facts.stalled]
    if hung and not facts.driver_fault:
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
