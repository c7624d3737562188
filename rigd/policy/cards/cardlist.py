"""The value of --gpus."""

import difflib
import re
from collections.abc import Sequence

from msgspec.structs import replace

from rigd.base import text
from rigd.errors import BadInput
from rigd.model.cards import Card
from rigd.model.jobs import Request, Want
from rigd.model.values import fold_name, parse_card_id
from rigd.policy.cards import vram
from rigd.policy.cards.states import failing, obstacle

_SPAN = re.compile(r"([0-9]{1,9})(?:\s*-\s*([0-9]{1,9}))?")


def is_all(spec: str) -> bool:
    return spec.strip().lower() == "all"


def is_word(spec: str, word: str, cards: Sequence[Card]) -> bool:
    """A card that its owner has named "free" or "none" goes before the word."""
    return fold_name(spec) == word and word not in (fold_name(card.name or "") for card in cards)


def select(spec: str, cards: Sequence[Card]) -> list[Card]:
    """Returns the cards that `spec` names, each once and in the order given. A bare number is an index."""
    if is_all(spec):
        return list(cards)
    items = [item.strip() for item in spec.split(",") if item.strip()]
    if not items:
        raise BadInput("--gpus names no card.", "Give all, or a list such as 0-3,6.")
    return list({card.bus_id: card for item in items for card in _find(item, cards)}.values())


def _find(item: str, cards: Sequence[Card]) -> list[Card]:
    by_index = {card.index: card for card in cards if card.index is not None}
    known = f"This rig has cards {text.ranges(by_index) or 'none'}; `rigctl status` lists them."
    if span := _SPAN.fullmatch(item):
        first, last = int(span[1]), int(span[2] or span[1])
        if first > last:
            raise BadInput(f"the range {item} runs backwards.", f"Write {last}-{first}.")
        for index in range(first, last + 1):
            if index not in by_index:
                raise BadInput(f"there is no card {index}.", known)
        return [by_index[index] for index in range(first, last + 1)]
    card_id = parse_card_id(item)
    for card in cards:
        if (card_id and card_id in (card.bus_id, card.uuid)) or fold_name(item) == fold_name(card.name or ""):
            return [card]
    close = difflib.get_close_matches(item, [card.name for card in cards if card.name], n=1)
    raise BadInput(f"there is no card {item!r}.", f"Did you mean {close[0]}?" if close else known)


def want(request: Request, cards: Sequence[Card]) -> Want:
    """Returns what a job asks for, and refuses what waiting would not bring. A bare number is a count."""
    spec = request.gpus
    needs = request.min_vram_bytes, request.share_bytes, request.memory_bytes, request.time_limit_s
    asked = Want(None, (), *needs, kind=request.kind, preemptible=request.preemptible)
    if is_word(spec, "none", cards):
        return replace(asked, no_cards=True)
    if not any(map(may_serve, cards)):
        raise BadInput("no card of this rig can take a job.", "`rigctl status` says why.")
    if not (fitting := [card for card in cards if may_serve(card) and not vram.too_small(asked, card)]):
        largest = max(filter(may_serve, cards), key=vram.size_bytes)
        raise BadInput(f"no card is large enough: {vram.too_small(asked, largest)}.", "Ask for less.")
    if is_all(spec):
        _require(1, fitting, len(cards))
        return asked
    if is_word(spec, "free", cards):
        _require(1, fitting, len(cards))
        return replace(asked, count=1, takes_free=True)
    if re.fullmatch(r"[0-9]{1,9}", spec.strip()):
        if not int(spec):
            raise BadInput(
                "--gpus 0 is ambiguous.",
                "For card 0, write --gpus 0, with the comma. For no card, write --gpus none.",
            )
        _require(int(spec), fitting, len(cards))
        return replace(asked, count=int(spec))
    chosen = select(spec, cards)
    for card in chosen:
        if why := vram.too_small(asked, card) if may_serve(card) else obstacle(card):
            raise BadInput(f"{why}.", "Choose other cards; `rigctl status` lists them.")
    return replace(asked, uuids=tuple(card.uuid for card in chosen if card.uuid))


def _require(count: int, fitting: Sequence[Card], in_rig: int) -> None:
    if count > len(fitting):
        have = (
            f"{in_rig}, of which {len(fitting)} can take this job" if len(fitting) < in_rig else str(in_rig)
        )
        raise BadInput(
            f"{count} cards were asked for, and this rig has {have}.",
            f"Use --gpus all, or a count up to {len(fitting)}.",
        )
    if count > len(fitting) - len(failures := list(filter(None, map(failing, fitting)))):
        named = text.ranges(card.index or 0 for card in fitting[:count])
        raise BadInput(
            f"too few cards are sound, since {failures[0]}.",
            f"`rigctl health` has advice. To use such a card all the same, name the cards: --gpus {named},",
        )


def possible(want: Want, cards: Sequence[Card]) -> list[Card]:
    """Returns the cards that could serve the job, now or after a wait."""
    if want.no_cards:
        return []
    allowed = (card for card in cards if (card.uuid in want.uuids if want.uuids else not card.failure))
    return [card for card in allowed if may_serve(card) and not vram.too_small(want, card)]


def may_serve(card: Card) -> bool:
    passing = card.state in ("idle", "busy", "foreign", "unresponsive")
    return passing and card.schedulable and card.uuid is not None and card.hold is None
