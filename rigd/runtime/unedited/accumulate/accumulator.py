"""Makes k of an unedited script's optimizer steps into one.

Each loss is divided by k. In all but the last of the k steps the sync is skipped, and after each backward
pass the gradients are lifted off the parameters. So the script's own clipping, zeroing and stepping find
nothing to work on, and in the last step they find the whole sum. Each optimizer counts its own k steps.
"""

import sys
import traceback
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from rigd.base import text
from rigd.runtime.sync import internals
from rigd.runtime.sync.accumulation import AccumulationController
from rigd.runtime.unedited import process
from rigd.runtime.unedited.accumulate.dividing import Divider
from rigd.runtime.unedited.accumulate.exactness import ExactnessChecks
from rigd.runtime.unedited.accumulate.merging import MergePlanner
from rigd.runtime.unedited.accumulate.objection import Objection
from rigd.runtime.unedited.accumulate.owed import OwedSyncs
from rigd.runtime.unedited.accumulate.records import History, Phase, Record, Records
from rigd.runtime.unedited.events import Backward, Forward, Listener, Use
from rigd.runtime.unedited.rank import WAY_FORWARD, Rank
from rigd.runtime.unedited.training import Training, parameters_of


class Accumulator(Listener):
    def __init__(
        self,
        rank: Rank,
        training: Training,
        controller: AccumulationController,
        planner: MergePlanner,
        owed: OwedSyncs,
    ) -> None:
        self._rank = rank
        self._training = training
        self._controller = controller
        self._planner = planner
        self._owed = owed
        self._records = Records(training)
        self._divider = Divider()
        self.objection = Objection(rank, controller, self.turn_off)
        self.checks = ExactnessChecks(training, self.objection)
        # With several backward calls in a step the script may yet discard some, so those are summed apart.
        self._sums_apart = False
        self._has_read_none = False  # True if the script has read a withheld .grad since the last pass
        self._has_earlier_sums = False
        process.at_exit(self._finish)

    @property
    def k(self) -> int:
        return self._controller.accum

    @property
    def is_idle(self) -> bool:
        """While k is 1 and may yet grow, the checks run, so that a script that cannot be merged shows."""
        return self.k == 1 and (self.objection.is_raised or not self._controller.follows_noise)

    def _withholds(self, record: Record) -> bool:
        return record.skipped_steps < self.k - 1

    def _with_gradient(self) -> list[Record]:
        return [record for record in self._records if record.phase is Phase.HAS_GRADIENT]

    def skips(self, optimizer: Optimizer) -> bool:
        return self.k > 1 and any(map(self._withholds, self._records.of(parameters_of(optimizer))))

    def withholds_all(self, parameters: list[Tensor]) -> bool:
        """Returns True if these parameters, or with none given this step's, leave nothing to clip."""
        if self.k == 1:
            return False
        records = self._records.of(parameters) if parameters else self._with_gradient()
        withheld = {record.parameter for record in records if self._withholds(record)}
        if not withheld or any(each.grad is not None and each not in withheld for each in parameters):
            return False
        self._has_read_none = False
        return True

    def lifted_gradient(self, parameter: Tensor) -> tuple[Tensor, float] | None:
        """Returns the gradient that is withheld, with the factor that brings it to the script's own scale."""
        for record in self._records.of([parameter]):
            if record.lifted is not None:
                return record.lifted, self.k / (1 + record.includes_earlier * record.skipped_steps)
        return None

    def held_gradients(self, parameters: list[Tensor]) -> list[Tensor]:
        held = ((record.earlier_sum, record.lifted) for record in self._records.of(parameters))
        return [gradient for pair in held for gradient in pair if gradient is not None]

    def begin_step(self) -> None:
        stepped = [record for record in self._records if record.phase is Phase.STEPPED]
        for record in stepped:
            record.phase = Phase.IDLE
        if not self.is_idle:
            self.checks.begin_step([each for each in self._with_gradient() if each.has_stepped])
            self._store_gradients(stepped)
        if self.objection.is_agreed and (self.k > 1 or self._controller.follows_noise):
            self.turn_off()
        if not any(record.skipped_steps for record in self._records if record.has_stepped):
            self._planner.begin_batch()

    def _store_gradients(self, stepped: list[Record]) -> None:
        # Parameters that no optimizer holds follow their model, since the script may clip them with it.
        unheld = self._records.of(set(self._records.parameters()) - set(self._training.stepped_parameters()))
        for record in (*stepped, *unheld):
            record.phase = Phase.IDLE
            record.end_step()
        for record in stepped:
            record.skipped_steps = (record.skipped_steps + 1) % self.k
        self._has_earlier_sums = any(record.earlier_sum is not None for record in self._records)

    def skips_sync(self, forward: Forward) -> bool:
        self._records.update(self.k > 1)
        if self._planner.choose_before_sync(forward):
            self._begin_merging()
        if self.is_idle or self.checks.must_sync(forward.model) or self.k == 1:
            return False
        records = self._records.of(self._training.models[forward.model].parameters)
        return bool(records) and all(map(self._withholds, records))

    def _begin_merging(self) -> None:
        """Treats the passes that ran before k was known as if it had been."""
        for record in self._with_gradient() if self.k > 1 else ():
            if record.parameter.grad is not None:
                record.parameter.grad.div_(self.k)
            record.lift()

    def prepare_backward(self, backward: Backward) -> None:
        self._records.update(self.k > 1)
        if self._planner.choose_before_backward():
            self._begin_merging()
        if self.is_idle:
            return
        withheld = filter(self._withholds, self._records) if self.k > 1 else ()
        self.checks.before_backward(withheld, self._with_gradient())
        if self.k == 1 and not self._has_earlier_sums:
            return
        models = self._training.models.items()
        unsynced = {
            each for model, state in models if not self._owed.is_armed(model) for each in state.parameters
        }
        for record in self._records:
            is_due = not (self._withholds(record) or record.parameter in unsynced)
            record.put_back(earlier_too=is_due or not self._sums_apart)
        if self.k > 1:
            self._divider.divide(backward, set(self._records.parameters()), self.k)

    def after_backward(self, backward: Backward) -> None:
        self._divider.finish()
        self._has_read_none = False
        reached = self._records.of(backward.reached)
        for record in reached:
            record.phase = Phase.HAS_GRADIENT
        if self.is_idle:
            return
        for record in self._records if self.k > 1 or self._has_earlier_sums else ():
            if record.phase is not Phase.HAS_GRADIENT and record.includes_earlier:
                record.lift()  # This step has not added to its earlier sum, which is hidden again.
                record.end_step()
            elif record.phase is Phase.HAS_GRADIENT and self._withholds(record):
                record.lift()
            record.release()
            record.is_restored = False
        due = [record for record in reached if record.includes_earlier and not self._withholds(record)]
        self._owe_syncs(due, backward.synced)
        self.checks.after_backward(reached, self._with_gradient())

    def after_pass(self, backward: Backward) -> None:
        if backward.ends_synced_pass and self.k > 1 and not self._training.is_under_join:
            self.objection.poll(self._training.world())

    def _owe_syncs(self, records: list[Record], synced: set[Any]) -> None:
        parameters = {record.parameter for record in records}
        for model, state in self._training.models.items() if parameters else ():
            if model not in synced and not parameters.isdisjoint(state.parameters):
                self._owed.owe(model, self.objection.add_local_read)

    def before_gradient_use(self, parameters: list[Tensor], use: Use) -> None:
        """Puts back the sums that are due, where this step's last pass has not reached their parameters."""
        training, is_step = self._training, use == "step"
        if is_step and not self.is_idle:
            self.checks.before_update(parameters, is_skipping=self.k > 1)
        if self._planner.awaits_count and self._with_gradient() and not training.in_backward:
            self._planner.choose_before_use()
            self._begin_merging()
            for model in training.models if self.k > 1 else ():
                internals.set_buffer_sync(model, False)  # as after a pass under no_sync
        if self.k == 1 and not self._has_earlier_sums:
            return
        records = self._records.of(parameters)
        self._has_read_none |= not is_step and any(map(self._withholds, records))
        waiting = [each.parameter for each in records if not (self._withholds(each) or each.is_restored)]
        if not (waiting and self._has_earlier_sums):
            return
        related = self._related(waiting)
        # If none of them has a gradient, their part of the step is still to come.
        if is_step or any(record.phase is Phase.HAS_GRADIENT for record in related):
            due = [each for each in related if each.earlier_sum is not None and not self._withholds(each)]
            for record in due:
                record.put_back(earlier_too=True)
                record.release()
            for record in related:
                record.is_restored = True
            self._owe_syncs(due, set())
            self.checks.after_backward([], self._with_gradient())

    def _related(self, parameters: list[Tensor]) -> list[Record]:
        """Returns these with the others of their optimizers and models, which are synced together."""
        related = set(parameters)
        models = (state.parameters for state in self._training.models.values())
        for group in (*map(parameters_of, self._training.optimizers), *models):
            if not related.isdisjoint(group):
                related.update(group)
        return self._records.of(related)

    def before_zero_grad(self, parameters: list[Tensor]) -> None:
        records = [record for record in self._records.of(parameters) if record.phase is not Phase.STEPPED]
        unused = [record for record in records if record.phase is Phase.HAS_GRADIENT]
        mixed = [record for record in records if record.includes_earlier]
        for record in unused:
            record.phase, record.lifted = Phase.IDLE, None
        if self.is_idle or not (unused or mixed):
            return
        if any(record.phase is Phase.STEPPED for record in self._records):
            # Another optimizer had its turn, and these gradients are only a by-product.
            self.checks.note_turn(record for record in (*unused, *mixed) if record.has_stepped)
        else:
            self.checks.discard(is_separable=not mixed)

    def after_optimizer(self, optimizer: Optimizer, is_skipped: bool) -> None:
        records = self._records.of(parameters_of(optimizer))
        if not self.is_idle:
            self.checks.note_update([record.parameter for record in records], is_merging=self.k > 1)
        if not self._training.backwards or all(record.phase is Phase.STEPPED for record in records):
            return
        self._planner.count_step(self.objection)
        if not self.is_idle:
            self.checks.after_optimizer(records, is_skipped)
            self._sums_apart |= self._training.backwards > 1
        was_waiting = self._awaits_first_update
        for record in records:
            record.phase = Phase.STEPPED
            if record.history is not History.UPDATED:
                record.history = History.ONLY_SKIPPED if is_skipped else History.UPDATED
        if was_waiting != self._awaits_first_update and self._rank.sizing.fixed:
            cause = f"the model was never updated, since the script made fewer than k = {self.k} steps"
            self._rank.expect_update(None if was_waiting else f"{cause}. Give a smaller --accum.")

    @property
    def _awaits_first_update(self) -> bool:
        return self.k > 1 and any(record.history is History.ONLY_SKIPPED for record in self._records)

    def turn_off(self) -> None:
        """Goes back to the script's own steps. The gradients that are held count towards its next one."""
        k, held = self.k, []
        self._divider.finish()
        self._planner.turn_off()
        for record in self._records if k > 1 else ():
            record.put_back(earlier_too=True)
            if record.phase is Phase.HAS_GRADIENT and record.parameter.grad is not None:
                record.parameter.grad.mul_(k / (record.skipped_steps + 1))
            if record.phase is Phase.HAS_GRADIENT or record.includes_earlier:
                held.append(record)
            record.skipped_steps = 0
            record.end_step()
        self._has_earlier_sums = False
        self._owe_syncs(held, set())

    def _finish(self) -> None:
        if self.k == 1:
            return
        if hasattr(sys, "last_value"):
            if self._has_read_none and isinstance(sys.last_value, AttributeError | TypeError):
                frames = reversed(list(traceback.walk_tb(sys.last_value.__traceback__)))
                why = "the script uses .grad itself, which is None in all but the last of the k steps"
                way_forward = f"Skip parameters whose .grad is None. Or: {WAY_FORWARD}"
                if self._rank.sizing.fixed:
                    self._rank.stop(process.with_location(why, frames), way_forward)
        elif self._training.backwards and not any(record.has_stepped for record in self._records):
            self.checks.never_stepped()
        else:
            unused = ((each.skipped_steps + (each.phase is Phase.STEPPED)) % self.k for each in self._records)
            if left := max(unused, default=0):
                steps = text.counted(left, "step")
                self._rank.say(f"The script's last {steps} did not fill k = {self.k}, and went unused.")
