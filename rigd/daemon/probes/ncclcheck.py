"""Remembers with whose torch NCCL has been tried since a card was lost. Each torch brings its own NCCL."""

from collections.abc import Collection, Iterable

from rigd.model.jobs import Order


def _torch_of(order: Order) -> tuple[int, str] | None:
    """Returns the user and the Python of a job that may need NCCL."""
    is_alone = order.want.count == 1 or len(order.want.uuids) == 1 or order.want.no_cards
    return (order.caller.uid, order.request.python) if order.request.python and not is_alone else None


class NcclChecks:
    def __init__(self) -> None:
        self.has_passed = False  # It has with some torch, so the host as a whole is sound.
        self._after: set[str] = set()
        self._failures: dict[tuple[int, str] | None, str | None] = {}

    def follow(self, lost: Collection[str]) -> None:
        """Starts afresh when other cards are lost than before."""
        if set(lost) != self._after:
            self._after, self._failures, self.has_passed = set(lost), {}, False

    def first_untried(self, waiting: Iterable[Order]) -> Order | None:
        untried = (order for order in waiting if (torch := _torch_of(order)) and torch not in self._failures)
        return next(untried, None) if self._after else None

    def note(self, order: Order | None, failure: str | None) -> None:
        if order:
            self._failures[_torch_of(order)] = failure

    def has_failed(self, order: Order) -> bool:
        return bool(self._failures and self._failures.get(_torch_of(order)))
