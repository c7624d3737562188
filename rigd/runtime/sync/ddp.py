"""The adapter for DDP: a communication hook, which sends a model's gradients by the method in force."""

import functools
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

from rigd.costmodel import methods
from rigd.costmodel.fast import Setting, Syncing
from rigd.costmodel.iterations import Iteration
from rigd.costmodel.methods import Compress
from rigd.runtime import collectives
from rigd.runtime.collectives.tiles import Shape
from rigd.runtime.sync import adapter, internals, plain
from rigd.runtime.sync.adapter import Adapter

OWN_HOOK = "the script has a communication hook of its own"
UNDER_JOIN = "under DDP's join() some ranks skip the steps in which all ranks have to take part"


@dataclass
class _Hooked:
    """The state of one model's hook."""

    send: Callable[[GradBucket], Future[Tensor]]


def _hook(state: _Hooked, bucket: GradBucket) -> Future[Tensor]:
    return state.send(bucket)


class DdpAdapter(Adapter):
    DROPPING_DID_NOT_PAY = "The script keeps its redundant syncs, since it ran no faster without them."

    def __init__(
        self, asked: Compress, say: Callable[[str], None], find_optimizers: Callable[[], Iterable[Optimizer]]
    ) -> None:
        super().__init__(asked, say, find_optimizers)
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()
        # The models whose syncs rigd may change, each with the parameters that DDP syncs.
        self._models: weakref.WeakKeyDictionary[Any, Sequence[Tensor]] = weakref.WeakKeyDictionary()
        self._hooked: weakref.WeakKeyDictionary[Any, _Hooked] = weakref.WeakKeyDictionary()

    @property
    def has_models(self) -> bool:
        return bool(self._models)

    def add(self, model: Any, parameters: Sequence[Tensor]) -> bool:
        if model in self._seen:
            return False
        self._seen.add(model)
        self._models[model], self._is_left_out = parameters, False
        if obstacle := self._find_obstacle(model):
            self.remove(model, obstacle)
        return not obstacle

    def remove(self, model: Any, why: str) -> None:
        if self._models.pop(model, None) is not None:
            self._is_left_out = not self._models
            self._say(f"Compression is left out, since {why}.")

    def _find_obstacle(self, model: Any) -> str | None:
        if internals.has_own_hook(model):
            return OWN_HOOK
        if internals.is_under_join(model):
            return UNDER_JOIN
        if not internals.has_buckets(model):
            return "the script has DDP sync outside its buckets"
        if methods.is_quantized(self._asked) and not adapter.has_all_collectives(
            model.process_group, _device(model)
        ):
            backend = dist.get_backend(model.process_group)
            return f"int8 and int4 need the NCCL backend, and this script uses {backend}"
        return None

    def predict(self, base: Setting, timed: Iteration, syncing: Syncing) -> dict[Setting, float]:
        syncs = max(timed.syncs, 1)
        link = syncing.observed(timed, base.method, syncs)
        return {
            replace(base, method=method): syncs * (link.micro_s + link.with_method(method).link_exposed_s)
            for method in self._candidates(syncing)
        }

    def _describe_sync(self) -> tuple[Any, Sequence[Tensor]]:
        parameters = [parameter for each in self._models.values() for parameter in each]
        return next(iter(self._models)).process_group, parameters

    def use(self, setting: Setting) -> None:
        """Adds the hook only once there is a method, so that until then DDP runs just as it would alone."""
        super().use(setting)
        for model, parameters in self._models.items():
            if not setting.method:
                return
            types = (each.dtype.to_real() for each in parameters)
            self._load_kernels(model.process_group, _device(model), setting.method, types)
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

    def _send(self, model: Any, bucket: GradBucket) -> Future[Tensor]:
        gradients, group = bucket.buffer(), model.process_group
        if internals.is_under_join(model):
            return plain.average(model, gradients)
        if bucket.index() == 0:
            self._begin_sync(group, gradients.device)
        if gradients.is_sparse or not self._setting.method:
            return plain.average(model, gradients)
        send = functools.partial(
            collectives.all_reduce,
            gradients,
            group,
            method=self._setting.method,
            shapes=tuple(map(_shape_in_memory, bucket.parameters())),
            seed=next(self._seeds),
        )
        return self._watch.watch(gradients, group, send) if self._is_watched else send()


def _device(model: Any) -> torch.device:
    device: torch.device = next(each for each in model.parameters() if each.requires_grad).device
    return device


def _shape_in_memory(parameter: Tensor) -> Shape:
    """DDP lays a gradient out as its parameter is, as for channels_last, and a complex one as pairs."""
    if parameter.is_complex():
        return (*parameter.shape, 2)
    if parameter.is_contiguous():
        return tuple(parameter.shape)
    return tuple(
        size for _, size in sorted(zip(parameter.stride(), parameter.shape, strict=True), reverse=True)
    )
