"""Chooses how gradients are synced by timing the script's real iterations, and measures the gain.

The tuner times a few iterations without any change, then with redundant syncs dropped, and then with each
method that could still be the best. It keeps the gentlest setting that is about as fast as any.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

from torch import Tensor

from rigd.costmodel import fast, iterations, methods
from rigd.costmodel.batchplan import Plan
from rigd.costmodel.fast import PLAIN, Setting, Syncing
from rigd.costmodel.iterations import Gain, Iteration, Tally
from rigd.costmodel.methods import Compress
from rigd.costmodel.steptime import AS_FAST, Timing
from rigd.runtime.sync.adapter import Adapter
from rigd.runtime.sync.torchutil import World

A = TypeVar("A", bound=Adapter, covariant=True)
Say = Callable[[str], None]


class Tuner(Generic[A]):
    """Chooses its adapter's setting. Only `record` and the properties may be used by one rank alone."""

    def __init__(self, asked: Compress, is_fast: bool, say: Say, make_adapter: Callable[[Say], A]) -> None:
        """`make_adapter` gets the function through which the adapter speaks."""
        self.syncing: Syncing | None = None  # set once the all-reduce has been timed by itself
        self.is_tuning = True
        self._asked = asked
        self._named = asked if asked in methods.SENT_BYTES else None
        # A method that is named without --fast runs in every step and through NCCL, so it is reproducible.
        self._may_choose = methods.may_use_host_buffer(asked, is_fast)
        self._say = say
        self._reasons: list[str] = []
        self._could_drop_syncs = False
        self._tallies: defaultdict[Setting, Tally] = defaultdict(Tally)
        self._timed: dict[Setting, Iteration] = {}  # the times that the ranks have agreed on
        self.adapter = make_adapter(self._explain)

    @property
    def setting(self) -> Setting:
        return self.adapter.setting

    @property
    def plan(self) -> Plan:
        """Returns the method, the reasons for it, and the step that was timed with it."""
        setting, kept_bytes = self.setting, self.adapter.kept_bytes
        plan = Plan(
            reasons=tuple(self._reasons), rounds_weights=setting.rounds_weights, kept_bytes=kept_bytes
        )
        if timed := None if self.is_tuning else self._timed.get(setting):
            plan = replace(plan, step_s=timed.seconds, efficiency=1 - timed.waited_s / timed.seconds)
        is_named = self._named and self.is_tuning and self.adapter.has_models
        method = self._named if is_named else setting.method
        return plan.with_method(method, self.adapter.uses_host_buffer)

    @property
    def gain(self) -> Gain | None:
        setting, tallies = self.setting, dict(self._tallies)  # The reporting thread asks too.
        if self.is_tuning or PLAIN not in self._timed or not tallies.get(setting, Tally()).count:
            return None
        if setting == PLAIN:
            return Gain(self._timed[PLAIN].seconds, self._timed[PLAIN].seconds)
        share = self.syncing.sent_share(setting.method) if self.syncing else 1
        return iterations.measure_gain(tallies[PLAIN], tallies[setting], share)

    @property
    def awaits_gain(self) -> bool:
        return self.is_tuning and self._may_choose

    def add_models(self, models: Mapping[Any, Sequence[Tensor]]) -> None:
        """Takes on new models, each with the parameters that DDP syncs. A named method applies at once."""
        if [model for model, parameters in models.items() if self.adapter.add(model, parameters)]:
            self.syncing = None
            if self.setting.method:
                self._prepare()
                self.adapter.use(self.setting)

    def predict(self, timing: Timing, accum: float = 1) -> Timing:
        """Returns a trial's timing with the method that is likely to be chosen, for a k that is set once."""
        if not self.adapter.has_models:
            return timing
        if self._named or fast.is_worth_compressing(timing.step_s(accum), timing.exposed_s):
            syncing = self._prepare()
            timing = replace(timing, host_share=syncing.host_share, allows_int4=syncing.allows_int4)
        return fast.compressed(timing, self._asked, accum)[0]

    def with_setting(self, plain: Timing) -> Timing:
        """Returns a trial's timing with the method in force, whose codec takes what its iterations show."""
        method = self.setting.method
        if not (method and self.syncing):
            return plain
        timing = replace(plain, host_share=self.syncing.host_share, allows_int4=self.syncing.allows_int4)
        if timed := self._timed.get(self.setting):
            timing = fast.with_codec_time(timing, method, timed.waited_s)
        return timing.with_method(method)

    def record(self, iteration: Iteration) -> None:
        self._tallies[self.setting].add(iteration)

    def review(self, world: World, can_drop_syncs: bool = False) -> bool:
        """Moves on once the setting has been timed. Returns True if the next iteration has another one."""
        before = self.setting
        if can_drop_syncs != self._could_drop_syncs and self._timed:
            self.restart()
        elif self.is_tuning and self._tallies[before].count:
            tally = self._tallies[before]
            if all(world.gather([tally.is_conclusive])[0]):
                self._timed[before] = agree(world, iterations.median(tally.samples))
                self.adapter.use(self._choose_next(can_drop_syncs))
        self._could_drop_syncs = can_drop_syncs
        return self.setting != before

    def restart(self) -> None:
        """Times everything again, for a script whose iterations have changed."""
        self._tallies, self._timed, self.is_tuning = defaultdict(Tally), {}, True
        self.adapter.use(Setting(self._named))

    def turn_off(self, why: str | None = None) -> None:
        """Goes back to torch's own collectives. No gain is claimed for such a run."""
        self._timed, self.is_tuning = {}, False
        self.adapter.use(PLAIN)
        if why:
            self._explain(why)

    def _choose_next(self, can_drop_syncs: bool) -> Setting:
        """Returns the next setting to time, or settles on the best one and returns that."""
        base = Setting(self._named if self.adapter.has_models else None)
        if base not in self._timed:
            return base
        if self._may_choose and PLAIN not in self._timed:
            return PLAIN
        if can_drop_syncs and self._could_gain(base):
            dropping = replace(base, drops_syncs=True)
            if dropping not in self._timed:
                return dropping
            base = dropping if self._timed[dropping].seconds * AS_FAST < self._timed[base].seconds else base
        chosen = fast.choose(self._best_steps_s(base), unchanged=base)
        if chosen in self._timed:
            self._settle(chosen)
        return chosen

    def _could_gain(self, setting: Setting) -> bool:
        return fast.is_worth_compressing(self._timed[setting].seconds, self._timed[setting].waited_s)

    def _best_steps_s(self, base: Setting) -> dict[Setting, float]:
        """Returns each setting's time as measured or, if it has not run, as if its codec took no time.

        So a setting is timed only if it could be chosen, and is never chosen without having been timed.
        """
        steps_s = {base: self._timed[base].seconds}
        if self._may_choose and self.adapter.has_models and self._could_gain(base):
            steps_s |= self.adapter.predict(base, self._timed[base], self._prepare())
        return {each: self._timed[each].seconds if each in self._timed else steps_s[each] for each in steps_s}

    def _prepare(self) -> Syncing:
        """Times the all-reduce by itself, and chooses the transport."""
        if self.syncing is None:
            self.syncing = self.adapter.prepare(self._may_choose)
        return self.syncing

    def _settle(self, chosen: Setting) -> None:
        self.is_tuning = False
        if not self._timed[chosen].traffic:
            self.adapter.syncs_in_a_step = max(self._timed[chosen].syncs, 1)
        if not self.adapter.has_models:
            return
        steps_s = {
            setting: timed.seconds
            for setting, timed in self._timed.items()
            if setting.drops_syncs == chosen.drops_syncs
        }
        timed = self._timed[chosen]
        if len(steps_s) > 1 or chosen.method:
            evidence = f"An iteration took {fast.list_times(steps_s)}."
        else:
            evidence = fast.describe_wait(timed.seconds, timed.waited_s)
        uses_host_buffer = bool(chosen.method and self.adapter.uses_host_buffer)
        self._explain(f"{fast.explain_choice(self._asked, chosen, uses_host_buffer)} {evidence}")
        if not chosen.drops_syncs and any(setting.drops_syncs for setting in self._timed):
            self._explain(self.adapter.DROPPING_DID_NOT_PAY)

    def _explain(self, line: str) -> None:
        if line not in self._reasons:
            self._reasons.append(line)
            self._say(line)


def agree(world: World, own: Iteration) -> Iteration:
    """Returns the whole job's iteration: the work of the slowest rank, and the shortest wait of any."""
    working_s, backwards_s, waits_s, passes, syncs = world.gather(
        [max(own.seconds - own.waited_s, 1e-9), own.backward_s, own.waited_s, own.passes, own.syncs]
    )
    slowest = working_s.index(max(working_s))
    return replace(
        own,
        seconds=working_s[slowest] + min(waits_s),
        backward_s=backwards_s[slowest],
        waited_s=min(waits_s),
        passes=round(passes[slowest]),
        syncs=round(syncs[slowest]),
    )
