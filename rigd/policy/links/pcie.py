"""What a card's links should carry, and what they do."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from rigd.costmodel.steptime import LANE_GB_PER_S, Wire
from rigd.model.cards import Link
from rigd.model.links import ExpectedFrom, LinkResult, Segment, Sharing, SlotMemory, rate_gb_per_s
from rigd.model.readings import Hop, Sighting, Slot
from rigd.model.values import LinkSpec

SATURATED = 0.9  # cards that get less than this of their sum together have found a bottleneck


def _least(*values: int | None) -> int | None:
    return min((value for value in values if value), default=None)


def segments(
    seen: Sighting, declared: LinkSpec | None, slots: Mapping[str, SlotMemory]
) -> tuple[Segment, ...]:
    """Returns a card's links from the root port down. The last is the card's own."""
    path, identity = seen.slot.path if seen.slot else (), seen.identity
    own = path[-1] if path else Hop(seen.bus_id, None, None, None, None)
    own = Hop(
        own.bus_id,
        seen.sensors.link_gen or own.gen,
        _least(seen.sensors.link_width, own.width),
        (identity.card_max_gen if identity else None) or own.max_gen,
        own.max_width,
    )
    port = path[-2] if len(path) > 1 else None
    if seen.slot and seen.slot.port_kind != "slot":
        return (_without_slot(seen, seen.slot, own, declared, slots),)
    if port is None or not port.max_gen:
        # NVML's maximum speed allows for the slot, and its maximum width does not.
        own = Hop(own.bus_id, own.gen, own.width, identity.slot_max_gen if identity else None, None)
    found = [_segment(port, own, place_of(seen.bus_id, path), declared, slots)]
    # Above the card's port, devices pair up as a switch and the port that it hangs on.
    for end in range(len(path) - 3, 0, -2):
        found.insert(0, _segment(path[end - 1], path[end], _place(path[:end]), None, slots))
    return tuple(found)


def _without_slot(
    seen: Sighting, slot: Slot, own: Hop, declared: LinkSpec | None, slots: Mapping[str, SlotMemory]
) -> Segment:
    """Returns the link of a card whose port says nothing. Only the card's own past is held against it."""
    place = f"{place_of(seen.bus_id, slot.path)} {seen.uuid}"
    segment = _segment(None, Hop(own.bus_id, own.gen, own.width, None, None), place, declared, slots)
    if slot.port_kind == "tunnelled":  # The card's link ends in its enclosure, and the tunnel is narrower.
        segment = replace(segment, best_gen=None, best_width=None, gb_per_s=None)
    port = slot.path[-2].bus_id if len(slot.path) > 1 else None
    return replace(segment, port=port, port_kind=slot.port_kind)


def place_of(bus_id: str, path: Sequence[Hop]) -> str:
    """Returns a name for a card's slot, which is the card's address where no port is in sight."""
    if len(path) < 2:
        return bus_id
    # On a bridge with several cards, their own numbers tell them apart.
    return _place(path[:-1] if bus_id.endswith(":00.0") else path)


def _place(above: Sequence[Hop]) -> str:
    """Names a slot by its root port, and by the device and function numbers below that.

    Those stay the same when a device comes or goes, whereas bus numbers shift.
    """
    return "/".join(hop.bus_id[-4:] if depth else hop.bus_id for depth, hop in enumerate(above))


def _segment(
    port: Hop | None, device: Hop, place: str, declared: LinkSpec | None, slots: Mapping[str, SlotMemory]
) -> Segment:
    memory = slots.get(place) or SlotMemory()
    gen = _least(device.max_gen, port.max_gen if port else None)
    width = _least(device.max_width, port.max_width) if port and port.max_width and device.max_width else None
    source: ExpectedFrom = "capability"
    if declared:
        gen, width, source = declared.gen, declared.width, "configuration"
    elif memory.accepted:
        gen = _least(memory.accepted_gen or gen, device.max_gen)
        width, source = _least(memory.accepted_width or width, device.max_width), "accepted"
    best_width = memory.best_width and _least(memory.best_width, device.max_width)
    resting = device.width is not None and device.width == memory.resting_width
    working_width = best_width if resting else device.width
    return Segment(
        bus_id=device.bus_id,
        port=port.bus_id if port else None,
        place=place,
        gen=device.gen,
        width=device.width,
        loaded_gen=memory.loaded_gen,
        working_width=working_width,
        expected_gen=gen,
        expected_width=width,
        expected_from=source,
        best_gen=memory.best_gen and _least(memory.best_gen, device.max_gen),
        best_width=best_width,
        gb_per_s=rate_gb_per_s(memory.loaded_gen or gen, working_width or width),
    )


def card_link(seen: Sighting, path: Sequence[Segment]) -> Link:
    own = path[-1]
    gen, width = seen.sensors.link_gen or own.gen, own.width
    return Link(gen, width, own.expected_gen, own.expected_width)


def narrowest(path: Sequence[Segment]) -> Segment | None:
    """Returns the slowest link, or None if any is unknown. Of equals, it is the one nearest the card."""
    known = [segment for segment in reversed(path) if segment.gb_per_s]
    return min(known, key=lambda segment: segment.gb_per_s or 0) if len(known) == len(path) else None


def wires(
    path: Sequence[Segment], result: LinkResult | None = None, shared: Sequence[Sharing] = ()
) -> tuple[Wire, ...]:
    """Returns each link as it will run under load, with what it measured.

    Where a link's rate is unknown, only a measurement can stand for the path.
    """
    own = path[-1]
    tight = [group for group in shared if own.bus_id in group.gpus and is_saturated(group)]
    measured = {group.uplink: group.gb_per_s for group in tight} | (
        {own.bus_id: result.gb_per_s} if result else {}
    )
    found = []
    for segment in path:
        gen, width = (
            segment.loaded_gen or segment.expected_gen,
            segment.working_width or segment.expected_width,
        )
        if gen not in LANE_GB_PER_S or not width or not segment.gb_per_s:
            if result is None:
                return ()
            found = [Wire(own.bus_id, None, None, result.gb_per_s)]
            break
        found.append(Wire(segment.bus_id, gen, width, measured.get(segment.bus_id)))
    unseen = [
        Wire("+".join(group.gpus), None, None, group.gb_per_s) for group in tight if group.uplink is None
    ]
    return (*unseen, *found)


def is_saturated(group: Sharing) -> bool:
    return group.gb_per_s < SATURATED * group.alone_gb_per_s


def nearest_uplink(paths: Sequence[Sequence[Segment]]) -> str | None:
    """Returns the lowest link that all these cards use."""
    steps = zip(*(path[:-1] for path in paths), strict=False)
    shared = [step[0].bus_id for step in steps if len({segment.bus_id for segment in step}) == 1]
    return shared[-1] if shared else None


def uplinks(paths: Mapping[str, Sequence[Segment]]) -> dict[str, list[str]]:
    """Returns the cards below each link that more than one of them uses."""
    below: dict[str, list[str]] = {}
    for bus_id, path in paths.items():
        for segment in path[:-1]:
            below.setdefault(segment.bus_id, []).append(bus_id)
    return {uplink: cards for uplink, cards in below.items() if len(cards) > 1}
