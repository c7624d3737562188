"""Stands between a script and its gradients, for --accum, --fix-sync and --fast.

They leave a parameter's .grad other than the script expects it for a while. So every way to use it comes by
here first: reading it, clipping, unscaling, stepping and zeroing. Each sends an event, and then makes up for
any sync that is owed.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad
from torch.optim import Optimizer

from rigd.runtime.sync import internals
from rigd.runtime.unedited.accumulate.accumulator import Accumulator
from rigd.runtime.unedited.accumulate.owed import OwedSyncs
from rigd.runtime.unedited.accumulate.reads import GradientReads
from rigd.runtime.unedited.events import Backward, Events, Listener, Use
from rigd.runtime.unedited.patching import patch
from rigd.runtime.unedited.rank import Rank
from rigd.runtime.unedited.training import Training, parameters_of

_GRAD: Any = Tensor.grad


class Ledger(Protocol):
    """Knows of syncs that have been put off. It is asked even after rigd has given up."""

    def settle(self, parameters: list[Tensor], use: Use) -> None: ...

    def before_zero_grad(self, parameters: list[Tensor]) -> None: ...


class GradientGuard(Listener):
    """Its patches are in place from the import of torch, and do nothing until `watch` is called."""

    def __init__(
        self,
        rank: Rank,
        training: Training,
        events: Events,
        on_skipped_optimizer: Callable[[Optimizer], None],
        may_merge: Callable[[], bool],
    ) -> None:
        self.owed = OwedSyncs(rank, training)
        self._ledger: Ledger = self.owed
        self._rank = rank
        self._training = training
        self._events = events
        self._on_skipped_optimizer = on_skipped_optimizer
        self._may_merge = may_merge
        self._accumulator: Accumulator | None = None
        self._reads: GradientReads | None = None
        self._versions: dict[Tensor, tuple[Tensor | None, int]] = {}  # before the running backward call
        self._guarded: set[type] = set()
        self._scalers: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()  # their ids
        self._used_scalers: set[int] = set()  # those that have unscaled or stepped since their last update
        self._last_norm: Tensor | None = None
        self._scaled: tuple[int, Tensor] | None = None  # the id of a scaler's last result, and its loss
        self._is_watching = self._in_step = self._in_closure = False

        patch(Optimizer, "zero_grad", self._zero)
        patch(nn.Module, "zero_grad", self._zero)
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            patch(clip_grad, name, self._clip, nn.utils)
        if hasattr(nn.utils, "get_total_norm"):  # torch has these two since 2.6.
            patch(nn.utils, "clip_grads_with_norm_", self._clip)
            patch(nn.utils, "get_total_norm", self._total_norm)
        patch(torch.amp.GradScaler, "scale", self._scale)
        patch(torch.amp.GradScaler, "unscale_", self._unscale)
        patch(torch.amp.GradScaler, "update", self._update_scale)

    def guard_step(self, kind: type) -> None:
        if kind not in self._guarded:
            self._guarded.add(kind)
            patch(kind, "step", self._step)

    def watch(self, accumulator: Accumulator | None = None) -> None:
        if accumulator:
            self._accumulator = accumulator
            self._reads = None if self._rank.sizing.fixed else GradientReads(self._rank.brief, accumulator)
        self._is_watching = True
        nn.Parameter.grad = property(self._read, self._write, self._write)  # type: ignore[assignment]

    def watch_sharded(self, ledger: Ledger) -> None:
        """A sharded parameter is a DTensor, and no instance of Parameter."""
        from torch.distributed.tensor import DTensor

        self._ledger, self._is_watching = ledger, True
        DTensor.grad = property(self._read, self._write, self._write)  # type: ignore[assignment]

    def after_forward(self, model: Any, syncs: bool) -> None:
        self.owed.after_forward(model, syncs)

    def before_backward(self, backward: Backward) -> None:
        if self._is_watching and self._ledger is self.owed:
            self._versions = {parameter: _version(parameter) for parameter in self._training.parameters()}

    def after_backward(self, backward: Backward) -> None:
        before, self._versions = self._versions, {}
        for parameter, (gradient, version) in before.items():
            now, now_version = _version(parameter)
            if now is not gradient or now_version != version:
                backward.reached.add(parameter)
        backward.synced = self.owed.after_backward(backward.reached)

    def _read(self, parameter: nn.Parameter) -> Any:
        if self._is_watching and not _is_internal(reader := sys._getframe(1)):
            self._use([parameter], "read")
            if self._reads and not _module_of(reader).startswith("torch."):
                stand_in = self._rank.attempt(self._reads.stand_in, parameter, reader)
                if stand_in is not None:
                    return stand_in
        return _GRAD.__get__(parameter)

    def _write(self, parameter: nn.Parameter, gradient: Tensor | None = None) -> None:
        if self._is_watching and not _is_internal(sys._getframe(1)):
            if gradient is None:
                self._clear([parameter])
            else:
                if self._reads and self._accumulator and not self._accumulator.is_idle:
                    self._accumulator.objection.add("the script sets .grad itself")
                self._use([parameter], "read")
        _GRAD.__set__(parameter, gradient)

    def _use(self, parameters: list[Tensor], use: Use) -> None:
        """Restores accumulated gradients, and runs any deferred all-reduce, before the script uses them."""
        if self._is_watching and not self._rank.in_own_pass:
            self._rank.attempt(self._events.send, Listener.before_gradient_use, parameters, use)
            self._ledger.settle(parameters, "step" if self._in_closure else use)

    def _clear(self, parameters: list[Tensor]) -> None:
        if self._is_watching and not self._rank.in_own_pass:
            self._rank.attempt(self._events.send, Listener.before_zero_grad, parameters)
            self._ledger.before_zero_grad(parameters)

    def _unwatched(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs a call whose gradients have been readied all at once, which is quicker than one by one."""
        if not self._is_watching:
            return call(*args, **kwargs)
        self._is_watching = False
        try:
            return call(*args, **kwargs)
        finally:
            self._is_watching = True

    def _zero(self, zero: Callable[..., None], owner: Any, *args: Any, **kwargs: Any) -> None:
        if self._is_watching:
            self._clear(parameters_of(owner) if isinstance(owner, Optimizer) else list(owner.parameters()))
        self._unwatched(zero, owner, *args, **kwargs)

    def _clip(self, clip: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Clips, or in a step that is skipped returns the last real norm."""
        if not self._is_watching:
            return clip(*args, **kwargs)
        given = args[0] if args else kwargs.pop("parameters")
        tensors = [given] if isinstance(given, Tensor) else list(given)
        self._use(tensors, "clip")
        if self._accumulator and self._accumulator.withholds_all(tensors):
            return self._copy_last_norm()
        result = self._unwatched(clip, tensors, *args[1:], **kwargs)
        if self._accumulator and isinstance(result, Tensor):
            self._last_norm = result.detach().clone()
        return result

    def _total_norm(self, norm_of: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        """Returns the last real norm for gradients that are all withheld, and so None."""
        if not self._accumulator:
            return norm_of(tensors, *args, **kwargs)
        tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        if all(each is None for each in tensors) and self._accumulator.withholds_all([]):
            return self._copy_last_norm()
        norm = norm_of(tensors, *args, **kwargs)
        if not any(isinstance(each, nn.Parameter) for each in tensors):
            self._last_norm = norm.detach().clone()
        return norm

    def _copy_last_norm(self) -> Tensor:
        if self._last_norm is None:
            return torch.zeros((), device=self._training.world().device)
        return self._last_norm.clone()

    def _skips(self, optimizer: Optimizer) -> bool:
        """Readies the optimizer's gradients, and returns True if this step is merged into a later one."""
        if not self._is_watching:
            return False
        self._use(parameters_of(optimizer), "step")
        return bool(self._accumulator and self._accumulator.skips(optimizer))

    def _step(self, step: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if self._in_step:  # One optimizer may step another inside it.
            return step(optimizer, *args, **kwargs)
        closure, loss = args[0] if args else kwargs.get("closure"), None
        if callable(closure) and self._may_merge() and _calls_closure_once(optimizer):
            with torch.enable_grad():
                loss = closure()
            args, kwargs, closure = (), {}, None
        if not callable(closure) and self._skips(optimizer):
            self._after_optimizer(optimizer)
            self._on_skipped_optimizer(optimizer)
            return loss
        self._in_step, self._in_closure = True, callable(closure)
        try:
            # A closure makes passes of its own, and their gradients have yet to be readied.
            run = step if self._in_closure else functools.partial(self._unwatched, step)
            result = run(optimizer, *args, **kwargs)
        finally:
            self._in_step = self._in_closure = False
        self._after_optimizer(optimizer)
        return result if loss is None else loss

    def prepare_backward(self, backward: Backward) -> None:
        if self._scaled:
            backward.loss = self._scaled[1] if id(backward.loss) == self._scaled[0] else None
        if self._in_closure and self._accumulator and not self._accumulator.is_idle:
            self._accumulator.checks.closure()

    def _after_optimizer(self, optimizer: Optimizer) -> None:
        if self._is_watching:
            is_skipped = bool(self._accumulator and self._accumulator.skips(optimizer))
            self._rank.attempt(self._events.send, Listener.after_optimizer, optimizer, is_skipped)

    def _scale(self, scale: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        """Remembers the loss before scaling, since the scale changes as the run goes on."""
        scaled = scale(scaler, outputs)
        if self._reads and scaler.is_enabled() and isinstance(outputs, Tensor) and outputs.requires_grad:
            self._scaled = id(scaled), outputs.detach()
        return scaled

    def _unscale(self, unscale: Callable[..., None], scaler: Any, optimizer: Optimizer) -> None:
        if not self._skips(optimizer):
            self._used_scalers.add(id(scaler))
            self._unwatched(unscale, scaler, optimizer)

    def scaler_step(
        self, step: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Runs GradScaler.step, for Script's patch on it, unless this step is merged into a later one."""
        if not scaler.is_enabled():
            return step(scaler, optimizer, *args, **kwargs)
        self._scalers[optimizer] = id(scaler)
        if self._skips(optimizer):
            return optimizer.step(*args, **kwargs)  # It does nothing, but a scheduler wants to see it called.
        self._used_scalers.add(id(scaler))
        result = step(scaler, optimizer, *args, **kwargs)
        self._after_optimizer(optimizer)  # It counts even if the scaler met an overflow and did not call it.
        return result

    def _update_scale(self, update: Callable[..., None], scaler: Any, *args: Any, **kwargs: Any) -> None:
        """Also rescales the sums of an optimizer that still accumulates when another changes the scale."""
        was_used = id(scaler) in self._used_scalers
        self._used_scalers.discard(id(scaler))
        if not (self._accumulator and scaler.is_enabled()):
            update(scaler, *args, **kwargs)
        elif was_used:
            optimizers = (optimizer for optimizer, its in self._scalers.items() if its == id(scaler))
            held = self._accumulator.held_gradients([p for each in optimizers for p in parameters_of(each)])
            before = scaler.scale(torch.ones((), device=held[0].device)) if held else None
            update(scaler, *args, **kwargs)
            if before is not None:
                ratio = scaler.scale(torch.ones_like(before)) / before
                for gradient in held:
                    gradient.mul_(ratio)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_internal(caller: FrameType) -> bool:
    """Returns True for rigd, FSDP and the compiler, which reads .grad of every parameter it meets."""
    return _module_of(caller).startswith(("rigd.", "torch._", "torch.distributed.fsdp."))


def _version(parameter: Tensor) -> tuple[Tensor | None, int]:
    """Returns what changes whenever a gradient is replaced or added to."""
    gradient = internals.gradient_of(parameter)
    return gradient, 0 if gradient is None else internals.version(gradient)


def _calls_closure_once(optimizer: Optimizer) -> bool:
    is_torchs = type(optimizer).__module__.startswith("torch.optim.")
    return is_torchs and not isinstance(optimizer, torch.optim.LBFGS)
