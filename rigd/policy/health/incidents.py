"""The finding that has put a card out of use, with advice that goes no further than its evidence."""

from rigd.base import text
from rigd.model.cards import Card
from rigd.model.health import Exclusion, Finding, LogEntry, Severity, StartFailure
from rigd.model.readings import Slot, Suspect
from rigd.policy.health import xids
from rigd.policy.health.facts import WHOLE_HOST, Facts
from rigd.policy.health.link_rules import error_lines, tallies_on

_OUT = "It takes no jobs."
_CABLES = "Power off, and connect all its power cables."
_NO_CAUSE = "Read `dmesg` for the NVRM lines about it, and reboot."
_FOR_START_FAILURE: dict[StartFailure, str] = {
    "needs_proprietary": "Use the proprietary module of NVIDIA's driver, since the open one needs a Turing "
    "card or newer. RTX 50 cards need the open one, so they cannot share a host with it.",
    "needs_open": "Use the open module of NVIDIA's driver, since the proprietary one does not run this card.",
    "needs_legacy": "Only the legacy driver that the log names runs it, and it may not run the others.",
    "needs_other_version": "Install a version of NVIDIA's driver that lists this model.",
    "firmware": "Install the firmware of the same version as NVIDIA's driver, and rebuild the initramfs.",
    "power": _CABLES,
}


def _devices(facts: Facts, bus_id: str) -> list[str]:
    seen = facts.sightings.get(bus_id)
    return [hop.bus_id for hop in seen.slot.path] if seen and seen.slot else [bus_id]


def evidence(facts: Facts, bus_id: str) -> tuple[str, ...]:
    """Returns the errors that led up to a card's failure."""
    return (
        *error_lines(tallies_on(facts, _devices(facts, bus_id)), facts.now),
        *map(xids.describe, facts.xids.get(bus_id, ())),
        *(entry.text for entry in facts.start_up_errors.get(bus_id, ())),
    )


def _shows_bad_link(facts: Facts, bus_id: str) -> bool:
    counted = tallies_on(facts, _devices(facts, bus_id))
    return any(tally.grade(source, facts.now) != "info" for _, source, _, tally in counted) or any(
        entry.kind in ("fell_off", "contained", "given_up") or entry.code == xids.FELL_OFF
        for entry in facts.start_up_errors.get(bus_id, ())
    )


def _advice(facts: Facts, card: Card, suspect: Suspect | None) -> str:
    if suspect == "power":
        return _CABLES
    if suspect == "bus" or _shows_bad_link(facts, card.bus_id):
        slot = facts.sightings[card.bus_id].slot
        if slot and slot.port_kind == "tunnelled":
            return "Power off. Check its cable to the host and its enclosure's supply, and try a lower cap."
        return xids.POWER_AND_RISER
    return xids.RESET if suspect == "driver" else _NO_CAUSE


def incident(facts: Facts, card: Card) -> Finding | None:
    """Returns the finding that stands for all else that is wrong with a card, if it has one."""
    hold = card.hold if card.hold and card.hold.kind == "quarantined" else None
    gpus, seen = (card.bus_id,), facts.sightings[card.bus_id]
    if card.state == "missing":
        advice = (
            f"{xids.POWER_AND_RISER} If you took it out, run `sudo rigctl gpu accept {card.uuid} --removed`."
        )
        message = f"{card.where} is missing: this {text.model(card.model)} is no longer on the PCI bus."
        return Finding(
            "missing", "fail", gpus, message, advice, _OUT, (*hold.evidence, *hold.readings) if hold else ()
        )
    is_unstarted = card.state in ("lost", "unmanaged") and not facts.driver_fault
    if is_unstarted and seen.slot and (failed := _not_started(facts, card, seen.slot)):
        is_unwanted = failed.check == "driver" and (card.bus_id in facts.dismissed or not card.schedulable)
        return None if is_unwanted else failed
    if hold:
        return _quarantined(facts, card, hold)
    if card.state != "lost":
        return None
    advice = _advice(facts, card, seen.fault.suspect if seen.fault else None)
    if seen.is_unlisted:
        advice += f" In a container, check which cards its host passes in. {_how_to_dismiss(card)}"
    message = f"{card.where} is lost: {card.reason}."
    return Finding("lost", "fail", gpus, message, advice, _OUT, evidence(facts, card.bus_id))


def _quarantined(facts: Facts, card: Card, hold: Exclusion) -> Finding:
    cost = _OUT
    if hold.check == "corruption":
        advice = (
            "Power off, and reseat or swap its riser. If other cards fail this too, test the host's memory."
        )
        cost += " What it has computed lately may be wrong."
    elif hold.xid not in (None, xids.FELL_OFF):
        advice = xids.meaning(hold.xid or 0).advice
    else:
        advice = _advice(facts, card, hold.suspect)
    undrain = f"`sudo rigctl gpu undrain {card.bus_id}`"
    if hold.repeats:
        back = f"Since this repeats, it stays out until {undrain}; see `rigctl gpu history {card.bus_id}`."
    else:
        back = f"It returns after a reboot and a clean check, or with {undrain}."
    when = text.timestamp(hold.since_unix_s)
    message = f"{card.where} is quarantined since {when}: {hold.reason}."
    return Finding(
        hold.check,
        "fail",
        (card.bus_id,),
        message,
        f"{advice} {back}",
        cost,
        (*hold.evidence, *hold.readings),
    )


def _not_started(facts: Facts, card: Card, slot: Slot) -> Finding | None:
    if slot.driver not in (None, "nvidia"):
        return None
    gpus, lines = (card.bus_id,), evidence(facts, card.bus_id)
    logged = facts.start_up_errors.get(card.bus_id, ())
    # The kernel also logs failures that it mends on a second try, so sysfs has the last word over it.
    bars = [entry.text for entry in logged if entry.kind == "bar"]
    if slot.bar1_bytes == 0 or any(line.startswith("NVRM") or slot.bar1_bytes is None for line in bars):
        message = (
            f"{card.where} is on the bus, but got no address space (BAR), so the driver cannot start it."
        )
        advice = (
            "In the firmware, turn Above 4G Decoding on and CSM off, and raise the MMIO size or turn "
            "Resizable BAR off. The kernel option pci=realloc may help too."
        )
        return Finding("bar", "fail", gpus, message, advice, _OUT, lines)
    if slot.driver is None and not logged:  # The driver names no address for a card that is too old for it.
        logged = facts.start_up_errors.get(WHOLE_HOST, ())
    failure = _failure_to_start(facts, card, [entry for entry in logged if entry.kind == "init_failed"])
    severity: Severity
    if failure:
        message = f'{card.where} was not started. The kernel log says: "{failure.text}".'
        advice = _FOR_START_FAILURE[failure.cause] if failure.cause else _advice(facts, card, None)
        severity = "warn" if failure.cause == "needs_legacy" and card.uuid is None else "fail"
    elif slot.driver is None and not (card.hold and card.hold.kind == "drained"):
        message, severity = f"{card.where} has no driver.", "fail" if lines else "warn"
        advice = "Read `dmesg` for NVRM lines, and check that the driver knows this model."
        advice = _advice(facts, card, "bus") if _shows_bad_link(facts, card.bus_id) else advice
    else:
        return None
    lines = tuple(line for line in lines if line not in message)
    return Finding("driver", severity, gpus, message, f"{advice} {_how_to_dismiss(card)}", _OUT, lines)


def _how_to_dismiss(card: Card) -> str:
    return f"If it is not meant for jobs, `sudo rigctl gpu accept {card.bus_id} --unused` dismisses this."


def _failure_to_start(facts: Facts, card: Card, failures: list[LogEntry]) -> LogEntry | None:
    """Returns the entry that names a cause. Any other may only follow from a loss in this boot."""
    if stated := [entry for entry in failures if entry.cause]:
        return stated[-1]
    was_lost = card.hold is not None and card.hold.kind == "quarantined" and card.hold.suspect is not None
    return failures[0] if failures and not was_lost else None
