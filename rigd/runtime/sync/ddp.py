"""The adapter for DDP: a communication hook, which sends a model's gradients by the method in force."""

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


class DdpAdapter:
    """Owns the method in force. All ranks change it together, and only between two backward passes."""

    def __init__(
        self,
        asked: Compress,
        say: Callable[[str], None],
        find_optimizers: Callable[[], Iterable[Optimizer]] = list,
    ) -> None:
        self.uses_host_buffer = False  # True if every method goes through it
        self.syncs_in_a_step = 1
        self._asked = asked
        self._method: Method | None = asked if asked in methods.SENT_BYTES else None
        self._say = say
        self._find_optimizers = find_optimizers
        self._too_coarse: set[Method | None] = set()
        self._watch = self._new_watch()
        self._seeds = itertools.count(step=2)  # An all-reduce also uses the seed after its own.
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()
        # The models whose syncs rigd may change, each with the parameters that DDP syncs.
        self._models: weakref.WeakKeyDictionary[Any, Sequence[Tensor]] = weakref.WeakKeyDictionary()
        self._hooked: weakref.WeakKeyDictionary[Any, _Hooked] = weakref.WeakKeyDictionary()

    @property
    def method(self) -> Method | None:
        return self._method if self._models or not self._seen else None

    @property
    def has_models(self) -> bool:
        return bool(self._models)

    def add(self, model: Any, parameters: Sequence[Tensor]) -> bool:
        """Returns True if the model is new, and its syncs can be changed."""
        if model in self._seen:
            return False
        self._seen.add(model)
        if obstacle := self._find_obstacle(model):
            self._say(f"Compression is left out, since {obstacle}.")
            return False
        self._models[model] = parameters
        return True

    def remove(self, model: Any, why: str) -> None:
        if self._models.pop(model, None) is not None:
            self._say(f"Compression is left out, since {why}.")

    def _find_obstacle(self, model: Any) -> str | None:
        if internals.has_own_hook(model):
            return OWN_HOOK
        if internals.is_under_join(model):
            return UNDER_JOIN
        if not internals.has_buckets(model):
            return "the script has DDP sync outside its buckets"
        if methods.is_quantized(self._asked) and not _has_all_collectives(model):
            backend = dist.get_backend(model.process_group)
            return f"int8 and int4 need the NCCL backend, and this script uses {backend}"
        return None

    def candidates(self, syncing: Syncing) -> list[Method | None]:
        allowed = methods.candidates(
            self._asked, syncing.value_bytes, syncing.host_share, syncing.allows_int4
        )
        can_quantize = all(map(_has_all_collectives, self._models))
        return [
            method
            for method in allowed
            if method not in self._too_coarse and (can_quantize or not methods.is_quantized(method))
        ]

    def prepare(self, may_use_host_buffer: bool) -> Syncing:
        """Times the plain all-reduce by itself, and chooses the transport."""
        model = next(iter(self._models))
        parameters = [parameter for each in self._models.values() for parameter in each]
        syncing = synctimes.time_plain(model.process_group, parameters)
        if self._asked == methods.AUTO and any(World(_device(model)).gather([self._objects_to_int4()])[0]):
            syncing = replace(syncing, allows_int4=False)
            self._say(f"Compression stops at int8, since {self._describe_objection()}.")
        if may_use_host_buffer and _has_all_collectives(model):
            syncing = self._choose_transport(model, parameters, syncing)
        return syncing

    def use(self, method: Method | None) -> None:
        """Adds the hook only once there is a method, so that until then DDP runs just as it would alone."""
        if method != self._method:
            self._method, self._watch = method, self._new_watch()
        for model in self._models if method else ():
            self._load_kernels(model)
            if model not in self._hooked:
                self._hooked[model] = state = _Hooked(functools.partial(self._send, weakref.proxy(model)))
                internals.register_unlisted_hook(model, state, _hook)

    def hand_over(self, model: Any, state: Any, hook: Callable[..., Any]) -> bool:
        """Makes way for the script's own hook. Returns True if that has replaced rigd's, as DDP takes one."""
        self.remove(model, OWN_HOOK)
        if hooked := self._hooked.pop(model, None):
            hooked.send = functools.partial(hook, state)
            internals.list_hook(model, state, hook)
        return bool(hooked)

    def _load_kernels(self, model: Any) -> None:
        assert self._method
        communicator = collectives.get_communicator(model.process_group, _device(model))
        for dtype in dict.fromkeys(each.dtype.to_real() for each in self._models[model]):
            communicator.prepare(self._method, dtype)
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
        if gradients.is_sparse or not self._method:
            return plain.average(model, gradients)
        send = functools.partial(
            collectives.all_reduce,
            gradients,
            group,
            method=self._method,
            shapes=tuple(map(_shape_in_memory, bucket.parameters())),
            seed=next(self._seeds),
        )
        return self._watch.watch(gradients, group, send) if self._is_watched else send()

    @property
    def _is_watched(self) -> bool:
        return (
            self._asked == methods.AUTO
            and self._method in methods.SENT_BYTES
            and not torchutil.is_capturing()
        )

    def _review(self, error: float) -> None:
        error *= (1 + self.syncs_in_a_step) / 2  # Each sync of a step rounds the growing sum once more.
        if error > MOST_ERROR:
            self._step_back(
                f"{self._method} added an error of {error:.0%} of the gradients' power, "
                f"and {MOST_ERROR:.0%} is the limit"
            )
        elif self._method == "int4" and self._watch.any_rank_objects:
            self._step_back(self._describe_objection())

    def _step_back(self, why: str) -> None:
        place = methods.LADDER.index(self._method)
        self._too_coarse.update(methods.LADDER[place:])
        gentler = methods.LADDER[place - 1]
        self._method = None if gentler == methods.EXACT and not self.uses_host_buffer else gentler
        self._watch = self._new_watch()
        self._say(f"Compression: {fast.name(self._method)} from here on, since {why}.")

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
