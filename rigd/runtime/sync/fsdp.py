"""The adapter for FSDP2. It takes the place of each block's all-gather and reduce-scatter.

With `drops_syncs` it keeps gathered weights and unreduced gradients in spare memory. Gradients are sent by
the method in force, and with `rounds_weights` the passes that train get their weights in 8 bits.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.optim import Optimizer

from rigd.costmodel import methods
from rigd.costmodel.fast import Setting, Syncing
from rigd.costmodel.iterations import Iteration
from rigd.costmodel.methods import Compress
from rigd.costmodel.traffic import WEIGHT_METHOD
from rigd.runtime import collectives
from rigd.runtime.sync import adapter, fsdpinternals, gathered, internals, torchutil
from rigd.runtime.sync.adapter import Adapter
from rigd.runtime.sync.blocks import Block, Model
from rigd.runtime.sync.gathered import Weights
from rigd.runtime.sync.keeper import Keeper
from rigd.runtime.sync.traffic import TrafficMeter

Plainly = Callable[[Tensor, Tensor], None]  # runs FSDP's own collective on an output and an input
WEIGHT_SEED = 0  # With one rotation for all steps, a backward pass gets the same values as its forward pass.


class FsdpAdapter(Adapter):
    DROPPING_DID_NOT_PAY = "Kept gathered: nothing from here on, since the script ran no faster with it."

    def __init__(
        self,
        asked: Compress,
        say: Callable[[str], None],
        find_optimizers: Callable[[], Iterable[Optimizer]],
        is_fast: bool,
        keeper: Keeper,
        meter: TrafficMeter,
    ) -> None:
        super().__init__(asked, say, find_optimizers)
        self._is_fast = is_fast
        self._keeper = keeper
        self._meter = meter
        self._seen: weakref.WeakSet[Model] = weakref.WeakSet()
        self._group: Any = None
        self._like_gradients: list[Tensor] = []  # of the latest model, and without any memory
        self._types: list[torch.dtype] = []  # all that are gathered or reduced
        self._has_begun_sync = False

    @property
    def has_models(self) -> bool:
        return self._group is not None

    @property
    def kept_bytes(self) -> int:
        return self._keeper.chosen_bytes

    def add(self, model: Model, parameters: Sequence[Tensor]) -> bool:
        if model in self._seen:
            return False
        self._seen.add(model)
        groups, ranks = fsdpinternals.groups_of(model.context), dist.get_world_size()
        obstacles = [fsdpinternals.find_obstacle(group, ranks) or _find_gloo(group) for group in groups]
        for obstacle in dict.fromkeys(filter(None, obstacles)):
            which = "The sharded model is" if all(obstacles) else "Some sharded blocks are"
            self._say(f"{which} left alone, since {obstacle}.")
        model.blocks = [
            Block(model, each, ranks) for each, why in zip(groups, obstacles, strict=True) if not why
        ]
        slots = [slot for block in model.blocks for slot in block.group.fsdp_params]
        slots = [slot for slot in slots if slot.sharded_param.is_floating_point()]
        self._is_left_out = not (slots or self.has_models)
        if not slots:
            return False
        self._group = fsdpinternals.process_group(model.blocks[0].group)
        self._like_gradients = [_like_gradient(slot) for slot in slots]
        self._types += map(fsdpinternals.gathered_type, slots)
        self._types += (each.dtype for each in self._like_gradients)
        self._types = [dtype for dtype in dict.fromkeys(self._types) if dtype.itemsize > 1]
        self._keeper.add(model)
        return True

    def predict(self, base: Setting, timed: Iteration, syncing: Syncing) -> dict[Setting, float]:
        traffic = timed.traffic
        assert traffic
        options = [replace(base, method=method) for method in self._candidates(syncing)]
        if self._is_fast:
            options += [
                replace(each, rounds_weights=True) for each in options if methods.is_quantized(each.method)
            ]
        base_bytes = max(traffic.compressed_bytes(None, False), 1)

        def seconds(setting: Setting) -> float:
            method = None if base.method else setting.method  # A named method is in the timed bytes already.
            share = traffic.compressed_bytes(method, setting.rounds_weights) / base_bytes
            share *= min(1, syncing.host_share or 1) if method else 1
            return timed.seconds - timed.waited_s * (1 - share)

        return {setting: seconds(setting) for setting in options}

    def use(self, setting: Setting) -> None:
        if setting.drops_syncs and not self._setting.drops_syncs:
            self._keeper.keep(self._say)
        elif self._setting.drops_syncs and not setting.drops_syncs:
            self._keeper.give_all_back()
        super().use(setting)
        for method in (setting.method, setting.rounds_weights and WEIGHT_METHOD) if self.has_models else ():
            if method:
                self._load_kernels(self._group, self._like_gradients[0].device, method, self._types)

    def _describe_sync(self) -> tuple[Any, Sequence[Tensor]]:
        return self._group, self._like_gradients

    def begin_forward(self, model: Model) -> None:
        for block in model.blocks:
            block.match_precision(self._setting.rounds_weights and model.has_gradients_enabled)

    def begin_backward(self, models: Iterable[Model]) -> None:
        self._has_begun_sync = False
        for model in models:
            if model.has_trained and not model.has_gradients_enabled:  # An evaluation has come in between.
                for block in model.blocks:
                    block.match_precision(self._setting.rounds_weights)

    def all_gather(self, original: Callable[..., Any], slots: list[Any], *args: Any) -> Any:
        """Takes the place of FSDP's function that gathers a block, and leaves out what is in memory."""
        if (block := Block.of(slots)) is None:
            return original(slots, *args)
        if torchutil.is_capturing():  # A CUDA graph has to own the memory that it writes to.
            block.give_weights_back()
            return original(slots, *args)
        model, in_backward = block.model, internals.is_in_backward()
        by_hand = not (in_backward or fsdpinternals.is_in_forward(model.context))
        block.stays_exact |= by_hand
        if by_hand or not model.is_checked:
            # This waits for the first gather, since a forward pass without any may be one rank's alone.
            self._keeper.check(model, self._say)
        trains = model.has_trained if in_backward else model.has_gradients_enabled
        rounds = self._setting.rounds_weights and trains and not block.stays_exact
        parts = block.begin_gather(rounds)
        for kept in set(block.weights).difference(parts):
            self._meter.count("gathered", 0, kept.dtype.itemsize, kept.size_bytes - kept.shard_bytes)
        if not parts:
            return fsdpinternals.nothing_gathered()

        def send(out: Tensor, own: Tensor, plainly: Plainly, _: object) -> None:
            gathered.gather_each(parts, out, own, functools.partial(self._gather_part, plainly, rounds))

        if block.is_rounded or self._sends_exact_weights:
            args = fsdpinternals.with_collective(args, send)
        return original(gathered.slots_of(parts), *args)

    @property
    def _sends_exact_weights(self) -> bool:
        return bool(self._setting.method and self.uses_host_buffer)

    def _gather_part(self, plainly: Plainly, rounds: bool, part: Weights, out: Tensor, own: Tensor) -> None:
        asked_bytes = sent_bytes = part.size_bytes - part.shard_bytes
        if part.is_rounded(rounds):
            options: dict[str, Any] = {"method": WEIGHT_METHOD, "shapes": part.shapes, "seed": WEIGHT_SEED}
            sent_bytes = self._run(lambda: collectives.all_gather(out, own, self._group, **options), out)
        elif self._sends_exact_weights:
            out, own = out.view(torch.uint8), own.view(torch.uint8)
            sent_bytes = self._run(lambda: collectives.all_gather(out, own, self._group), out)
        else:
            with self._meter.timing():
                plainly(out, own)
        self._meter.count("gathered", sent_bytes, part.dtype.itemsize, asked_bytes)

    def reduce(
        self, original: Callable[..., Any], slots: list[Any], gradients: list[Tensor], *args: Any
    ) -> Any:
        """Takes the place of FSDP's function that reduces a block's gradients."""
        block = Block.of(slots)
        if block is None or torchutil.is_capturing() or not any(map(fsdpinternals.is_default, args)):
            return original(slots, gradients, *args)
        defers = self._keeper.defers(block, slots)
        dtype = gradients[0].dtype

        def reduce_zeros(owed: list[Any]) -> None:
            zeros = [
                fsdpinternals.shard_of(each).new_zeros(each.sharded_param.shape, dtype=dtype) for each in owed
            ]
            send = functools.partial(self._reduce_block, block, owed, False, True)
            # FSDP's result holds the memory of the input, which its stream may still be reading.
            _result = original(owed, zeros, *fsdpinternals.with_collective(args, send))
            fsdpinternals.wait_for_reductions(block.group)

        if defers:
            block.reduce_zeros = reduce_zeros
        send = functools.partial(self._reduce_block, block, slots, defers, False)
        return original(slots, gradients, *fsdpinternals.with_collective(args, send))

    def _reduce_block(
        self,
        block: Block,
        slots: list[Any],
        defers: bool,
        is_made_up: bool,
        out: Tensor,
        gradients: Tensor,
        plainly: Plainly,
        op: Any,
    ) -> None:
        plain_bytes, sent_bytes = gradients.nbytes - out.nbytes, 0
        if not is_made_up:
            block.counts.update(reductions=1, reduced_bytes=gradients.nbytes)
        if defers:
            block.sums.defer(slots, gradients)
            out.zero_()
        else:
            block.sums.add_to(slots, gradients)
            if not self._has_begun_sync:
                self._has_begun_sync = True
                self._begin_sync(self._group, out.device)
            if self._setting.method:
                sent_bytes = self._run(lambda: self._compress(block, slots, out, gradients, op), out)
            else:
                sent_bytes = plain_bytes
                with self._meter.timing():
                    plainly(out, gradients)
        self._meter.count("reduced", sent_bytes, out.element_size(), 0 if is_made_up else plain_bytes)

    def _compress(
        self, block: Block, slots: list[Any], out: Tensor, gradients: Tensor, op: Any
    ) -> Future[Tensor]:
        assert self._setting.method
        averages = op == dist.ReduceOp.AVG
        if not (averages or op == dist.ReduceOp.SUM):  # PREMUL_SUM does not show its factor.
            gradients.div_(block.group.gradient_divide_factor)
        send = functools.partial(
            collectives.reduce_scatter,
            out,
            gradients,
            self._group,
            method=self._setting.method,
            shapes=tuple(map(fsdpinternals.shard_shape, slots)),
            seed=next(self._seeds),
            average=averages,
        )
        return self._watch.watch(gradients, self._group, send, out, averages) if self._is_watched else send()

    def _run(self, start: Callable[[], Future[Tensor]], result: Tensor) -> int:
        """Runs one of rigd's collectives on the current stream, and returns the bytes that it sent."""
        communicator = collectives.get_communicator(self._group, result.device)
        before_bytes = communicator.sent_bytes
        with self._meter.timing():
            start().wait()
        return communicator.sent_bytes - before_bytes


def _find_gloo(group: Any) -> str | None:
    is_usable = adapter.has_all_collectives(fsdpinternals.process_group(group), group.device)
    return None if is_usable else "that takes the NCCL backend"


def _like_gradient(slot: Any) -> Tensor:
    dtype = slot.reduce_dtype or fsdpinternals.gathered_type(slot)
    return fsdpinternals.shard_of(slot).new_zeros((), dtype=dtype).expand(slot.sharded_param.shape)
