"""Chooses how gradients are synced by timing the script's real iterations, and measures the gain.

The tuner times a few iterations without any change, then with redundant syncs dropped, and then with each
method that could still be the best. It keeps the gentlest setting that is about as fast as any.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from rigd.costmodel import fast, iterations, methods
from rigd.costmodel.batchplan import Plan
from rigd.costmodel.fast import Syncing
from rigd.costmodel.iterations import Gain, Iteration, Tally
from rigd.costmodel.methods import Compress, Method
from rigd.costmodel.steptime import Timing
from rigd.runtime.sync.ddp import DdpAdapter
from rigd.runtime.sync.torchutil import World


@dataclass(frozen=True)
class Setting:
    method: Method | None = None
    drops_syncs: bool = False


PLAIN = Setting()


class Tuner:
    """Owns the setting in force. Only `record` and the properties may be used by one rank alone."""

    def __init__(
        self,
        asked: Compress,
        is_fast: bool,
        say: Callable[[str], None],
        find_optimizers: Callable[[], Iterable[Optimizer]],
    ) -> None:
        self.adapter = DdpAdapter(asked, self._explain, find_optimizers)
        self.syncing: Syncing | None = None  # set once the all-reduce has been timed by itself
        self.is_tuning = True
        self._asked = asked
        self._named = asked if asked in methods.SENT_BYTES else None
        # A method that is named without --fast runs in every step and through NCCL, so it is reproducible.
        self._may_choose = methods.may_use_host_buffer(asked, is_fast)
        self._say = say
        self._reasons: list[str] = []
        self._drops_syncs = self._could_drop_syncs = False
        self._tallies: defaultdict[Setting, Tally] = defaultdict(Tally)
        self._timed: dict[Setting, Iteration] = {}  # the times that the ranks have agreed on

    @property
    def setting(self) -> Setting:
        return Setting(self.adapter.method, self._drops_syncs)

    @property
    def plan(self) -> Plan:
        """Returns the method, the reasons for it, and the step that was timed with it."""
        plan = Plan(reasons=tuple(self._reasons))
        if timed := None if self.is_tuning else self._timed.get(self.setting):
            plan = replace(plan, step_s=timed.seconds, efficiency=1 - timed.waited_s / timed.seconds)
        is_named = self._named and self.is_tuning and self.adapter.has_models
        method = self._named if is_named else self.adapter.method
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
        """Takes on new DDP models, each with its synced parameters. A named method applies at once."""
        if [model for model, parameters in models.items() if self.adapter.add(model, parameters)]:
            self.syncing = None
            if self.adapter.method:
                self._prepare()
                self.adapter.use(self.adapter.method)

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
        method = self.adapter.method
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
                self._use(self._choose_next(can_drop_syncs))
        self._could_drop_syncs = can_drop_syncs
        return self.setting != before

    def restart(self) -> None:
        """Times everything again, for a script whose iterations have changed."""
        self._tallies, self._timed, self.is_tuning = defaultdict(Tally), {}, True
        self._use(Setting(self._named))

    def turn_off(self, why: str | None = None) -> None:
        """Goes back to DDP's own all-reduce. No gain is claimed for such a run."""
        self._timed, self.is_tuning = {}, False
        self._use(PLAIN)
        if why:
            self._explain(why)

    def _use(self, setting: Setting) -> None:
        self._drops_syncs = setting.drops_syncs
        self.adapter.use(setting.method)

    def _choose_next(self, can_drop_syncs: bool) -> Setting:
        """Returns the next setting to time, or settles on the best one and returns that."""
        first = self._named if self.adapter.has_models else None
        exact_options = [Setting(first), *([Setting(first, drops_syncs=True)] if can_drop_syncs else [])]
        for setting in (*exact_options, *([PLAIN] if self._may_choose else [])):
            if setting not in self._timed:
                return setting
        base = min(exact_options, key=lambda setting: self._timed[setting].seconds)
        steps_s = {first: self._timed[base].seconds} if self._named else self._best_steps_s(base)
        chosen = replace(base, method=fast.choose(steps_s))
        if chosen in self._timed:
            self._settle(chosen)
        return chosen

    def _best_steps_s(self, base: Setting) -> dict[Method | None, float]:
        """Returns each method's time as measured or, if it has not run, as if its codec took no time.

        So a method is timed only if it could be chosen, and is never chosen without having been timed.
        """
        timed = self._timed[base]
        if not (self.adapter.has_models and fast.is_worth_compressing(timed.seconds, timed.waited_s)):
            return {None: timed.seconds}
        syncing, syncs = self._prepare(), max(timed.syncs, 1)
        link = syncing.observed(timed, None, syncs)
        return {
            method: self._timed[setting].seconds
            if (setting := replace(base, method=method)) in self._timed
            else syncs * (link.micro_s + link.with_method(method).link_exposed_s)
            for method in (None, *self.adapter.candidates(syncing))
        }

    def _prepare(self) -> Syncing:
        """Times the all-reduce by itself, and chooses the transport."""
        if self.syncing is None:
            self.syncing = self.adapter.prepare(self._may_choose)
        return self.syncing

    def _settle(self, chosen: Setting) -> None:
        self.is_tuning = False
        self.adapter.syncs_in_a_step = max(self._timed[chosen].syncs, 1)
        if not self.adapter.has_models:
            return
        steps_s = {
            setting.method: timed.seconds
            for setting, timed in self._timed.items()
            if setting.drops_syncs == chosen.drops_syncs
        }
        timed = self._timed[chosen]
        if len(steps_s) > 1 or chosen.method:
            evidence = f"An iteration took {fast.list_times(steps_s)}."
        else:
            evidence = fast.describe_wait(timed.seconds, timed.waited_s)
        uses_host_buffer = bool(chosen.method and self.adapter.uses_host_buffer)
        self._explain(f"{fast.explain_choice(self._asked, chosen.method, uses_host_buffer)} {evidence}")
        if self._could_drop_syncs and not chosen.drops_syncs:
            self._explain("The script keeps its redundant syncs, since it ran no faster without them.")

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
