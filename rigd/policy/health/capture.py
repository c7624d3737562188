"""Writes the rig as a file for `rigd --sim`. It holds no UUID, and no name of a user, process or host."""

import json
import time
from collections.abc import Collection, Iterator, Mapping, Sequence

from rigd.base import text
from rigd.costmodel.steptime import COPY_SHARE_OF_LINK
from rigd.model.cards import Card
from rigd.model.config import Circuit
from rigd.model.links import Segment
from rigd.model.readings import Hop, Sighting
from rigd.policy.health.errors import FAIL_IN_10_S
from rigd.policy.health.facts import Facts
from rigd.policy.health.host_rules import SHM_WANTED_BYTES
from rigd.policy.health.link_rules import tallies_on
from rigd.policy.links import pcie

Table = dict[str, object]
_QUARANTINES = {"corruption": "corrupt", "given_up": "given-up", "reset": "reset"}
_PORTS = {"emulated": "emulated", "tunnelled": "tunnel"}
_SLOWDOWNS = {"power_brake": "brake", "thermal": "thermal", "slowdown": "thermal"}


def capture(
    facts: Facts,
    paths: Mapping[str, Sequence[Segment]],
    driver_version: str | None,
    p2p: bool,
    circuits: Sequence[Circuit],
    on_no_circuit: Collection[str],
) -> str:
    tables: list[tuple[str, Table]] = []
    behind: dict[str, str] = {}
    for number, group in enumerate(
        g for g in facts.results.shared if g.uplink is None and pcie.is_saturated(g)
    ):
        unseen: Table = {"name": f"unseen{number}", "bus_id": f"ffff:{number:02x}:00.0", "link": "gen6 x32"}
        tables.append(("switch", unseen | {"hidden": True, "gb_per_s": group.gb_per_s}))
        behind |= dict.fromkeys(group.gpus, f"unseen{number}")
    written = set()
    cards = [card for card in facts.cards if "-" not in card.bus_id]
    for card in cards:
        seen, path, above = facts.sightings[card.bus_id], paths[card.bus_id], behind.get(card.bus_id)
        hops = {hop.bus_id: hop for hop in card.path}
        for segment in path[:-1]:
            if segment.bus_id not in written:
                written.add(segment.bus_id)
                tables.append(
                    ("switch", {"name": segment.bus_id, **_device(facts, seen, segment, hops, above, True)})
                )
            above = segment.bus_id
        tables.append(
            ("card", {**_device(facts, seen, path[-1], hops, above, False), **_card(facts, card, seen, path)})
        )
    by_id = {name: card.bus_id for card in cards for name in (card.bus_id, card.uuid)}
    for number, circuit in enumerate(circuits, 1):
        figures = {
            key: getattr(circuit, key) for key in ("volts", "amps", "derate", "efficiency", "other_watts")
        }
        tables.append(
            (
                "circuit",
                {
                    "name": f"circuit{number}",
                    **figures,
                    "gpus": [by_id[g] for g in circuit.gpus if g in by_id and g not in on_no_circuit],
                },
            )
        )
    top: Table = {
        "driver_version": driver_version,
        "p2p": p2p or None,
        "faults": list(_host_faults(facts)) or None,
    }
    head = [f"# Captured by rigd on {time.strftime('%F')}. Replay it with `rigd --sim FILE`.", *_lines(top)]
    return "\n".join(
        [*head, *(line for name, table in tables for line in ("", f"[[{name}]]", *_lines(table))), ""]
    )


def _lines(table: Table) -> Iterator[str]:
    # JSON's strings, numbers and lists are TOML's too.
    return (f"{key} = {json.dumps(value)}" for key, value in table.items() if value is not None)


def _device(
    facts: Facts, seen: Sighting, segment: Segment, hops: Mapping[str, Hop], behind: str | None, switch: bool
) -> Table:
    port, slot = hops.get(segment.port or "") if segment.port_kind == "slot" else None, seen.slot
    gen = (
        (port.max_gen if port and not switch else None)
        or segment.expected_gen
        or segment.loaded_gen
        or segment.gen
        or 1
    )
    width = (port.max_width if port and not switch else None) or segment.expected_width or segment.width or 1
    trained = f"gen{segment.loaded_gen or gen} x{segment.working_width or width}"
    return {
        "bus_id": segment.bus_id,
        "port": segment.port,
        "link": f"gen{gen} x{width}",
        "trained": trained if trained != f"gen{gen} x{width}" else None,
        "behind": behind,
        "numa_node": slot.numa_node if slot else None,
        "acs": True if slot and segment.port in (slot.acs_ports or ()) else None,
        "aer": None if (segment.bus_id, "correctable", False) in facts.tallies else False,
    }


def _card(facts: Facts, card: Card, seen: Sighting, path: Sequence[Segment]) -> Table:
    identity, sensors, result = seen.identity, seen.sensors, facts.results.links.get(card.uuid or "")
    own, narrowest = card.path[-1] if card.path else None, pcie.narrowest(path)
    readings = {
        "fan": sensors.fan_percent,
        "power": sensors.is_power_doubted or sensors.power_w,
        "energy": sensors.is_power_doubted or sensors.energy_j,
        "limit": card.min_limit_w and card.default_limit_w,
        "temperature": sensors.temperature_c,
        "utilization": sensors.utilization_percent,
        "processes": sensors.processes,
    }
    slow = result and narrowest and result.gb_per_s < 0.9 * COPY_SHARE_OF_LINK * (narrowest.gb_per_s or 0)
    used_mib = (sensors.memory_used_bytes or 0) // 2**20
    ranged = card.min_limit_w and card.max_limit_w and card.default_limit_w
    return {
        "model": text.printable(text.model(card.model)) if card.model else "unknown",
        "slot": card.slot,
        "driver": (seen.slot.driver or "") if seen.slot and seen.slot.driver != "nvidia" else None,
        "memory_mib": (card.memory_total_bytes or 2**33) // 2**20,
        "max_gen": (identity and identity.card_max_gen) or (own and own.max_gen) or None,
        "max_width": own.max_width if own else None,
        **(
            {"default_w": card.default_limit_w, "min_w": card.min_limit_w, "max_w": card.max_limit_w}
            if ranged
            else {}
        ),
        "desktop_mib": used_mib if used_mib > 64 and card.state in ("idle", "foreign") else None,
        "nvlink": card.nvlink_peers[0] if card.nvlink_peers else None,
        "gb_per_s": result.gb_per_s if result and slow else None,
        "unsupported": ([name for name, value in readings.items() if value is None] or None)
        if seen.answers
        else None,
        "faults": list(_card_faults(facts, card, seen, path[-1])) or None,
    }


def _card_faults(facts: Facts, card: Card, seen: Sighting, own: Segment) -> Iterator[str]:
    if card.state in ("lost", "missing") or (card.state == "unresponsive" and not facts.driver_fault):
        yield "hung" if card.state == "unresponsive" else card.state
    if (
        card.index is None
        and seen.slot
        and any(e.kind == "bar" for e in facts.start_up_errors.get(card.bus_id, ()))
    ):
        yield "bar"
    if card.hold and card.hold.check in _QUARANTINES:
        yield _QUARANTINES[card.hold.check]
    if any(entry.cause == "needs_proprietary" for entry in facts.start_up_errors.get(card.bus_id, ())):
        yield "open-module"
    if own.port_kind in _PORTS:
        yield _PORTS[own.port_kind]
    if card.bus_id in facts.blocked:
        yield "iommu"
    if seen.sensors.is_power_doubted or card.bus_id in facts.stuck:
        yield "sensor 9999" if seen.sensors.is_power_doubted else "stuck"
    yield from (f"xid {entry.code}" for entry in facts.xids.get(card.bus_id, ()))
    if (slowdown := facts.slowdowns.active.get(card.bus_id)) and slowdown.lasted:
        yield _SLOWDOWNS[slowdown.cause]
    per_s: dict[str, float] = {}
    for _, source, _, tally in tallies_on(facts, own.ends):
        if rate := max(tally.within(10, facts.now) / 10, tally.peak_per_minute / 60):
            if rate >= FAIL_IN_10_S / 10:  # it may only just have got there, and the replay has to fail too
                rate = max(rate, 2 * FAIL_IN_10_S / 10)
            name = {"replays": "replays", "correctable": "aer"}.get(source, "aer-fatal")
            per_s[name] = max(rate, per_s.get(name, 0))
    yield from (name if name == "aer-fatal" else f"{name} {rate:.1f}" for name, rate in per_s.items())


def _host_faults(facts: Facts) -> Iterator[str]:
    if facts.driver_fault and facts.driver_fault.kind == "mismatch":
        yield "mismatch"
    if facts.reboot_signs:
        yield "reboot"
    if facts.host.shm_free_bytes is not None and facts.host.shm_free_bytes < SHM_WANTED_BYTES:
        yield f"shm {facts.host.shm_free_bytes // 2**20}"
    if facts.host.removes_ipc:
        yield "remove-ipc"
    if facts.results.nccl_broken or facts.results.allreduce_failure:
        yield "nccl-broken"
    elif works := facts.results.workaround:
        yield "nccl-cumem" if list(works.env) == ["NCCL_CUMEM_HOST_ENABLE"] else "nccl-hang"
