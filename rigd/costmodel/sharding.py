"""Predicts, for `plan`, a model that has to be sharded with FSDP2. Every figure here is an estimate."""

import math
from dataclasses import dataclass

from rigd.base import text
from rigd.costmodel import keeping, methods, steptime
from rigd.costmodel.keeping import Candidate
from rigd.costmodel.traffic import WEIGHT_METHOD

TRAINING_BYTES_PER_PARAM = 16  # the weights, their gradients and Adam's two moments, in 32 bits
SENT_BYTES_PER_PARAM = 2  # The script is taken to gather and reduce in bf16.
SUM_BYTES_PER_PARAM = 4
ACTIVATION_SHARE = 0.25  # of a card, for activations and the blocks that FSDP has gathered
BLOCKS = 32


@dataclass(frozen=True)
class Sharded:
    params: float
    ranks: int
    room_bytes: float  # on each card

    @property
    def state_bytes(self) -> float:
        return self.params * TRAINING_BYTES_PER_PARAM / self.ranks

    @property
    def fits(self) -> bool:
        return self.state_bytes <= self._usable_bytes

    @property
    def _usable_bytes(self) -> float:
        return self.room_bytes * (1 - ACTIVATION_SHARE)

    def describe_fit(self) -> str:
        kept_free = f"with {ACTIVATION_SHARE:.0%} of each card left for activations"
        if self.fits:
            return (
                f"Sharded with FSDP2 (fully_shard), they take {text.gib(self.state_bytes)} on each of these "
                f"{self.ranks} cards, which fits {kept_free}."
            )
        cards = math.ceil(self.params * TRAINING_BYTES_PER_PARAM / self._usable_bytes)
        most_params = self.ranks * self._usable_bytes / TRAINING_BYTES_PER_PARAM
        frozen_bytes = self.params * SENT_BYTES_PER_PARAM / self.ranks
        verdict = "fit" if frozen_bytes <= self._usable_bytes else "not fit either"
        return (
            f"Sharded with FSDP2 it needs {cards} such cards, {kept_free}. On {self.ranks}, about "
            f"{most_params / 1e9:.2g} billion parameters can be trained. With LoRA, the frozen weights in "
            f"bf16 would take {text.gib(frozen_bytes)} on each, and {verdict}."
        )

    def sent_bytes(self, passes: float, keep_bytes: float = 0, compresses: bool = False) -> float:
        """Returns a card's bytes in a step. By default FSDP2 gathers twice and reduces once in each pass."""
        once = steptime.ring_bytes(self.params * SENT_BYTES_PER_PARAM, self.ranks) / 2
        weights, gradients = (
            once * methods.sent_share(method if compresses else None, SENT_BYTES_PER_PARAM)
            for method in (WEIGHT_METHOD, "int4")
        )
        block_params = math.ceil(self.params / BLOCKS)
        parts = [
            Candidate(None, block_params * SENT_BYTES_PER_PARAM, (2 * passes - 1) * weights / BLOCKS),
            Candidate(None, block_params * SUM_BYTES_PER_PARAM, (passes - 1) * gradients / BLOCKS),
        ]
        own_peak_bytes = self.state_bytes + ACTIVATION_SHARE * self.room_bytes
        spare_bytes = keeping.spare_bytes(self.room_bytes, own_peak_bytes, keeping.TAKING_MARGIN)
        kept = keeping.choose(parts * BLOCKS, min(spare_bytes, keep_bytes))
        return passes * (2 * weights + gradients) - sum(each.saved_bytes for each in kept)
