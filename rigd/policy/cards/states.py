"""Derives a card's state from what was seen of it."""

from collections.abc import Mapping
from dataclasses import dataclass

from rigd.costmodel.steptime import Wire
from rigd.model.cards import Card, CardState, ProbeUse
from rigd.model.config import Curve, GpuSettings
from rigd.model.health import Exclusion
from rigd.model.links import Segment
from rigd.model.power import Cap
from rigd.model.readings import Sighting
from rigd.policy.cards.foreign import foreign_use
from rigd.policy.links import pcie


@dataclass(frozen=True)
class Standing:
    """What the daemon knows of a card beyond its latest reading."""

    path: tuple[Segment, ...] = ()
    wires: tuple[Wire, ...] = ()
    hold: Exclusion | None = None
    slot: str | None = None
    probe: ProbeUse | None = None
    failure: str | None = None
    is_elsewhere: bool = False  # True if NVML is not expected to list it, as in a container without it.
    fan_curve: Curve | None = None


# The ids of the jobs on a card, each with its --share in bytes, if it has one.
Tenants = Mapping[int, int | None]


def describe(seen: Sighting, settings: GpuSettings, cap: Cap, tenants: Tenants, standing: Standing) -> Card:
    state, reason = _state(seen, settings, bool(tenants) or standing.probe == "running", standing.hold)
    if standing.is_elsewhere and seen.is_unlisted:
        state, reason = "unmanaged", "NVIDIA's driver has it, but rigd has not been given access to it"
    link = pcie.card_link(seen, standing.path or pcie.segments(seen, settings.expect, {}))
    identity, sensors, slot = seen.identity, seen.sensors, seen.slot
    return Card(
        index=seen.index,
        uuid=identity.uuid if identity else None,
        bus_id=seen.bus_id,
        model=identity.model if identity else None,
        name=settings.name,
        minor=identity.minor if identity else None,
        state=state,
        reason=reason,
        schedulable=settings.schedulable,
        job_id=min(tenants, default=None),
        job_ids=tuple(sorted(tenants)),
        reserved_bytes=sum(filter(None, tenants.values())) or None,
        hold=standing.hold,
        failure=standing.failure,
        probe=standing.probe,
        slot=standing.slot,
        age_s=seen.age_s,
        power_w=sensors.power_w,
        limit_w=sensors.limit_w,
        enforced_limit_w=sensors.enforced_limit_w,
        min_limit_w=identity.min_limit_w if identity else None,
        max_limit_w=identity.max_limit_w if identity else None,
        default_limit_w=identity.default_limit_w if identity else None,
        cap=cap,
        persistence=sensors.persistence,
        temperature_c=sensors.temperature_c,
        memory_temperature_c=sensors.memory_temperature_c,
        slowdown_reasons=sensors.slowdown_reasons,
        fan_percent=sensors.fan_percent,
        fan_curve=standing.fan_curve,
        utilization_percent=sensors.utilization_percent,
        sm_clock_mhz=sensors.sm_clock_mhz,
        memory_used_bytes=sensors.memory_used_bytes,
        memory_total_bytes=sensors.memory_total_bytes,
        pcie_rx_gb_per_s=sensors.pcie_rx_gb_per_s,
        pcie_tx_gb_per_s=sensors.pcie_tx_gb_per_s,
        replays=sensors.replays,
        processes=sensors.processes,
        numa_node=slot.numa_node if slot else None,
        nvlink_peers=tuple(dict.fromkeys(identity.nvlink_peers)) if identity else (),
        link=link,
        path=slot.path if slot else (),
        wires=standing.wires,
    )


def _state(
    seen: Sighting, settings: GpuSettings, busy: bool, hold: Exclusion | None
) -> tuple[CardState, str | None]:
    if seen.fault:
        return "lost" if seen.fault.kind in ("lost", "failed") else "unresponsive", seen.fault.message
    if seen.index is None:
        if seen.slot is None:
            return "missing", "it is no longer on the PCI bus"
        if seen.slot.driver == "nvidia":
            return "lost", "it is on the PCI bus, but NVIDIA's driver does not list it"
        return "unmanaged", f"its driver is {seen.slot.driver}" if seen.slot.driver else "it has no driver"
    if hold and (hold.kind == "quarantined" or not busy):
        return hold.kind, hold.reason
    if busy:
        return "busy", None
    if use := foreign_use(seen.sensors, settings.foreign_above_gib):
        return "foreign", use
    return "idle", None


def obstacle(card: Card) -> str | None:
    """Returns why a card cannot take a job even after rigd's own jobs have ended, or None if it can."""
    if not card.schedulable:
        return f"{card.label} has schedulable = false"
    if card.state not in ("idle", "busy"):
        return f"{card.label} is {card.state}: {card.reason}"
    if card.hold:
        return f"{card.label} is {card.hold.kind}: {card.hold.reason}"
    if card.cap.state == "failed":
        return f"{card.label} is not capped: {card.cap.reason}"
    return None


def failing(card: Card) -> str | None:
    """Returns why only a job that names the card gets it, or None if any job may."""
    return f"{card.label} has a standing failure: {card.failure}" if card.failure else None
