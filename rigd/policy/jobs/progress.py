"""From what each rank has reported to the job's step, loss and time left."""

import math

from rigd.model.jobs import Progress
from rigd.policy.jobs.observation import Observations

_NAN_WARNING = "The loss became NaN at step"


def summarise(ranks: Observations) -> Progress:
    """Often only one rank has the progress bar, or the loss, so each figure comes from those that have it."""
    reported = [each.progress for _, each in sorted(ranks.items()) if each.progress]
    if not reported:
        return Progress()
    lead = next((each for each in reported if each.total), reported[0])
    # Only the rank with the bar knows how many steps an earlier run has made.
    nan_steps = [
        each.nan_step - each.earlier_steps + lead.earlier_steps for each in reported if each.nan_step
    ]
    losses = [each.loss for each in reported if each.loss is not None]
    loss = sum(each / len(losses) for each in losses)
    return Progress(
        step=lead.step,
        total=lead.total,
        total_source=lead.total_source,
        loss=float(f"{loss:.7g}") if losses and not nan_steps and math.isfinite(loss) else None,
        eta_s=round((lead.total - lead.step) * lead.step_s, 1) if lead.total and lead.step_s else None,
        nan_step=min(nan_steps, default=None),
    )


def nan_warning(nan_step: int) -> str:
    return (
        f"{_NAN_WARNING} {nan_step:,}. Resume from an earlier checkpoint, with a lower learning rate or "
        "gradient clipping, or look at that step's batch."
    )


def is_nan_warning(line: str) -> bool:
    return line.startswith(_NAN_WARNING)
