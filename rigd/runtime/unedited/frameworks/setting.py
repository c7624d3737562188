"""Gives k to a framework through its own setting, and counts what comes of it.

A framework plans its steps before the model has run, so its k is set once: as the user asks, or by an earlier
run of the script. With neither, it keeps its own.
"""

import json
import multiprocessing
import os
from dataclasses import asdict, dataclass, replace

from rigd.base import text
from rigd.costmodel.batchplan import Choice
from rigd.runtime.sync import torchutil
from rigd.runtime.sync.accumulation import AccumulationController
from rigd.runtime.unedited import sizing
from rigd.runtime.unedited.events import Backward, Listener
from rigd.runtime.unedited.rank import Rank
from rigd.runtime.unedited.sizing import Announcer
from rigd.runtime.unedited.training import COUNTED_STEPS, Training

# Lightning's ddp_spawn hands its ranks a Trainer that was made in their parent.
_SETTING_VARIABLE = "RIGD_FRAMEWORK_SETTING"


@dataclass(frozen=True)
class Setting:
    framework: str
    own_accum: int  # what the script had set
    accum: int | None = None  # None where the script keeps its own
    why: str = ""  # for that k, or for keeping the script's
    note: str = ""


class FrameworkSetting(Listener):
    """Owns the knowledge of which framework runs the loop, and what it has been told."""

    def __init__(
        self, rank: Rank, training: Training, controller: AccumulationController, announcer: Announcer
    ) -> None:
        self._rank = rank
        self._training = training
        self._controller = controller
        self._announcer = announcer
        self._setting: Setting | None = None
        self._passes = 0

    @property
    def current(self) -> Setting | None:
        if self._setting is None and multiprocessing.parent_process() and _SETTING_VARIABLE in os.environ:
            self._setting = Setting(**json.loads(os.environ[_SETTING_VARIABLE]))
        return self._setting

    def choose(self, framework: str, own_accum: int, ranks: int, is_sharded: bool, note: str) -> int | None:
        """Returns the k to set, or None to leave the script's own."""
        rank, setting = self._rank, Setting(framework, own_accum)
        if rank.brief["accumulate"] and is_sharded:
            setting = replace(setting, why=f"the script has {framework} shard its model")
        elif rank.brief["accumulate"] and (choice := sizing.choose(rank, ranks, 1, None)):
            if not rank.sizing.fixed and choice.accum < own_accum:
                choice = Choice(own_accum, "the script's own, which is enough")
            setting = Setting(framework, own_accum, round(choice.accum), choice.why, note)
        elif rank.brief["accumulate"]:
            why = f"{framework} needs it before it starts, and no earlier run has measured this command"
            setting = replace(setting, why=why, note=rank.brief["how_to_size"])
        self._replace(setting)
        return setting.accum

    def decline(self, why: str, way_forward: str) -> None:
        """Stops a job that asks for a k which the framework cannot take. `auto` leaves the script's own."""
        setting = self.current
        if not (setting and self._rank.brief["accumulate"]) or setting.accum == setting.own_accum:
            return
        if self._rank.sizing.fixed:
            self._rank.stop(why, way_forward, what="--accum cannot apply")
        self._replace(Setting(setting.framework, setting.own_accum, why=why))

    def withdraw(self) -> None:
        """Hands the loop to the accumulator, as one that the framework does not drive."""
        self._replace(None)

    def _replace(self, setting: Setting | None) -> None:
        self._setting = setting
        os.environ.pop(_SETTING_VARIABLE, None)
        if setting and self._rank.brief["accumulate"]:
            os.environ[_SETTING_VARIABLE] = json.dumps(asdict(setting))

    def begin(self) -> None:
        """Hands k to the controller at the first pass, for the learning rate to follow it."""
        rank, setting = self._rank, self.current
        assert setting
        if setting.accum is None:
            if setting.why:
                self._announcer.keep_batch(setting.why, *filter(None, [setting.note]))
            return
        if (scale := rank.brief["noise_scale"]) and rank.sizing.follows_noise and not rank.brief["kept_gain"]:
            self._controller.set_once_for_noise(setting.accum, setting.own_accum, rank.size, scale)
        else:
            self._controller.set_once(setting.accum, rank.brief["kept_gain"] or 1)
        if setting.accum != setting.own_accum:
            cause = (
                f"the model was never updated, since the script made fewer than k = {setting.accum} passes"
            )
            rank.expect_update(f"{cause}. Give a smaller --accum.")

    def after_backward(self, backward: Backward) -> None:
        setting = self._setting
        if setting and setting.own_accum == 1 < (setting.accum or 1) and self._training.backwards == 1:
            torchutil.keep_gradients(self._training.parameters())

    def end_step(self) -> None:
        """Announces the batch by what DDP really did in the first steps."""
        rank, training, setting = self._rank, self._training, self._setting
        if not (setting and setting.accum) or training.steps >= COUNTED_STEPS:
            return
        rank.expect_update(None)
        was_set = f"{setting.framework} was set to k = {setting.accum}"
        if training.passes > self._passes:
            self._passes = passes = training.passes
            made = text.counted(passes, "pass", "passes")
            counted = f"{was_set}. Counted in a step: {made}, and {training.syncs} of them synced."
            choice = (
                Choice(setting.accum, setting.why)
                if passes >= setting.accum
                else Choice(passes, "as counted")
            )
            notes = [setting.note] if setting.note and setting.accum != setting.own_accum else []
            self._announcer.announce(choice, 1, None, setting.own_accum, counted, *notes)
        if training.steps == COUNTED_STEPS - 1 and self._passes < setting.accum and rank.sizing.global_batch:
            why = f"{was_set}, and made only {self._passes} in a step"
            rank.stop(why, "An epoch needs at least k batches for each card.", "the batch cannot be met")


def describe_max_steps(max_steps: int) -> str:
    return f"Its max_steps of {max_steps:,} stays, so it reads more data instead." if max_steps > 0 else ""
