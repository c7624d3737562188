"""Follows an unedited script through its passes and steps, and hands each to whatever was asked for.

A step is the passes up to the script's call of its optimizers. Each patch calls torch's own function
itself, and everything around that call through `RankState.attempt`, so a fault of rigd's cannot skip or
repeat it.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from rigd.costmodel import methods
from rigd.runtime import jobfiles
from rigd.runtime.sync import internals
from rigd.runtime.unedited import failures, hooks, parallelism
from rigd.runtime.unedited.agreement import Agreement
from rigd.runtime.unedited.compressing import Compressing
from rigd.runtime.unedited.frameworks import Frameworks
from rigd.runtime.unedited.gradients import Gradients
from rigd.runtime.unedited.growing import Growing
from rigd.runtime.unedited.measure import StepLimit
from rigd.runtime.unedited.observer import Observer
from rigd.runtime.unedited.patching import patch
from rigd.runtime.unedited.placeholder import Placeholder
from rigd.runtime.unedited.profiling import Profiler
from rigd.runtime.unedited.state import ModelState, RankState


class Script:
    def __init__(self, brief: jobfiles.Brief) -> None:
        self.brief = brief
        self._rank = rank = RankState(brief)
        self._observer = Observer(rank)
        self._profiler = Profiler(rank)
        asked = methods.resolve(brief["compress"], brief["fast"])
        self._compressing = Compressing(rank, self._observer, asked) if asked else None
        is_sized = (brief["accumulate"] or brief["filled_accum"]) and rank.sizing.follows_noise
        self._growing = Growing(rank, self._observer) if is_sized or brief["measure"] else None
        self._step_limit = StepLimit(rank, self._observer)
        self._placeholder = Placeholder(rank)
        self._agreement = Agreement(rank, self._compressing.stand_down if self._compressing else lambda: None)
        self.frameworks = Frameworks(rank)
        self._numbers = itertools.count()
        self._overruled: Any = None  # the model whose sync is turned off during its forward pass
        self._stepped = False
        self._is_syncing = False  # DDP syncs in the running backward call.
        self._written_plans = rank.plan, rank.compression

        hooks.before_join(lambda *_: rank.attempt(self._observer.start))
        hooks.after_join(lambda: rank.attempt(rank.note_joined))
        hooks.after_step(lambda _: self._on_step())
        patch(DistributedDataParallel, "__init__", self._new_model)
        patch(DistributedDataParallel, internals.PRE_FORWARD, self._pre_forward)
        patch(DistributedDataParallel, internals.POST_FORWARD, self._post_forward)
        patch(Optimizer, internals.OPTIMIZER_SETUP, self._new_optimizer)
        patch(torch.autograd, "backward", self._backward)
        patch(torch.amp.GradScaler, "step", self._scaler_step)
        if self._compressing:
            patch(DistributedDataParallel, "register_comm_hook", self._register_hook)
        changes = brief["accumulate"] or brief["fix_sync"] or brief["fast"]
        growing = self._growing if is_sized else None
        self._gradients = Gradients(rank, self.frameworks, growing, self._on_step) if changes else None

    def _register_hook(self, register: Callable[..., None], model: Any, state: Any, hook: Any) -> None:
        assert self._compressing
        is_rigds = getattr(hook, "__module__", "").startswith("rigd.")
        if is_rigds or not self._compressing.take_scripts_hook(model, state, hook):
            register(model, state, hook)

    def _new_model(self, init: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
        init(model, *args, **kwargs)
        self._rank.attempt(self._add_model, model)

    def _add_model(self, model: Any) -> None:
        if missing := internals.find_missing_in(model):
            self._rank.give_up(missing)
            return
        named, ignored = model.module.named_parameters(), internals.ignored_names(model)
        synced = [each for name, each in named if each.requires_grad and name not in ignored]
        self._rank.models[model] = ModelState(next(self._numbers), synced)

    def _new_optimizer(self, init: Callable[..., None], optimizer: Optimizer) -> None:
        init(optimizer)
        self._rank.attempt(self._add_optimizer, optimizer)

    def _add_optimizer(self, optimizer: Optimizer) -> None:
        self._rank.optimizers[optimizer] = None
        if self._gradients:
            self._gradients.guard_step(type(optimizer))

    def _begin_pass(self) -> None:
        rank = self._rank
        if rank.parallelism is None:
            rank.parallelism = parallelism.classify(rank)
            self.frameworks.begin()
            if self._growing:
                self._growing.begin()
            if self._gradients:
                self._gradients.begin(rank.parallelism)
            if self._compressing:
                self._compressing.begin()
            self._observer.start()
        if self._stepped:
            self._stepped = False
            if self._gradients:
                self._gradients.end_scripts_step()
            rank.steps, rank.backwards, rank.bare_passes = rank.steps + 1, 0, 0
            for state in rank.models.values():
                state.passes = state.syncs = state.asked_syncs = 0
            if rank.steps == 2:
                parallelism.warn_of_waste(rank)
            self._profiler.next_step()
            if self._gradients:
                self._gradients.next_step()

    def _pre_forward(self, pre_forward: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        self._rank.attempt(self._before_forward, model, args, kwargs)
        return pre_forward(model, *args, **kwargs)

    def _before_forward(self, model: Any, args: Any, kwargs: Any) -> None:
        rank = self._rank
        self._restore_sync()  # A forward pass that failed has left it off.
        self._observer.alive()
        if not torch.is_grad_enabled() or rank.in_backward:
            return
        if model not in rank.models:  # It was copied or unpickled.
            self._add_model(model)
        self._begin_pass()
        if self._compressing:
            self._compressing.before_forward(model)
        state = rank.models[model]
        state.wanted_sync = syncs = internals.syncs_gradients(model)
        if syncs and self._gradients and not self._gradients.should_sync(model, args, kwargs):
            internals.set_gradient_sync(model, False)
            self._overruled, syncs = model, False
        state.will_sync = syncs or (state.will_sync and state.in_pass)
        state.in_pass = True
        self._observer.begin_pass()
        self._profiler.enter("forward")

    def _post_forward(self, post_forward: Callable[..., Any], model: Any, output: Any) -> Any:
        try:
            return post_forward(model, output)
        finally:
            self._rank.attempt(self._after_forward)

    def _after_forward(self) -> None:
        if self._overruled is not None and self._gradients:
            self._gradients.after_dropped_sync(self._overruled)
        self._restore_sync()
        self._profiler.leave()

    def _restore_sync(self) -> None:
        if self._overruled is not None:
            internals.set_gradient_sync(self._overruled, True)
            self._overruled = None

    def _backward(self, backward: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        rank = self._rank
        if rank.in_backward or rank.own_passes:  # Activation checkpointing nests backward calls.
            return backward(tensors, *args, **kwargs)
        options = dict(zip(("grad_tensors", "retain_graph", "create_graph"), args, strict=False)) | kwargs
        roots = rank.attempt(self._before_backward, tensors, options)
        rank.in_backward = True
        try:
            backward(tensors if roots is None else roots, *args, **kwargs)
        finally:
            rank.in_backward = False
            ended = rank.attempt(self._after_backward, options)
        # A rank that has run out of memory has to fail with its own error, and not wait for the others.
        for model in ended or ():
            if rank.models[model].wanted_sync and failures.changing_flags(self.brief):
                rank.attempt(self._agreement.check, model)
        for part in (self._growing, self._compressing) if self._is_syncing else ():
            if part:
                rank.attempt(part.after_sync)
        return None

    def _before_backward(self, tensors: Any, options: dict[str, Any]) -> Any:
        self._begin_pass()
        if self._gradients:
            tensors = self._gradients.before_backward(tensors, options)
        tensors = self.frameworks.accelerate.before_backward(tensors, options)
        synced = any(state.will_sync for state in self._rank.models.values())
        self._profiler.enter("backward and all-reduce" if synced else "backward")
        self._is_syncing = any(state.will_sync and state.in_pass for state in self._rank.models.values())
        for part in (self._compressing, self._growing) if self._is_syncing else ():
            if part:
                part.before_sync()
        self._observer.before_backward(tensors, synced)
        return tensors

    def _after_backward(self, options: dict[str, Any]) -> list[Any]:
        """Returns the models whose pass this call has ended."""
        rank = self._rank
        self._observer.after_backward()
        self._profiler.leave()
        rank.backwards += 1
        rank.bare_passes += options.get("grad_tensors") is None
        ended = {model: state for model, state in rank.models.items() if state.in_pass}
        for state in ended.values():
            state.in_pass = False
            state.passes += 1
            state.syncs += state.will_sync
        if self._gradients:
            self._gradients.after_backward()
        self.frameworks.after_backward()
        self._step_limit.after_backward()
        self._placeholder.after_backward()
        return list(ended)

    def _scaler_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def step_and_end(*args: Any, **kwargs: Any) -> Any:
            result = step(*args, **kwargs)
            # The step has ended even if the scaler met an overflow and left the optimizer out.
            self._on_step()
            return result

        if self._gradients:
            return self._gradients.scaler_step(step_and_end, *args, **kwargs)
        return step_and_end(*args, **kwargs)

    def _on_step(self) -> None:
        self._rank.attempt(self._end_step)

    def _end_step(self) -> None:
        rank = self._rank
        if rank.backwards and not self._stepped and not rank.in_backward:
            self._stepped = True
            if self._growing:
                self._growing.end_step()
            self._placeholder.end_step()
            self.frameworks.end_step()
            self._observer.end_step()
            self._step_limit.end_step()
            # A short job may end without its exit handlers.
            if (rank.plan, rank.compression) != self._written_plans:
                self._written_plans = rank.plan, rank.compression
                self._observer.write()
