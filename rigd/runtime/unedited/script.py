"""Patches torch to follow an unedited script, keeps `Training` up to date, and sends the events.

Each patch calls torch's own function itself, and everything around that call through `Rank.attempt`, so a
fault of rigd's cannot skip or repeat it.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from rigd.runtime import jobfiles
from rigd.runtime.sync import internals, torchutil
from rigd.runtime.unedited import failures, hooks
from rigd.runtime.unedited.events import Backward, Events, Forward, Listener
from rigd.runtime.unedited.listeners import Parts
from rigd.runtime.unedited.patching import patch
from rigd.runtime.unedited.rank import Rank
from rigd.runtime.unedited.training import Cycle, Training

GIVING_UP_PATIENCE_S = 10


class Script:
    def __init__(self, brief: jobfiles.Brief) -> None:
        self.brief = brief
        self._rank = rank = Rank(brief, self._give_up)
        self._training = Training()
        self._cycle = Cycle(self._training)
        self._events = Events()
        self.parts = Parts(rank, self._training, self._events, self._on_optimizer)
        self._has_begun = self._has_stepped = False
        self._overruled: Any = None  # the model whose sync is turned off during its forward call
        self._forward_syncs: dict[int, bool] = {}  # by the id of a model that is in a pass's forward call
        self._backward_call: Backward | None = None
        self._hosts_passes = False  # True while a hook of a backward call runs passes of its own

        hooks.before_join(lambda *_: rank.attempt(self.parts.reporter.start))
        hooks.after_join(lambda: rank.attempt(rank.note_joined))
        hooks.after_join(lambda: rank.attempt(self.parts.reporter.introduce))
        hooks.after_step(self._on_optimizer)
        patch(DistributedDataParallel, "__init__", self._new_model)
        patch(DistributedDataParallel, internals.PRE_FORWARD, self._pre_forward)
        patch(DistributedDataParallel, internals.POST_FORWARD, self._post_forward)
        patch(Optimizer, internals.OPTIMIZER_SETUP, self._new_optimizer)
        patch(torch.autograd, "backward", self._backward)
        patch(torch.amp.GradScaler, "step", self._scaler_step)

    def _new_model(self, init: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
        init(model, *args, **kwargs)
        self._rank.attempt(self._add_model, model)

    def _add_model(self, model: Any) -> None:
        if missing := internals.find_missing_in(model):
            self._rank.give_up(missing)
        else:
            self._training.add_model(model)

    def _new_optimizer(self, init: Callable[..., None], optimizer: Optimizer) -> None:
        init(optimizer)
        self._rank.attempt(self._add_optimizer, optimizer)

    def _add_optimizer(self, optimizer: Optimizer) -> None:
        self._training.optimizers[optimizer] = None
        if self.parts.guard:
            self.parts.guard.guard_step(type(optimizer))

    def _begin_pass(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._events.subscribe(self.parts.make_listeners())
        if self._has_stepped:
            self._has_stepped = False
            self._training.begin_step()
            self._events.send(Listener.begin_step)

    def _pre_forward(self, pre_forward: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        self._restore_sync()  # A forward call that failed has left it off.
        self._rank.attempt(self._before_forward, Forward(model, args, kwargs))
        return pre_forward(model, *args, **kwargs)

    def _before_forward(self, forward: Forward) -> None:
        model, send = forward.model, self._events.send
        self._forward_syncs.pop(id(model), None)
        self.parts.reporter.note_progress()
        if not torch.is_grad_enabled() or (self._backward_call and not self._pause_backward()):
            return
        if model not in self._training.models:  # It was copied or unpickled.
            self._add_model(model)
        self._begin_pass()
        send(Listener.before_forward, forward)
        wanted = internals.syncs_gradients(model)
        asked = wanted and not send(Listener.skips_sync, forward)
        self._forward_syncs[id(model)] = syncs = asked and not send(Listener.defers_sync, forward)
        if wanted and not syncs:
            internals.set_gradient_sync(model, False)
            self._overruled = model
        self._training.begin_forward(model, wanted, asked, syncs)

    def _pause_backward(self) -> bool:
        """Handles a forward call inside a backward call. Returns True if it begins a pass of its own.

        Within a model's pass, it is activation checkpointing. Otherwise a hook of the loss runs the passes,
        as cached losses do, and the outer call is reported in parts: before those passes and after each.
        """
        if any(state.in_pass for state in self._training.models.values()):
            return False
        self._after_backward()
        self._hosts_passes = True
        return True

    def _post_forward(self, post_forward: Callable[..., Any], model: Any, output: Any) -> Any:
        try:
            return post_forward(model, output)
        finally:
            self._restore_sync()
            if (syncs := self._forward_syncs.pop(id(model), None)) is not None:
                self._rank.attempt(self._events.send, Listener.after_forward, model, syncs)

    def _restore_sync(self) -> None:
        if self._overruled is not None:
            internals.set_gradient_sync(self._overruled, True)
            self._overruled = None

    def _backward(self, backward: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        rank = self._rank
        if self._backward_call or rank.in_own_pass:  # Activation checkpointing nests backward calls.
            return backward(tensors, *args, **kwargs)
        options = dict(zip(("grad_tensors", "retain_graph", "create_graph"), args, strict=False)) | kwargs
        is_hosted = self._hosts_passes
        call = rank.attempt(self._before_backward, tensors, options)
        try:
            backward(call.tensors if call else tensors, *args, **kwargs)
        finally:
            self._hosts_passes = is_hosted
            call = rank.attempt(self._after_backward)
        # A rank that has run out of memory has to fail with its own error, and not wait for the others.
        if call:
            rank.attempt(self._after_pass, call)
        if is_hosted:
            rank.attempt(self._before_backward, (), {"grad_tensors": ()})
        return None

    def _before_backward(self, tensors: Any, options: dict[str, Any]) -> Backward:
        self._begin_pass()
        syncing = [state for state in self._training.models.values() if state.will_sync]
        call = Backward(tensors, options, bool(syncing), any(state.in_pass for state in syncing))
        if isinstance(tensors, torch.Tensor) and tensors.numel() == 1 and options.get("grad_tensors") is None:
            call.loss = tensors
        self._events.send(Listener.prepare_backward, call)
        self._events.send(Listener.before_backward, call)
        self._backward_call = call
        self._training.begin_backward()
        return call

    def _after_backward(self) -> Backward | None:
        call, self._backward_call = self._backward_call, None
        if call:
            call.ended = self._training.end_backward(call.options.get("grad_tensors") is None)
            self._events.send(Listener.after_backward, call)
        return call

    def _after_pass(self, call: Backward) -> None:
        self._events.send(Listener.after_pass, call)
        if call.ends_synced_pass and not self._training.optimizers:  # The script updates its weights itself.
            self._end_step()
            self._events.send(Listener.end_cycle, False)

    def _scaler_step(
        self, step: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        def step_and_end(*args: Any, **kwargs: Any) -> Any:
            result = step(*args, **kwargs)
            self._on_optimizer(optimizer)  # It counts even if the scaler met an overflow and left it out.
            return result

        if self.parts.guard:
            return self.parts.guard.scaler_step(step_and_end, scaler, optimizer, *args, **kwargs)
        return step_and_end(scaler, optimizer, *args, **kwargs)

    def _on_optimizer(self, optimizer: Optimizer) -> None:
        self._rank.attempt(self._count_optimizer, optimizer)

    def _count_optimizer(self, optimizer: Optimizer) -> None:
        # An inner optimizer, as ZeroRedundancyOptimizer's, can hold other parameters on each rank.
        if not self._training.backwards or self._training.in_backward or internals.is_in_inner_step():
            return
        if ends_step := not self._has_stepped:
            self._end_step()
        if self._cycle.count(optimizer, ends_step):
            self._events.send(Listener.end_cycle, self._cycle.begin_next())

    def _end_step(self) -> None:
        self._has_stepped = True
        self._events.send(Listener.end_step)

    def _give_up(self, why: str) -> None:
        """Lets the script go on as it would alone. If rigd runs collectives, all ranks have to give up."""
        others_would_wait = self.parts.runs_collectives and not self._all_give_up()
        failures.give_up(self.brief, why, others_would_wait)
        with suppress(Exception):
            self._events.send(Listener.turn_off)

    def _all_give_up(self) -> bool:
        with suppress(Exception):
            return torchutil.wait_for_ranks("rigd-given-up", self._rank.size, GIVING_UP_PATIENCE_S)
        return False
