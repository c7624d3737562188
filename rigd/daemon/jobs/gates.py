"""What waiting jobs still wait for with --after. Jobs that follow the same ones share one gate."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Collection

from rigd.base import text
from rigd.model.jobs import JobState


class Gate:
    def __init__(self) -> None:
        self.pending: set[int] = set()  # These jobs have not succeeded yet.
        self.failed: set[int] = set()  # These, among them, have ended otherwise.
        self._reason: str | None = None

    @property
    def reason(self) -> str:
        self._reason = self._reason or f"waiting for {text.numbered('job', self.pending)} to succeed"
        return self._reason

    def take(self, job_id: int, state: JobState) -> None:
        has_ended = state not in ("queued", "held", "running")
        if (state == "succeeded") == (job_id in self.pending):
            self.pending ^= {job_id}
            self._reason = None
        (self.failed.add if has_ended and state != "succeeded" else self.failed.discard)(job_id)


class Gates:
    """A gate lasts as long as an open job holds it."""

    def __init__(self, state_of: Callable[[int], JobState]) -> None:
        self._state_of = state_of
        self._gates: weakref.WeakValueDictionary[tuple[int, ...], Gate] = weakref.WeakValueDictionary()
        self._of_job: defaultdict[int, weakref.WeakSet[Gate]] = defaultdict(weakref.WeakSet)

    def gate_for(self, after: tuple[int, ...]) -> Gate | None:
        if not after or (gate := self._gates.get(after)):
            return self._gates.get(after)
        self._gates[after] = gate = Gate()
        for job_id in after:
            gate.take(job_id, self._state_of(job_id))
            self._of_job[job_id].add(gate)
        return gate

    def follow(self, job_id: int, state: JobState) -> None:
        for gate in self._of_job.get(job_id, ()):
            gate.take(job_id, state)

    def awaited(self) -> Collection[int]:
        for job_id in [job_id for job_id, gates in self._of_job.items() if not gates]:
            del self._of_job[job_id]
        return self._of_job.keys()
