"""Gives DDP models rigd's communication hook, which sends their gradients by the method in force."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.futures import Future
from torch.optim import Optimizer

from rigd.costmodel import fast, methods
from rigd.costmodel.fast import Syncing
from rigd.costmodel.methods import Compress, Method
from rigd.runtime import collectives
from rigd.runtime.collectives import copyengine
from rigd.runtime.collectives.hostbuffer import Unavailable
from rigd.runtime.collectives.tiles import Shape
from rigd.runtime.sync import internals, optimizers, plain, synctimes, torchutil
from rigd.runtime.sync.errorwatch import MOST_ERROR, ErrorWatch
from rigd.runtime.sync.torchutil import World

OWN_HOOK = "the script has a communication hook of its own"
UNDER_JOIN = "under DDP's join() some ranks skip the steps in which all ranks have to take part"


@dataclass
class _Hooked:
    """The state of one model's hook."""

    send: Callable[[GradBucket], Future[Tensor]]


def _hook(state: _Hooked, bucket: GradBucket) -> Future[Tensor]:
    return state.send(bucket)


class Compressor:
    """All ranks use theirs alike, and change its method only between two backward passes."""

    def __init__(
        self,
        asked: Compress,
        say: Callable[[str], None],
        may_use_host_buffer: bool = False,
        find_optimizers: Callable[[], Iterable[Optimizer]] = list,
    ) -> None:
        self.asked = asked
        self.method: Method | None = asked if asked in methods.SENT_BYTES else None
        self.uses_host_buffer = False  # True if every method goes through it
        self.syncs_in_a_step = 1
        self._say = functools.cache(say)  # Each line is said once.
        self._may_use_host_buffer = may_use_host_buffer
        self._find_optimizers = find_optimizers
        self._too_coarse: set[Method | None] = set()
        self._watch = self._new_watch()
        self._seeds = itertools.count(step=2)  # An all-reduce also uses the seed after its own.
        self._hooked: weakref.WeakKeyDictionary[Any, _Hooked] = weakref.WeakKeyDictionary()

    def find_obstacle(self, model: Any) -> str | None:
        """Says why the model has to be left alone, or returns None."""
        if internals.has_own_hook(model):
            return OWN_HOOK
        if internals.is_under_join(model):
            return UNDER_JOIN
        if not internals.has_buckets(model):
            return "the script has DDP sync outside its buckets"
        if methods.is_quantized(self.method) and not _has_all_collectives(model):
            backend = dist.get_backend(model.process_group)
            return f"int8 and int4 need the NCCL backend, and this script uses {backend}"
        return None

    def candidates(self, model: Any, syncing: Syncing) -> list[Method | None]:
        allowed = methods.candidates(self.asked, syncing.value_bytes, syncing.host_share, syncing.allows_int4)
        return [
            method
            for method in allowed
            if method not in self._too_coarse
            and (_has_all_collectives(model) or not methods.is_quantized(method))
        ]

    def time_methods(self, model: Any, parameters: Sequence[Tensor], syncing: Syncing) -> Syncing:
        """Chooses the transport, and returns the result of `time_plain` with what the methods take on it."""
        if self.asked == methods.AUTO:
            syncing = replace(
                syncing, allows_int4=not any(World(_device(model)).gather([self._objects_to_int4()])[0])
            )
            if not syncing.allows_int4:
                self._say(f"Compression stops at int8, since {self._describe_objection()}.")
        if self._may_use_host_buffer and _has_all_collectives(model):
            syncing = self._choose_transport(model, parameters, syncing)
        among = self.candidates(model, syncing)
        if self.asked == methods.OFF:
            (self.method,) = among
        for method in among:
            self._prepare(model, method)
        return synctimes.time_codecs(model.process_group, parameters, syncing, among)

    def register(self, model: Any) -> None:
        """Adds the hook once there is a method, so that without one DDP runs just as it would alone."""
        if self.method and model not in self._hooked:
            self._prepare(model, self.method)
            self._hooked[model] = state = _Hooked(functools.partial(self._send, weakref.proxy(model)))
            internals.register_unlisted_hook(model, state, _hook)

    def hand_over(self, model: Any, state: Any, hook: Callable[..., Any]) -> bool:
        """Puts a hook that the script brings late in the place of rigd's, since DDP takes only one."""
        if hooked := self._hooked.pop(model, None):
            hooked.send = functools.partial(hook, state)
            internals.list_hook(model, state, hook)
        return bool(hooked)

    def _prepare(self, model: Any, method: Method | None) -> None:
        if not method:
            return
        communicator = collectives.get_communicator(model.process_group, _device(model))
        for dtype in dict.fromkeys(each.dtype.to_real() for each in model.parameters() if each.requires_grad):
            communicator.prepare(method, dtype)
        if problem := communicator.kernel_problem:
            self._say(f"int8 and int4 run without their fused kernels, which is slower: {problem}.")

    def _choose_transport(self, model: Any, parameters: Sequence[Tensor], syncing: Syncing) -> Syncing:
        if _device(model).type not in copyengine.ENGINES:
            return syncing
        communicator = collectives.get_communicator(model.process_group, _device(model))
        try:
            communicator.open_host_buffer()
        except Unavailable as why:
            self._say(f"Transport: NCCL. Shared host memory is not used, since {why}.")
            return syncing
        syncing = synctimes.time_host_buffer(model.process_group, parameters, syncing)
        assert syncing.plain_s and syncing.host_share
        self._say(fast.compare_transports(syncing.plain_s, syncing.host_share))
        self.uses_host_buffer = syncing.host_share < 1
        if not self.uses_host_buffer:
            communicator.close_host_buffer()
        return syncing

    def _send(self, model: Any, bucket: GradBucket) -> Future[Tensor]:
        gradients, group = bucket.buffer(), model.process_group
        if internals.is_under_join(model):
            return plain.average(model, gradients)
        if self._is_watched and bucket.index() == 0:
            self._review(self._watch.begin_sync(group, gradients.device))
        if gradients.is_sparse or not self.method:
            return plain.average(model, gradients)
        send = functools.partial(
            collectives.all_reduce,
            gradients,
            group,
            method=self.method,
            shapes=tuple(map(_shape_in_memory, bucket.parameters())),
            seed=next(self._seeds),
        )
        return self._watch.watch(gradients, group, send) if self._is_watched else send()

    @property
    def _is_watched(self) -> bool:
        return (
            self.asked == methods.AUTO and self.method in methods.SENT_BYTES and not torchutil.is_capturing()
        )

    def _review(self, error: float) -> None:
        error *= (1 + self.syncs_in_a_step) / 2  # Each sync of a step rounds the growing sum once more.
        if error > MOST_ERROR:
            self._step_back(
                f"{self.method} added an error of {error:.0%} of the gradients' power, "
                f"and {MOST_ERROR:.0%} is the limit"
            )
        elif self.method == "int4" and self._watch.any_rank_objects:
            self._step_back(self._describe_objection())

    def _step_back(self, why: str) -> None:
        place = methods.LADDER.index(self.method)
        self._too_coarse.update(methods.LADDER[place:])
        gentler = methods.LADDER[place - 1]
        self.method = None if gentler == methods.EXACT and not self.uses_host_buffer else gentler
        self._watch = self._new_watch()
        self._say(f"Compression: {fast.name(self.method)} from here on, since {why}.")

    def _new_watch(self) -> ErrorWatch:
        return ErrorWatch(self._objects_to_int4)

    def _objects_to_int4(self) -> bool:
        return bool(optimizers.find_not_elementwise(self._find_optimizers()))

    def _describe_objection(self) -> str:
        name = optimizers.find_not_elementwise(self._find_optimizers()) or "another rank's optimizer"
        return f"{name} is not known to work element by element, and could amplify the noise of int4"


def _device(model: Any) -> torch.device:
    device: torch.device = next(each for each in model.parameters() if each.requires_grad).device
    return device


def _has_all_collectives(model: Any) -> bool:
    """Returns False for gloo on cards, which has the all-reduce but not the other collectives."""
    return _device(model).type != "cuda" or "cuda:nccl" in dist.get_backend_config(model.process_group)


def _shape_in_memory(parameter: Tensor) -> Shape:
    """DDP lays a gradient out as its parameter is, as for channels_last, and a complex one as pairs."""
    if parameter.is_complex():
        return (*parameter.shape, 2)
    if parameter.is_contiguous():
        return tuple(parameter.shape)
    return tuple(
        size for _, size in sorted(zip(parameter.stride(), parameter.shape, strict=True), reverse=True)
    )
