"""What the adapters for DDP and FSDP share: the setting in force, the transport and the error watch."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from rigd.costmodel import fast, methods
from rigd.costmodel.fast import Setting, Syncing
from rigd.costmodel.iterations import Iteration
from rigd.costmodel.methods import Compress, Method
from rigd.runtime import collectives
from rigd.runtime.collectives import copyengine
from rigd.runtime.collectives.hostbuffer import Unavailable
from rigd.runtime.sync import optimizers, synctimes, torchutil
from rigd.runtime.sync.errorwatch import MOST_ERROR, ErrorWatch
from rigd.runtime.sync.torchutil import World


class Adapter(ABC):
    """Owns the setting in force. All ranks change it together, and only between two backward passes."""

    DROPPING_DID_NOT_PAY: str

    def __init__(
        self, asked: Compress, say: Callable[[str], None], find_optimizers: Callable[[], Iterable[Optimizer]]
    ) -> None:
        self.uses_host_buffer = False  # True if every method goes through it
        self.syncs_in_a_step = 1
        self._asked = asked
        self._setting = Setting(asked if asked in methods.SENT_BYTES else None)
        self._say = say
        self._find_optimizers = find_optimizers
        self._is_left_out = False  # True if rigd has had to leave all of the script's models alone
        self._too_coarse: set[Method | None] = set()
        self._watch = ErrorWatch(self._objects_to_int4)
        self._seeds = itertools.count(step=2)  # An all-reduce also uses the seed after its own.

    @property
    def setting(self) -> Setting:
        return replace(self._setting, method=None) if self._is_left_out else self._setting

    @property
    def kept_bytes(self) -> int:
        """Returns the card's memory that the setting takes."""
        return 0

    @property
    @abstractmethod
    def has_models(self) -> bool: ...

    @abstractmethod
    def add(self, model: Any, parameters: Sequence[Tensor]) -> bool:
        """Returns True if the model is new, and its syncs can be changed."""

    @abstractmethod
    def predict(self, base: Setting, timed: Iteration, syncing: Syncing) -> dict[Setting, float]:
        """Returns the settings that add a method to `base`, from the gentlest on.

        Each has the seconds that the iteration would take if its codec took no time.
        """

    @abstractmethod
    def _describe_sync(self) -> tuple[Any, Sequence[Tensor]]:
        """Returns the process group, and tensors that have the shapes and types of the gradients."""

    def use(self, setting: Setting) -> None:
        if setting.method != self._setting.method:
            self._watch = ErrorWatch(self._objects_to_int4)
        self._setting = setting

    def prepare(self, may_use_host_buffer: bool) -> Syncing:
        """Times the plain all-reduce by itself, and chooses the transport."""
        group, parameters = self._describe_sync()
        device, syncing = parameters[0].device, synctimes.time_plain(group, parameters)
        if self._asked == methods.AUTO and any(World(device).gather([self._objects_to_int4()])[0]):
            syncing = replace(syncing, allows_int4=False)
            self._say(f"Compression stops at int8, since {self._describe_objection()}.")
        if may_use_host_buffer and device.type in copyengine.ENGINES and has_all_collectives(group, device):
            syncing = self._choose_transport(group, parameters, syncing)
        return syncing

    def _candidates(self, syncing: Syncing) -> list[Method | None]:
        group, parameters = self._describe_sync()
        allowed = methods.candidates(
            self._asked, syncing.value_bytes, syncing.host_share, syncing.allows_int4
        )
        can_quantize = has_all_collectives(group, parameters[0].device)
        return [
            method
            for method in allowed
            if method not in self._too_coarse and (can_quantize or not methods.is_quantized(method))
        ]

    def _load_kernels(
        self, group: Any, device: torch.device, method: str, types: Iterable[torch.dtype]
    ) -> None:
        communicator = collectives.get_communicator(group, device)
        for dtype in dict.fromkeys(types):
            communicator.prepare(method, dtype)
        if problem := communicator.kernel_problem:
            self._say(f"int8 and int4 run without their fused kernels, which is slower: {problem}.")

    def _choose_transport(self, group: Any, parameters: Sequence[Tensor], syncing: Syncing) -> Syncing:
        communicator = collectives.get_communicator(group, parameters[0].device)
        try:
            communicator.open_host_buffer()
        except Unavailable as why:
            self._say(f"Transport: NCCL. Shared host memory is not used, since {why}.")
            return syncing
        syncing = synctimes.time_host_buffer(group, parameters, syncing)
        assert syncing.plain_s and syncing.host_share
        self._say(fast.compare_transports(syncing.plain_s, syncing.host_share))
        self.uses_host_buffer = syncing.host_share < 1
        if not self.uses_host_buffer:
            communicator.close_host_buffer()
        return syncing

    @property
    def _is_watched(self) -> bool:
        is_rounding = self._asked == methods.AUTO and self._setting.method in methods.SENT_BYTES
        return is_rounding and not torchutil.is_capturing()

    def _begin_sync(self, group: Any, device: torch.device) -> None:
        """Goes one method back if the error is too large. Call it before a pass sends any gradients."""
        if not self._is_watched:
            return
        # Under DDP, each sync of a step rounds the growing sum once more.
        error = self._watch.begin_sync(group, device) * (1 + self.syncs_in_a_step) / 2
        if error > MOST_ERROR:
            self._step_back(
                f"{self._setting.method} added an error of {error:.0%} of the gradients' power, "
                f"and {MOST_ERROR:.0%} is the limit"
            )
        elif self._setting.method == "int4" and self._watch.any_rank_objects:
            self._step_back(self._describe_objection())

    def _step_back(self, why: str) -> None:
        place = methods.LADDER.index(self._setting.method)
        self._too_coarse.update(methods.LADDER[place:])
        gentler = methods.LADDER[place - 1]
        gentler = None if gentler == methods.EXACT and not self.uses_host_buffer else gentler
        Adapter.use(self, replace(self._setting, method=gentler))
        self._say(f"Compression: {fast.name(gentler)} from here on, since {why}.")

    def _objects_to_int4(self) -> bool:
        return bool(optimizers.find_not_elementwise(self._find_optimizers()))

    def _describe_objection(self) -> str:
        name = optimizers.find_not_elementwise(self._find_optimizers()) or "another rank's optimizer"
        return f"{name} is not known to work element by element, and could amplify the noise of int4"


def has_all_collectives(group: Any, device: torch.device) -> bool:
    """Returns False for gloo on cards, which has the all-reduce but not the other collectives."""
    return device.type != "cuda" or "cuda:nccl" in dist.get_backend_config(group)
