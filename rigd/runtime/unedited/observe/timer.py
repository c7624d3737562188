"""Times a script's iterations on the card's own stream. It waits for the card only when asked to."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from rigd.costmodel import iterations
from rigd.costmodel.iterations import Iteration
from rigd.runtime.sync import internals, torchutil
from rigd.runtime.sync.torchutil import Mark, World
from rigd.runtime.sync.traffic import Reading, TrafficMeter
from rigd.runtime.unedited.events import Backward, Forward, Listener
from rigd.runtime.unedited.rank import Rank
from rigd.runtime.unedited.training import Training

WARM_UP_CYCLES = 2  # The first compiles and tunes kernels, and DDP regroups its buckets in the second.
ITERATIONS_KEPT = 200
MOST_BACKWARD_CALLS = 10_000  # in one iteration, for a script that never steps


@dataclass
class _TimedBackward:
    start: Mark
    computed: Mark = None  # in a call that syncs: when only the all-reduces were left
    end: Mark = None


@dataclass
class _Running:
    """An iteration whose times the card may not have reached yet."""

    start: Mark
    end: Mark = None
    backwards: list[_TimedBackward] = field(default_factory=list)
    passes: Counter[int | None] = field(default_factory=Counter)  # by the model's number
    cycles: int = 0
    asked_bytes: int = 0
    synced_bytes: int = 0
    needed_bytes: int = 0  # with one sync for each model in each step
    reading: Reading | None = None


class IterationTimer(Listener):
    """An iteration is one cycle of the script, or k of them if --accum merges its steps."""

    def __init__(self, rank: Rank, training: Training, merged_steps: Callable[[], int]) -> None:
        self.count = 0  # iterations so far
        self.has_just_ended = False  # True if the latest cycle has ended an iteration
        self.on_iteration: Callable[[Iteration], None] = lambda _: None
        self.meter: TrafficMeter | None = None  # for a script without DDP
        self._rank = rank
        self._training = training
        self._merged_steps = merged_steps
        self._world: World | None = None
        self._current: _Running | None = None
        self._backward: tuple[_TimedBackward, list[Any]] | None = None  # the running call, and its hooks
        self._pending: deque[_Running] = deque()
        self._recent: deque[Iteration] = deque(maxlen=ITERATIONS_KEPT)
        self._is_outdated = False  # The recent times are of another setting, and go once there are new ones.
        self._warm_cycles = 0

    def typical(self) -> Iteration | None:
        return iterations.typical(recent) if (recent := list(self._recent)) else None

    def wait(self) -> None:
        """Waits until the card has finished every iteration that has ended."""
        if self._world and self._pending:
            self._world.wait_for(self._pending[-1].end)
        self.collect()

    def wait_for_typical(self, fewest: int, most: int) -> Iteration | None:
        self.wait()
        if self._is_outdated or len(self._recent) < fewest:
            return None
        return iterations.typical(list(self._recent)[-most:])

    def restart(self) -> None:
        """Begins the next iteration now, and sets the earlier ones aside. Call it between two iterations."""
        self._pending.clear()
        self._is_outdated = True
        if self.meter:
            self.meter.take()
        if self._world:
            self._current = _Running(self._world.mark())

    def before_forward(self, forward: Forward) -> None:
        self._begin()

    def _begin(self) -> None:
        self._world = self._world or self._training.world()
        if self._current is None and not torchutil.is_capturing():
            self._current = _Running(self._world.mark())

    def before_backward(self, backward: Backward) -> None:
        """DDP waits for its all-reduces in a final callback, and one that is queued earlier runs first."""
        self._begin()
        if not ((world := self._world) and self._current) or torchutil.is_capturing():
            return
        if self.meter:
            self.meter.begin_backward(is_first_in_step=not self._training.backwards)
        timed, attempt = _TimedBackward(world.mark()), self._rank.attempt

        def mark_computed() -> None:
            if timed.end is None:  # A call that hosts passes of its own has been reported as ended by now.
                timed.computed = world.mark()

        def on_first_gradient(_: object) -> None:
            attempt(internals.at_end_of_backward, lambda: attempt(mark_computed))

        roots = torchutil.tensors_in(backward.tensors, 1) if backward.syncs else []
        roots = [root for root in roots if root.requires_grad][:1]
        self._backward = timed, [root.register_hook(on_first_gradient) for root in roots]

    def after_backward(self, backward: Backward) -> None:
        if not (self._backward and self._world and self._current):
            return
        (timed, hooks), self._backward = self._backward, None
        for hook in hooks:
            hook.remove()
        timed.end = self._world.mark()
        if len(self._current.backwards) < MOST_BACKWARD_CALLS:
            self._current.backwards.append(timed)

    def end_step(self) -> None:
        if not (current := self._current):
            return
        active = [state for state in self._training.models.values() if state.passes]
        if not active:
            current.passes[None] += self._training.passes
        for state in active:
            current.passes[state.number] += state.passes
            current.asked_bytes += state.size_bytes * state.asked_syncs
            if state.asked_syncs:  # If all of them were deferred, one is made up for before the step.
                current.synced_bytes += state.size_bytes * max(state.syncs, 1)
                current.needed_bytes += state.size_bytes

    def end_cycle(self, is_new: bool) -> None:
        self.has_just_ended = False
        if not (self._world and (current := self._current)) or torchutil.is_capturing():
            return
        self._warm_cycles = 1 if is_new else self._warm_cycles + 1
        current.cycles += 1
        if current.cycles < self._merged_steps():
            return
        current.end, current.reading = self._world.mark(), self.meter.take() if self.meter else None
        self._current, self.has_just_ended = _Running(current.end), True
        self.count += 1
        if self._warm_cycles - current.cycles >= WARM_UP_CYCLES:
            self._pending.append(current)
        self.collect()

    def collect(self) -> None:
        """Takes in the iterations that the card has finished."""
        while self._world and self._pending and self._world.has_passed(self._pending[0].end):
            iteration = _summarize(self._pending.popleft(), self._world)
            # The script's k may change at any time, unlike its way to sync.
            if self._is_outdated or (
                self._recent and self._recent[-1].merged_steps != iteration.merged_steps
            ):
                self._recent, self._is_outdated = deque(maxlen=ITERATIONS_KEPT), False
            self._recent.append(iteration)
            self.on_iteration(iteration)


def _summarize(done: _Running, world: World) -> Iteration:
    iteration = Iteration(
        seconds=world.seconds(done.start, done.end),
        backward_s=sum(world.seconds(each.start, each.computed or each.end) for each in done.backwards),
        waited_s=sum(world.seconds(each.computed, each.end) for each in done.backwards if each.computed),
        passes=max(done.passes.values(), default=0) or 1,
        syncs=round(done.synced_bytes / done.needed_bytes) if done.needed_bytes else 0,
        merged_steps=done.cycles,
        asked_bytes=done.asked_bytes,
        synced_bytes=done.synced_bytes,
    )
    if not done.reading:
        return iteration
    traffic = done.reading.traffic
    return replace(
        iteration,
        waited_s=min(done.reading.busy_s(world, done.start), iteration.seconds),
        syncs=traffic.reducing_passes,
        asked_bytes=done.reading.asked_bytes,
        synced_bytes=round(traffic.sent_bytes),
        traffic=traffic,
    )
