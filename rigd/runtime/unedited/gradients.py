"""Stands between a script and its gradients, for --accum and --fix-sync.

Both leave a parameter's .grad other than the script expects it for a while. So every way to use it comes by
here first: reading it, clipping, unscaling, stepping and zeroing.
"""

import dis
import functools
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad
from torch.optim import Optimizer

from rigd.runtime import jobfiles
from rigd.runtime.sync import internals
from rigd.runtime.unedited import parallelism
from rigd.runtime.unedited.accumulate import Accumulator
from rigd.runtime.unedited.fixsync import SyncFixer
from rigd.runtime.unedited.frameworks import Frameworks
from rigd.runtime.unedited.growing import Growing
from rigd.runtime.unedited.owed import OwedSyncs
from rigd.runtime.unedited.patching import patch
from rigd.runtime.unedited.state import RankState, parameters_of

_GRAD: Any = Tensor.grad


class Gradients:
    def __init__(
        self, rank: RankState, frameworks: Frameworks, growing: Growing | None, end_step: Callable[[], None]
    ) -> None:
        self._rank = rank
        self._growing = growing
        self._readers: set[tuple[CodeType, int]] = set()
        self._allows_for_none = False
        self._frameworks = frameworks
        self._end_step = end_step
        self._owed = OwedSyncs(rank)
        self._accumulator: Accumulator | None = None
        self._fixer: SyncFixer | None = None
        self._before: dict[Tensor, tuple[Tensor | None, int]] = {}
        self._guarded: set[type] = set()
        self._used_scalers: set[int] = set()  # They have unscaled or stepped since their last update.
        self._norm: Tensor | None = None
        self._watching = self._in_step = self._had_closure = False

        patch(Optimizer, "zero_grad", self._zero)
        patch(nn.Module, "zero_grad", self._zero)
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            patch(clip_grad, name, self._clip, nn.utils)
        if hasattr(nn.utils, "get_total_norm"):  # torch has these two since 2.6.
            patch(nn.utils, "clip_grads_with_norm_", self._clip)
            patch(nn.utils, "get_total_norm", self._total_norm)
        patch(torch.amp.GradScaler, "unscale_", self._unscale)
        patch(torch.amp.GradScaler, "update", self._update_scale)

    def guard_step(self, kind: type) -> None:
        if kind not in self._guarded:
            self._guarded.add(kind)
            patch(kind, "step", self._step)

    def begin(self, kind: jobfiles.Parallelism) -> None:
        """Settles, at the first pass, which of the flags have work to do on this script."""
        rank = self._rank
        if rank.brief["accumulate"] and not self._frameworks.accumulates:
            if kind in ("ddp", "single"):
                wanted = self._frameworks.accelerate.passes_wanted
                growing = self._growing if kind == "ddp" and rank.size > 1 and not wanted else None
                self._accumulator = Accumulator(rank, self._owed, wanted, growing)
            elif not rank.uses_rigd_train:
                rank.keep_batch(parallelism.WORDS[kind])
        if rank.brief["fix_sync"] and kind == "ddp":
            self._fixer = SyncFixer(rank, self._owed)
        self._watch()

    def end_scripts_step(self) -> None:
        """Lets --fast take up the syncs once a step has made several. Until then it watches nothing."""
        rank = self._rank
        syncs_too_often = rank.parallelism == "ddp" and rank.size > 1 and rank.asked_syncs > 1
        if rank.brief["fast"] and syncs_too_often and not self._fixer:
            self._fixer = SyncFixer(rank, self._owed)
            self._watch()

    def _watch(self) -> None:
        if self._accumulator or self._fixer:
            self._watching = True
            nn.Parameter.grad = property(self._read, self._write, self._write)  # type: ignore[assignment]

    def should_sync(self, model: Any, args: Any, kwargs: Any) -> bool:
        """Returns True if a pass that the script wants synced should all-reduce."""
        if self._accumulator and not self._accumulator.should_sync(model, args, kwargs):
            return False
        self._rank.models[model].asked_syncs += 1
        return not self._fixer or self._fixer.should_sync(model)

    def after_dropped_sync(self, model: Any) -> None:
        if self._fixer:
            self._fixer.keep_buffers_synced(model)

    def next_step(self) -> None:
        if self._accumulator:
            self._accumulator.next_step()

    def before_backward(self, tensors: Any, options: dict[str, Any]) -> Any:
        if self._accumulator:
            if self._had_closure:
                self._accumulator.checks.closure()
            tensors = self._accumulator.before_backward(tensors, options)
        if self._accumulator or self._fixer:
            self._before = {parameter: _version(parameter) for parameter in self._rank.parameters()}
        return tensors

    def after_backward(self) -> None:
        before, self._before = self._before, {}
        reached = set()
        for parameter, (gradient, version) in before.items():
            now, now_version = _version(parameter)
            if now is not gradient or now_version != version:
                reached.add(parameter)
        synced = self._owed.after_backward(reached) if before else set()
        if self._fixer:
            self._fixer.after_backward(reached, synced)
        if self._accumulator:
            self._accumulator.after_backward(reached, synced)

    def _read(self, parameter: nn.Parameter) -> Any:
        if self._watching and not _is_internal(sys._getframe(1)):
            self._note_reader(sys._getframe(1))
            self._use([parameter])
        return _GRAD.__get__(parameter)

    def _write(self, parameter: nn.Parameter, gradient: Tensor | None = None) -> None:
        if self._watching and not _is_internal(sys._getframe(1)):
            if gradient is None:
                self._clear([parameter])
            else:
                if self._rank.may_grow and self._rank.merged_steps == 1 and not self._rank.grows_next:
                    self._rank.stay_at_one("the script sets .grad itself")
                self._use([parameter])
        _GRAD.__set__(parameter, gradient)

    def _note_reader(self, reader: FrameType) -> None:
        """Notes, before k grows, whether the script would fail on a .grad that is withheld."""
        rank, place = self._rank, (reader.f_code, reader.f_lasti)
        if rank.may_grow and rank.merged_steps == 1 and place not in self._readers:
            self._readers.add(place)
            self._allows_for_none |= _compares_with_none(*place)
            rank.reads_gradients_unguarded = not self._allows_for_none

    def _use(self, parameters: list[Tensor], stepping: bool = False, together: bool = False) -> None:
        """Makes these gradients what the script takes them for."""
        if not self._watching or self._rank.own_passes:
            return
        if self._accumulator:
            self._accumulator.before_use(parameters, stepping)
        if self._fixer:
            self._fixer.note_use(parameters)
        self._owed.settle(parameters, together=together or stepping or self._had_closure)

    def _clear(self, parameters: list[Tensor]) -> None:
        if self._watching and not self._rank.own_passes:
            if self._accumulator:
                self._accumulator.before_clearing(parameters)
            self._owed.before_clearing(parameters)

    def _unwatched(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs a call whose gradients have been readied all at once, which is quicker than one by one."""
        before, self._watching = self._watching, False
        try:
            return call(*args, **kwargs)
        finally:
            self._watching = before

    def _zero(self, zero: Callable[..., None], owner: Any, *args: Any, **kwargs: Any) -> None:
        if not self._watching:
            zero(owner, *args, **kwargs)
            return
        self._clear(parameters_of(owner) if isinstance(owner, Optimizer) else list(owner.parameters()))
        self._unwatched(zero, owner, *args, **kwargs)

    def _clip(self, clip: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Clips, or in a step that is skipped returns the last real norm."""
        if not self._watching:
            return clip(*args, **kwargs)
        given = args[0] if args else kwargs.pop("parameters")
        tensors = [given] if isinstance(given, Tensor) else list(given)
        self._use(tensors, together=True)
        if self._accumulator and self._accumulator.withholds_all(tensors):
            return self._last_norm()
        result = self._unwatched(clip, tensors, *args[1:], **kwargs)
        if self._accumulator and isinstance(result, Tensor):
            self._norm = result.detach().clone()
        return result

    def _total_norm(self, norm_of: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        """Returns the last real norm for gradients that are all withheld, and so None."""
        if not self._accumulator:
            return norm_of(tensors, *args, **kwargs)
        tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        if all(each is None for each in tensors) and self._accumulator.withholds_all([]):
            return self._last_norm()
        norm = norm_of(tensors, *args, **kwargs)
        if not any(isinstance(each, nn.Parameter) for each in tensors):
            self._norm = norm.detach().clone()
        return norm

    def _last_norm(self) -> Tensor:
        return torch.zeros((), device=self._rank.world().device) if self._norm is None else self._norm.clone()

    def _skips(self, optimizer: Optimizer) -> bool:
        """Readies the optimizer's gradients, and returns True if this step is merged into a later one."""
        if not (self._accumulator or self._fixer):
            return False
        self._use(parameters_of(optimizer), stepping=True)
        return bool(self._accumulator and self._accumulator.skips(optimizer))

    def _step(self, step: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if self._in_step:  # One optimizer may step another inside it.
            return step(optimizer, *args, **kwargs)
        closure, loss = args[0] if args else kwargs.get("closure"), None
        merges = self._rank.brief["accumulate"] and not self._frameworks.accumulates
        if callable(closure) and merges and _calls_closure_once(optimizer):
            with torch.enable_grad():
                loss = closure()
            args, kwargs, closure = (), {}, None
        if not callable(closure) and self._skips(optimizer):
            self._count_step(optimizer)
            self._end_step()
            return loss
        self._in_step, self._had_closure = True, callable(closure)
        try:
            # A closure makes passes of its own, and their gradients have yet to be readied.
            run = step if self._had_closure else functools.partial(self._unwatched, step)
            result = run(optimizer, *args, **kwargs)
        finally:
            self._in_step = self._had_closure = False
        self._count_step(optimizer)
        return result if loss is None else loss

    def _count_step(self, optimizer: Optimizer) -> None:
        if self._accumulator:
            self._accumulator.count_step(optimizer)
        if self._fixer and not (self._accumulator and self._accumulator.skips(optimizer)):
            self._fixer.count_step(optimizer)

    def _unscale(self, unscale: Callable[..., None], scaler: Any, optimizer: Optimizer) -> None:
        if not self._skips(optimizer):
            self._used_scalers.add(id(scaler))
            unscale(scaler, optimizer)

    def scaler_step(
        self, step: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Runs GradScaler.step, for Script's patch on it, unless this step is merged into a later one."""
        if not scaler.is_enabled():
            return step(scaler, optimizer, *args, **kwargs)
        if self._accumulator:
            self._accumulator.note_scaler(scaler, optimizer)
        if self._skips(optimizer):
            return optimizer.step(*args, **kwargs)  # It does nothing, but a scheduler wants to see it called.
        self._used_scalers.add(id(scaler))
        result = step(scaler, optimizer, *args, **kwargs)
        self._count_step(optimizer)  # It counts even if the scaler met an overflow and did not call it.
        return result

    def _update_scale(self, update: Callable[..., None], scaler: Any, *args: Any, **kwargs: Any) -> None:
        if not (self._accumulator and scaler.is_enabled()):
            update(scaler, *args, **kwargs)
        elif id(scaler) in self._used_scalers:
            with self._accumulator.following_scale(scaler):
                update(scaler, *args, **kwargs)
        self._used_scalers.discard(id(scaler))


def _is_internal(caller: FrameType) -> bool:
    """Returns True for rigd's own code and the compiler's, which reads .grad of every parameter it meets."""
    return str(caller.f_globals.get("__name__")).startswith(("rigd.", "torch._"))


def _compares_with_none(code: CodeType, offset: int) -> bool:
    """Returns True if what the instruction at this offset has read is compared with None next."""
    then = next((each for each in dis.get_instructions(code) if each.offset > offset), None)
    return then is not None and ("NONE" in then.opname or (then.opname, then.argval) == ("LOAD_CONST", None))


def _version(parameter: Tensor) -> tuple[Tensor | None, int]:
    """Returns what changes whenever a gradient is replaced or added to."""
    gradient = internals.gradient_of(parameter)
    return gradient, 0 if gradient is None else internals.version(gradient)


def _calls_closure_once(optimizer: Optimizer) -> bool:
    own = type(optimizer).__module__.startswith("torch.optim.")
    return own and not isinstance(optimizer, torch.optim.LBFGS)
