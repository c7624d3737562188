"""What rigd.train tells the patches: that it runs this process's training loop, and how far that has come."""

from typing import NamedTuple


class LoopStep(NamedTuple):
    number: int
    loss: float
    total: int | None
    is_total_given: bool  # False if `total` is only the end of the first epoch


_claimed = False
_latest: LoopStep | None = None


def claim_loop() -> None:
    """Has the patches leave accumulating to rigd.train."""
    global _claimed
    _claimed = True


def is_loop_claimed() -> bool:
    return _claimed


def publish_step(step: LoopStep) -> None:
    global _latest
    _latest = step


def latest_step() -> LoopStep | None:
    return _latest
