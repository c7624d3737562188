"""The public face of rigd.train."""

import atexit
import math
import os
import signal
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from rigd.costmodel.accum import parse_accum
from rigd.costmodel.batchplan import Plan, Sizing
from rigd.costmodel.growth import Growth
from rigd.errors import BadInput
from rigd.runtime.sync import ownership
from rigd.train import checkpoint, settings
from rigd.train.batches import Feed, uneven_deal
from rigd.train.objective import LossFunction, Objective
from rigd.train.planner import Planner
from rigd.train.progress import FORMAT, READABLE_FORMATS, Progress
from rigd.train.window import accumulate
from rigd.train.world import failing, join


@dataclass(frozen=True)
class Step:
    """An optimizer step whose gradients are ready. Its figures cover all ranks, and are the same on each."""

    number: int  # from 1, and on through epochs and resumes
    epoch: int  # from 0
    loss: float  # the mean over the step's items
    items: float
    samples: int | None
    ends_epoch: bool


class Loop:
    """Runs the forward and backward passes of a training loop, on one device or on many.

    `loss_fn(batch)` calls the model and returns the batch's mean loss. Where batches differ in how much
    they hold (tokens, say), it returns `(mean loss, items)`. The model is moved to this rank's device,
    and so is each batch. `total_steps` or `epochs` tells rigd how long the run will be, for the time left.
    Neither ends the loop.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFunction,
        *,
        accum: int | str = "auto",
        global_batch: int | None = None,
        micro_batch: int | None = None,
        max_accum: int | None = None,
        efficiency: float | None = None,
        compress: str | None = None,
        scaler: Any = None,
        find_unused_parameters: bool = False,
        total_steps: int | None = None,
        epochs: int | None = None,
    ) -> None:
        asked = Sizing(parse_accum(str(accum)), global_batch, micro_batch, max_accum, efficiency)
        self._sizing, compress = settings.sizing(asked), settings.compression(compress)
        ownership.claim_loop()
        self._world = join()
        self._objective = Objective(model, loss_fn, self._world, scaler, find_unused_parameters)
        self._progress = Progress(seed=int(self._world.gather([torch.initial_seed() % 2**52])[0][0]))
        self._feed: Feed | None = None
        self._total_steps, self._epochs = total_steps, epochs
        self._in_epoch = False
        self._planner = Planner(self._objective, self._world, self._sizing, compress)
        self._on_stop: Callable[[], object] | None = None
        self._stop_asked = False
        atexit.register(self.close)

    @property
    def device(self) -> torch.device:
        return self._world.device

    @property
    def rank(self) -> int:
        return self._world.rank

    @property
    def world_size(self) -> int:
        return self._world.size

    @property
    def is_main(self) -> bool:
        return self._world.rank == 0

    @property
    def step(self) -> int:
        """Counts the steps that have been handed out so far."""
        return self._progress.step

    @property
    def epoch(self) -> int:
        """Counts the epochs that have been finished so far."""
        return self._progress.epoch

    @property
    def plan(self) -> Plan | None:
        """Gives `accum`, `global_batch`, `efficiency`, `step_s` and `reasons`, from the first step on."""
        return self._planner.reporter.plan if self._planner.reporter else None

    @property
    def ddp(self) -> DistributedDataParallel | None:
        """Gives the DDP model, or None in a single process. Register any hook before the first step."""
        return self._objective.ddp

    def print(self, *values: object, **options: Any) -> None:
        """Prints on rank 0 only."""
        if self.is_main:
            print(*values, **options)

    def steps(self, batches: Iterable[Any], *, sharded: bool = False) -> Iterator[Step]:
        """Goes through one epoch, and yields whenever the optimizer should step.

        `batches` is the whole data as a single GPU would see it, unless `sharded` says that each rank was
        given its own. After a `break` or a resume, it goes on where it stopped.
        """
        feed = self._open(batches, sharded)
        progress, planner = self._progress, self._planner
        if self._in_epoch and planner.reporter is None:
            planner.begin(progress, feed)
        while self._in_epoch:
            planner.before_step(progress, feed)
            assert progress.window
            own = feed.deal.share(progress.position, progress.position + progress.window, self.rank)
            expected_items = planner.items_per_batch * progress.window
            window = accumulate(
                self._objective,
                feed,
                self._world,
                own,
                expected_items,
                lambda: self._stop_asked,
                planner.meter,
            )
            planner.after_step(progress, window)

            # The step is counted before the yield, so that a checkpoint taken in the loop's body is right.
            step = Step(
                progress.step + 1, progress.epoch, window.loss, window.items, window.samples, not window.more
            )
            progress.step += 1
            progress.position += progress.window
            self._publish(step, feed)
            if step.ends_epoch:
                self._end_epoch(feed)
            yield step
            if window.stop:
                self._stop()

    def on_stop(self, callback: Callable[[], object]) -> None:
        """On SIGTERM, finishes the step in hand, calls this on every rank and exits with code 143."""
        self._on_stop = callback
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_stop_asked", True))

    def save(self, path: str | os.PathLike[str], **parts: Any) -> None:
        """Writes the model, this loop and anything else with a state_dict(). Only rank 0 does that."""
        if self.is_main:
            checkpoint.write(path, {name: part.state_dict() for name, part in self._parts(parts).items()})

    def load(self, path: str | os.PathLike[str], **parts: Any) -> bool:
        """Restores on every rank what `save` wrote. Returns False if there is no such file yet."""
        found = self._world.gather([os.path.exists(path)])[0]
        if any(found):
            checkpoint.restore(path, self._parts(parts))
        return any(found)

    def state_dict(self) -> dict[str, Any]:
        """Returns the step, the place in the data and the batch that k gives, for your own checkpoints."""
        return {"format": FORMAT, **asdict(self._progress)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("format") not in READABLE_FORMATS:
            raise BadInput("this is not the state of a Loop, or it is from a newer rigd.", "Check the file.")
        saved = {key: value for key, value in state.items() if key not in ("format", "growth")}
        self._progress = Progress(**saved, growth=Growth(**state["growth"]) if state.get("growth") else None)
        self._feed, self._in_epoch = None, False
        self._planner.reset()

    def close(self) -> None:
        """Prints the measured speed beside the predicted, and lets go of the model. It is called at exit."""
        atexit.unregister(self.close)
        self._planner.close(has_failed=failing())

    def _publish(self, step: Step, feed: Feed) -> None:
        progress, total = self._progress, self._total_steps
        later_epochs, batches = (self._epochs or 1) - progress.epoch - 1, feed.batches_per_epoch
        if not total and batches and progress.window and later_epochs >= 0:
            left = math.ceil(max(0, batches - progress.position) / progress.window)
            total = step.number + left + later_epochs * math.ceil(batches / progress.window)
        is_given = bool(self._total_steps or self._epochs)
        ownership.publish_step(ownership.LoopStep(step.number, step.loss, total and int(total), is_given))

    def _parts(self, extra: dict[str, Any]) -> dict[str, Any]:
        return {"model": self._objective.model, "loop": self, **extra}

    def _open(self, batches: Iterable[Any], sharded: bool) -> Feed:
        progress = self._progress
        if self._feed is None or self._feed.source is not batches:
            if self._feed and self._in_epoch:
                self._end_epoch(self._feed)
            resuming, self._feed = self._feed is None, Feed(batches, self._world, sharded)
            if self._planner.shares and self._feed.can_be_dealt:
                self._feed.deal = uneven_deal(self._planner.shares, 0)
            if resuming:
                progress.recount(self._stated_micro_batch(self._feed))
                if self._feed.generator and progress.sampler_state is not None:
                    self._feed.generator.set_state(progress.sampler_state.cpu())
        feed = self._feed
        if not self._in_epoch:
            progress.sampler_state = feed.sampler_state()
            self._in_epoch = feed.begin(progress.seed, progress.epoch, progress.position)
            if not self._in_epoch:
                if progress.position == 0:
                    raise BadInput(
                        "there are no batches.", "Check the data; a generator lasts for one epoch only."
                    )
                self._end_epoch(feed)  # The data has shrunk since the checkpoint.
        return feed

    def _end_epoch(self, feed: Feed) -> None:
        self._in_epoch = False
        self._progress.next_epoch()
        self._progress.sampler_state = feed.sampler_state()

    def _stated_micro_batch(self, feed: Feed) -> int | None:
        stated = self._sizing.micro_batch
        if stated and feed.batch_size and stated != feed.batch_size:
            raise BadInput(
                f"the micro-batch was given as {stated}, but the loader's batch_size is {feed.batch_size}.",
                "Make them agree; rigd.train.micro_batch() lets the loader follow --micro-batch.",
            )
        return stated or feed.batch_size

    def _stop(self) -> None:
        if self._on_stop:
            self._on_stop()
        self._world.barrier()  # A rank that left early would get rank 0 killed while it saves.
        raise SystemExit(128 + signal.SIGTERM)
