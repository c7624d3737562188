"""Gives DDP models rigd's communication hook, which sends their gradients by the method in force."""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.futures import Future

from rigd.costmodel import methods, steptime
from rigd.costmodel.fast import Syncing
from rigd.costmodel.methods import Compress, Method
from rigd.runtime.ddp import collectives, hooks, internals
from rigd.runtime.ddp.errorwatch import MOST_ERROR, ErrorWatch
from rigd.runtime.ddp.lane import Lane, Rest
from rigd.runtime.ddp.tiles import Shape

OWN_HOOK = "the script has a communication hook of its own"


@dataclass
class _Hooked:
    """The state of one model's hook."""

    send: Callable[[GradBucket], Future[Tensor]]


def _hook(state: _Hooked, bucket: GradBucket) -> Future[Tensor]:
    return state.send(bucket)


class Compressor:
    """All ranks use theirs alike, and change its method only between two backward passes."""

    def __init__(self, asked: Compress, say: Callable[[str], None]) -> None:
        self.asked = asked
        self.method: Method | None = None if asked == methods.AUTO else asked
        self.syncs_in_a_step = 1
        self._say = say
        self._too_coarse: set[Method | None] = set()
        self._watch = ErrorWatch()
        # The lane's thread may change the method until this is done.
        self._may_step_back: Future[Tensor] | None = None
        self._lanes: dict[tuple[Any, torch.device], Lane] = {}
        self._hooked: weakref.WeakKeyDictionary[Any, _Hooked] = weakref.WeakKeyDictionary()

    def lane(self, model: Any) -> Lane:
        key = model.process_group, next(each for each in model.parameters() if each.requires_grad).device
        if key not in self._lanes:
            self._lanes[key] = Lane(*key)
        return self._lanes[key]

    def find_obstacle(self, model: Any) -> str | None:
        """Says why the model has to be left alone, or returns None."""
        if internals.has_own_hook(model):
            return OWN_HOOK
        if not internals.has_buckets(model):
            return "the script has DDP sync outside its buckets"
        if methods.has_codec(self.method) and not self.lane(model).can_send:
            return "few bits need NCCL on cards, and the script has chosen another backend"
        return None

    def candidates(self, model: Any, value_bytes: float) -> list[Method | None]:
        return [
            method
            for method in methods.candidates(self.asked, value_bytes)
            if method not in self._too_coarse and (self.lane(model).can_send or not methods.has_codec(method))
        ]

    def register(self, model: Any) -> None:
        """Adds the hook once there is a method, so that without one DDP runs just as it would alone."""
        if self.method and model not in self._hooked:
            self._hooked[model] = state = _Hooked(functools.partial(self._send, self.lane(model)))
            internals.register_unlisted_hook(model, state, _hook)

    def hand_over(self, model: Any, state: Any, hook: Callable[..., Any]) -> bool:
        """Puts a hook that the script brings late in the place of rigd's, since DDP takes only one."""
        if hooked := self._hooked.pop(model, None):
            hooked.send = functools.partial(hook, state)
            internals.list_hook(model, state, hook)
        return bool(hooked)

    def _send(self, lane: Lane, bucket: GradBucket) -> Future[Tensor]:
        gradients, is_last = bucket.buffer(), bucket.is_last()
        if gradients.is_sparse:
            return lane.run(lambda: hooks.none(lane, gradients, ()), gradients)
        shapes = tuple(map(_shape_in_memory, bucket.parameters(), bucket.gradients()))

        def begin() -> Rest:
            rest = hooks.find(self.method)(lane, gradients, shapes)
            return lambda: self._finish(lane, gradients, rest, is_last)

        earlier, self._may_step_back = self._may_step_back, None
        if earlier is not None:  # It is done already, unless one backward pass runs through several models.
            earlier.wait()
        sent = lane.run(begin, gradients)
        if is_last and self.asked == methods.AUTO and not gradients.is_cuda:
            self._may_step_back = sent
        return sent

    def _finish(self, lane: Lane, gradients: Tensor, rest: Rest, is_last: bool) -> None:
        watched = self.asked == methods.AUTO and self.method and not collectives.is_capturing()
        exact = self._watch.sample(lane, gradients) if watched else None
        rest()
        if exact is not None:
            self._watch.compare(exact, gradients)
        if watched and is_last:
            # Each sync of a step rounds the growing sum once more.
            error = self._watch.end_sync(lane) * (1 + self.syncs_in_a_step) / 2
            if error > MOST_ERROR:
                self._step_back(error)

    def _step_back(self, error: float) -> None:
        place = methods.LADDER.index(self.method)
        self._too_coarse.update(methods.LADDER[place:])
        coarse, self.method, self._watch = self.method, methods.LADDER[place - 1], ErrorWatch()
        self._say(
            f"Compression: {self.method or 'none'} from here on, since {coarse} added an error of "
            f"{error:.0%} of the gradients' power, and {MOST_ERROR:.0%} is the limit."
        )


def _shape_in_memory(parameter: Tensor, gradient: Tensor) -> Shape:
    """DDP lays a gradient out as its parameter is, as for channels_last, and a complex one as pairs."""
    if parameter.numel() != gradient.numel():
        return (*parameter.shape, 2)
    return tuple(
        size for _, size in sorted(zip(parameter.stride(), parameter.shape, strict=True), reverse=True)
    )


def describe(parameters: Sequence[Tensor]) -> Syncing:
    """Returns what is known of a sync of these parameters without timing one."""
    size_bytes, values = collectives.size_bytes(parameters), sum(each.numel() for each in parameters)
    buckets = steptime.bucket_shares([collectives.size_bytes([each]) for each in parameters])
    return Syncing(size_bytes, size_bytes / values, buckets) if values else Syncing(0)
