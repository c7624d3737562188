"""What --accum knows of each parameter, with the gradients that it keeps out of the script's sight."""

import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto

from torch import Tensor

from rigd.runtime.unedited.training import Training, parameters_of


class Phase(Enum):
    """Where a parameter stands in the script's current step."""

    IDLE = auto()
    HAS_GRADIENT = auto()  # A pass has reached it, and its optimizer has not been called since.
    STEPPED = auto()  # Its optimizer has been called, and may have been skipped.


class History(Enum):
    NEVER_STEPPED = auto()
    ONLY_SKIPPED = auto()
    UPDATED = auto()


@dataclass(eq=False)
class Record:
    parameter: Tensor
    phase: Phase = Phase.IDLE
    history: History = History.NEVER_STEPPED
    skipped_steps: int = 0  # since its last update
    earlier_sum: Tensor | None = None  # over the skipped steps
    lifted: Tensor | None = None  # this step's gradient, while it is off the parameter
    includes_earlier: bool = False  # True once the earlier sum is a part of this step's gradient
    is_restored: bool = False  # True if what is due has been put back since the last pass
    _put_back: Tensor | None = None

    @property
    def has_stepped(self) -> bool:
        return self.history is not History.NEVER_STEPPED

    def lift(self) -> None:
        if (gradient := self.parameter.grad) is not None:
            # A gradient from torch may lie in a CUDA graph's memory or in DDP's bucket, and the next pass
            # overwrites those.
            self.lifted = gradient if self._put_back is gradient else gradient.clone()
            self.parameter.grad = None
        self._put_back = None

    def put_back(self, earlier_too: bool) -> None:
        gradients, self.lifted = [self.lifted], None
        if earlier_too and self.earlier_sum is not None:
            gradients.append(self.earlier_sum)
            self.earlier_sum, self.includes_earlier = None, True
        for gradient in gradients:
            if gradient is not None and self.parameter.grad is None:
                self.parameter.grad = self._put_back = gradient
            elif gradient is not None:
                self.parameter.grad.add_(gradient)  # type: ignore[union-attr]

    def release(self) -> None:
        """Drops the reference to a gradient that stays on the parameter, so that zero_grad frees it."""
        self._put_back = None

    def end_step(self) -> None:
        """Adds the lifted gradient to the earlier sum."""
        gradient, earlier = self.lifted, self.earlier_sum
        self.lifted, self._put_back, self.includes_earlier = None, None, False
        if gradient is not None:
            self.earlier_sum = gradient if earlier is None else earlier.add_(gradient)


class Records:
    """One record for each parameter of an optimizer, or of a DDP model that an optimizer trains."""

    def __init__(self, training: Training) -> None:
        self._training = training
        self._records: dict[Tensor, Record] = {}
        self._updated_at: tuple[int, ...] = ()
        self._listed: list[Tensor] = []

    def __iter__(self) -> Iterator[Record]:
        return iter(self._records.values())

    def of(self, parameters: Iterable[Tensor]) -> list[Record]:
        return [record for record in map(self._records.get, parameters) if record]

    def parameters(self) -> Iterable[Tensor]:
        return self._records.keys()

    def update(self, is_merging: bool) -> None:
        """Adds new parameters and drops those that are gone.

        A parameter that has not stepped yet keeps pace with the others of its optimizer or its model.
        """
        training = self._training
        if (moment := (training.steps, len(training.optimizers), len(training.models))) == self._updated_at:
            return
        before, self._listed = self._listed, [*training.stepped_parameters(), *training.synced_parameters()]
        self._updated_at = moment
        if (
            not is_merging
            and len(before) == len(self._listed)
            and all(map(operator.is_, before, self._listed))
        ):
            return
        stepped, known = set(training.stepped_parameters()), self._records
        models = [state.parameters for state in training.models.values()]
        self._records = {}
        for group in (
            *map(parameters_of, training.optimizers),
            *(m for m in models if not stepped.isdisjoint(m)),
        ):
            records = [self._records.get(each) or known.get(each) or Record(each) for each in group]
            pace = next((record.skipped_steps for record in records if record.has_stepped), None)
            for record in records:
                if not record.has_stepped and (pace is not None or record.parameter not in self._records):
                    record.skipped_steps = pace or 0
                self._records[record.parameter] = record
