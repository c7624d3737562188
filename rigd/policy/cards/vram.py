"""Which cards are large enough for a job, and how much of one is left to share."""

import math

from rigd.base import text
from rigd.model.cards import Card
from rigd.model.jobs import Want

GIB = 2**30
CONTEXT_BYTES = 600 * 2**20  # The part of a share that CUDA takes beside torch's allocator.
LEAST_SHARE_BYTES = GIB


def size_bytes(card: Card) -> int:
    """Returns a card's memory as it is sold: an RTX 4090 has 24 GiB, though it reports 12 MiB less."""
    total = card.memory_total_bytes or 0
    whole = math.ceil(total / GIB) * GIB
    return whole if whole <= total * 1.02 else total


def _shareable_bytes(card: Card) -> int:
    drawing_bytes = sum(p.memory_bytes or 0 for p in card.processes or () if p.graphics)
    return size_bytes(card) - max(drawing_bytes, card.desktop_bytes)


def room_bytes(card: Card) -> int:
    """Returns the memory that is left to share on a card, and never more than is free.

    It goes by reservations, since a job may take its memory a minute after it starts.
    """
    if card.probe or (card.job_ids and not card.reserved_bytes):
        return 0
    free_bytes = size_bytes(card) - (card.memory_used_bytes or 0) if card.job_ids else size_bytes(card)
    return min(_shareable_bytes(card) - (card.reserved_bytes or 0), free_bytes)


def too_small(want: Want, card: Card) -> str | None:
    if (free_bytes := size_bytes(card) - card.desktop_bytes) < (want.min_vram_bytes or 0):
        has_bytes, option, needed_bytes = free_bytes, "--min-vram", want.min_vram_bytes
    elif want.share_bytes and _shareable_bytes(card) < want.share_bytes:
        has_bytes, option, needed_bytes = _shareable_bytes(card), "--share", want.share_bytes
    else:
        return None
    has = text.gib(has_bytes) if card.memory_total_bytes else "an unknown amount of memory"
    if card.desktop_bytes:
        has += " beside its desktop"
    return f"{card.label} has {has}, and {option} asks for {text.gib(needed_bytes or 0)}"
