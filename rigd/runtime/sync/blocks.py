"""What rigd knows of one FSDP2 model and its blocks. It is stored on FSDP's objects, and freed with them."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import Any

from rigd.costmodel.keeping import Candidate
from rigd.runtime.sync import fsdpinternals, gathered
from rigd.runtime.sync.deferred import GradientSums
from rigd.runtime.sync.gathered import Weights

CYCLES_REMEMBERED = 3
Part = Weights | GradientSums


class Model:
    """The modules under one root that was given to fully_shard."""

    def __init__(self, context: Any) -> None:
        self.context = context
        self.blocks: list[Block] = []  # empty until the adapter takes the model on, and if it cannot
        self.kept: list[Candidate[Part]] = []  # from the most useful on
        self.has_gradients_enabled = False  # in its latest forward pass
        self.has_trained = False  # True once any forward pass has had them
        self.is_checked = False  # True once the ranks have compared their shards in the latest forward pass

    @staticmethod
    def of(context: Any) -> "Model":
        model: Model = vars(context).get("rigd_model") or Model(context)
        context.rigd_model = model
        return model

    def parts(self) -> Iterator[Part]:
        for block in self.blocks:
            yield from block.weights
            yield block.sums


class Block:
    """The parameters that FSDP gathers and reduces together."""

    def __init__(self, model: Model, group: Any, ranks: int) -> None:
        self.model = model
        self.group = group
        self.weights = gathered.split(group, ranks)
        self.arriving: list[Weights] | None = None  # in the running gather, if rigd chose them
        self.sums = GradientSums(group.fsdp_params, ranks)
        self.is_rounded = False  # as it was last gathered
        self.stays_exact = False  # True once the script has gathered it by hand
        self.reduce_zeros: Callable[[list[Any]], None] | None = None  # runs FSDP's reduction for these slots
        self.counts: Counter[str] = Counter()  # its "gathers", "reductions" and "reduced_bytes" in this cycle
        self._earlier: deque[Counter[str]] = deque(maxlen=CYCLES_REMEMBERED)
        for slot in group.fsdp_params:
            slot.rigd_block = self

    @staticmethod
    def of(slots: list[Any]) -> "Block | None":
        return getattr(slots[0], "rigd_block", None) if slots else None

    def usual(self, name: str) -> int:
        return max((counts[name] for counts in self._earlier), default=0)

    def end_cycle(self) -> None:
        self._earlier.append(self.counts)
        self.counts = Counter()

    def candidates(self) -> list[Candidate[Part]]:
        """Returns what could be kept, with the traffic that it would save."""
        gathers, reductions = self.usual("gathers"), self.usual("reductions")
        saved_bytes = self.usual("reduced_bytes") * (1 - 1 / reductions) if reductions else 0
        return [
            *(
                Candidate[Part](part, part.size_bytes, (gathers - (not part.is_frozen)) * part.size_bytes)
                for part in self.weights
            ),
            Candidate[Part](self.sums, self.sums.size_bytes, saved_bytes),
        ]

    def begin_gather(self, rounds_weights: bool) -> list[Weights]:
        """Returns the weights that have to cross the link."""
        self.counts["gathers"] += 1
        self.is_rounded = any(part.is_rounded(rounds_weights) for part in self.weights)
        self.arriving = [part for part in self.weights if not part.is_up_to_date(rounds_weights)]
        for part in self.arriving:
            part.begin_gather(rounds_weights)
        return self.arriving

    def end_gather(self) -> list[Any]:
        """Returns the slots that the gather has brought."""
        parts, self.arriving = self.arriving, None
        for part in parts or ():
            part.end_gather()
        return self.group.fsdp_params if parts is None else gathered.slots_of(parts)

    def give_weights_back(self) -> None:
        self.arriving, self.is_rounded = None, False
        for part in self.weights:
            part.give_back()

    def match_precision(self, rounds_weights: bool) -> None:
        """Has FSDP gather the block again if it is still gathered in another precision than is needed."""
        rounds_weights &= not self.stays_exact
        needed = any(part.is_rounded(rounds_weights) for part in self.weights)
        if self.group.is_unsharded and self.is_rounded != needed:
            fsdpinternals.reshard(self.group)
