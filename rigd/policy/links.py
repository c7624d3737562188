"""What a card's links can carry."""

from rigd.costmodel import LANE_GB_PER_S, Wire
from rigd.model.cards import Link
from rigd.model.readings import Sighting
from rigd.model.values import LinkSpec


def _least(*values: int | None) -> int | None:
    return min((value for value in values if value), default=None)


def card_link(seen: Sighting, declared: LinkSpec | None) -> Link:
    """The card's own link. It is expected to be as declared, or else the best that both ends can do."""
    path = seen.slot.path if seen.slot else ()
    own = path[-1] if path else None
    gen = seen.sensors.link_gen or (own.gen if own else None)
    width = seen.sensors.link_width or (own.width if own else None)
    if declared:
        return Link(gen, width, declared.gen, declared.width)
    identity = seen.identity
    port = path[-2] if len(path) > 1 else None
    if own and port and port.max_gen:
        card_gen = (identity.card_max_gen if identity else None) or own.max_gen
        return Link(gen, width, _least(card_gen, port.max_gen), _least(own.max_width, port.max_width))
    # No port is in sight, as in a virtual machine. NVML's maximum width is the card's, not the slot's.
    return Link(gen, width, identity.slot_max_gen if identity else None, None)


def wires(seen: Sighting, link: Link) -> tuple[Wire, ...]:
    """Each link from the root port down, as it will run under load; empty if any is unknown.

    An idle link drops its speed but keeps its width, so this takes the expected speed and the trained width.
    """
    found = [(seen.bus_id, link.expected_gen, link.width or link.expected_width)]
    # Above the card's port, devices pair up as a switch and the port that it hangs on.
    above = list(seen.slot.path[:-2]) if seen.slot else []
    while len(above) >= 2:
        switch, port = above.pop(), above.pop()
        width = switch.width or _least(switch.max_width, port.max_width)
        found.insert(0, (switch.bus_id, _least(switch.max_gen, port.max_gen), width))
    known = tuple(Wire(bus_id, gen, width) for bus_id, gen, width in found if gen in LANE_GB_PER_S and width)
    return known if len(known) == len(found) else ()
