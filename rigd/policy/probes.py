"""Which cards a probe may take, and what to try when NCCL does not work."""

from collections.abc import Mapping, Sequence

from rigd.errors import BadInput
from rigd.model.cards import Card, name_cards
from rigd.model.probes import Results
from rigd.policy.power.admission import Headroom

_NO_P2P = {"NCCL_P2P_DISABLE": "1"}
# NCCL's cuMem host memory can fail on hosts without P2P, before CUDA 13.
_NO_CUMEM = {"NCCL_CUMEM_HOST_ENABLE": "0"}
Env = dict[str, str]


def ladder(cards: Sequence[Card]) -> list[Env]:
    """Returns the NCCL settings to try, from the one that gives up least to the one that gives up most."""
    keep_nvlink = [{"NCCL_P2P_LEVEL": "NVL"}] if any(card.nvlink_peers for card in cards) else []
    return [{}, *keep_nvlink, _NO_P2P, _NO_CUMEM, _NO_P2P | _NO_CUMEM, _NO_P2P | {"NCCL_SHM_DISABLE": "1"}]


def short_ladder(known: Env) -> list[Env]:
    """Returns the few settings to try after a card was lost, while jobs wait for the answer."""
    safest = _NO_P2P | _NO_CUMEM
    return [known] if known == safest else [known, safest]


def unfit(card: Card) -> str | None:
    if card.uuid is None or card.state in ("unresponsive", "lost", "missing", "unmanaged"):
        return f"{card.label} is {card.state}: {card.reason}"
    return f"{card.label} is not capped: {card.cap.reason}" if card.cap.state == "failed" else None


def choose(
    cards: Sequence[Card],
    chosen: Sequence[Card] | None,
    idle_only: bool,
    with_drained: bool,
    results: Results,
) -> tuple[list[Card], list[str]]:
    """Returns the cards for a probe that a user asked for, and notes on those left out.

    `chosen` is None for all cards.
    """
    if chosen is not None:
        if why := next(filter(None, map(unfit, chosen)), None):
            raise BadInput(f"{why}.", "Leave it out of --gpus.")
        return list(chosen), []
    taken, notes = [], []
    for card in cards:
        why = unfit(card)
        is_let_in = card.hold and (card.hold.awaits_check or (with_drained and card.hold.kind == "drained"))
        if card.state == "foreign" or (card.hold and not is_let_in):
            why = why or f"{card.label} is {card.hold.kind if card.hold else card.state}"
            if idle_only and card.state == "drained":
                why += ", and only root and admins may probe it"
        elif card.uuid in results.barred:
            why = why or f"{card.label} failed under an earlier probe; name it with --gpus to try again"
        elif idle_only and (users := in_the_way(area([card], cards))):
            why = why or f"{name_cards(users)} {'is' if len(users) == 1 else 'are'} in use"
            if card not in users:
                why += f", on the uplink of {card.label}"
        if why is None:
            taken.append(card)
        elif card.state != "unmanaged":
            notes.append(f"Left out: {why}.")
    return taken, list(dict.fromkeys(notes))


def area(some: Sequence[Card], cards: Sequence[Card]) -> list[Card]:
    """Returns `some`, and the cards that share an uplink with them."""
    shared = {wire.bus_id for card in some for wire in card.wires} | {
        hop.bus_id for card in some for hop in card.path
    }
    own = {card.bus_id for card in some}
    return [
        card
        for card in cards
        if card.bus_id in own
        or not shared.isdisjoint([*(w.bus_id for w in card.wires), *(h.bus_id for h in card.path)])
    ]


def in_the_way(cards: Sequence[Card]) -> list[Card]:
    def computes(card: Card) -> bool:  # a drained card may be in use too
        return card.probe != "running" and any(process.computes for process in card.processes or ())

    return [
        card for card in cards if card.job_id or card.state == "foreign" or (card.hold and computes(card))
    ]


def within_watts(cards: Sequence[Card], headroom: Headroom) -> list[Card]:
    batch: list[Card] = []
    for card in cards:
        if not headroom.shortfall(other.bus_id for other in (*batch, card)):
            batch.append(card)
    return batch


def unmeasured(
    cards: Sequence[Card], results: Results, idle_s: Mapping[str, float], quiet_s: float
) -> list[Card]:
    """Returns the quiet cards that have no result or await a clean check, with their neighbours."""

    def allowed(card: Card) -> bool:
        free = card.schedulable and not unfit(card) and (card.hold is None or card.hold.awaits_check)
        return free and card.uuid not in results.barred and card.uuid not in results.failed

    due = (card for card in cards if allowed(card) and (card.hold or card.uuid not in results.links))
    quiet = [c for c in due if all(unfit(n) or idle_s.get(n.bus_id, 0) >= quiet_s for n in area([c], cards))]
    return [card for card in area(quiet, cards) if allowed(card)]
