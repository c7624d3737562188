"""Makes a real CPU job feel its simulated cards: slow links, and a speed that follows the cap."""

import atexit
import functools
import gc
import os
import random
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.nn.parallel import DistributedDataParallel
from torch.torch_version import TorchVersion

from rigd.costmodel import steptime
from rigd.runtime.unedited.patching import patch
from rigd.sim import as_cpu
from rigd.sim.hardware import FOLDER_VARIABLE, Hardware

CONTEXT_MIB = 1500
NOISE_ROOM = 3  # The room for noise, in standard deviations.


def attach(_torch: object) -> None:
    if FOLDER_VARIABLE not in os.environ:
        return
    # Without this, each rank would spend most of a second of the shared CPU on exiting. Later versions of
    # torch call it a leak.
    if TorchVersion(torch.__version__) < "2.14":
        atexit.register(gc.freeze)
    hardware = Hardware(os.environ[FOLDER_VARIABLE])
    by_id = {name: board for board in hardware.boards for name in (board.uuid, str(board.index))}
    boards = [by_id[name] for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name in by_id]
    if not boards:
        return
    own = boards[place := int(os.environ.get("LOCAL_RANK", "0")) % len(boards)]
    as_cpu.attach(boards, place)
    hardware.attach(own, os.getpid(), CONTEXT_MIB)

    # The CPU at full speed stands for the job's fastest card at its default limit.
    fastest_tflops = max(board.tflops for board in boards)
    ranks_per_core = max(1.0, len(boards) / len(os.sched_getaffinity(os.getppid())))
    jitter = random.Random()  # A generator of its own leaves the script's random numbers alone.

    def speed() -> float:
        # A step cannot be faster than the CPU, so a noisy card is slower throughout, to vary both ways.
        stretch = jitter.gauss(1, own.noise) * (1 + NOISE_ROOM * own.noise)
        return own.tflops / fastest_tflops * own.speed(hardware.state(own)) / stretch

    _pace_compute(speed, ranks_per_core)
    if len(boards) > 1:
        _slow_links(
            _Link([hardware.wires(board) for board in boards], fastest_tflops * 1e12 * ranks_per_core)
        )


def _pace_compute(speed: Callable[[], float], ranks_per_core: float) -> None:
    """Puts the extra time that a slower card would have taken before each backward pass."""
    paced_at: float | None = None

    def paced(backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        nonlocal paced_at
        if paced_at is not None:
            time.sleep(max(0, (time.thread_time() - paced_at) * ranks_per_core * (1 / speed() - 1)))
        paced_at = time.thread_time()
        backward(*args, **kwargs)

    patch(torch.autograd, "backward", paced)


class _Link:
    """The job's slowest link, slowed by the factor by which the CPU is slower than the card."""

    def __init__(self, paths: list[list[steptime.Wire]], card_flops: float) -> None:
        slowest = steptime.bottleneck(paths)
        assert slowest
        self._bytes_per_s = slowest.busbw_gb_per_s * 1e9 * _core_flops() / card_flops
        self._in_use = threading.Lock()

    def carry(self, size_bytes: int, ranks: int) -> None:
        with self._in_use:  # The link carries one bucket after another.
            time.sleep(steptime.ring_bytes(size_bytes, ranks) / self._bytes_per_s)


def _core_flops() -> float:
    """Measures one core's FLOPS by CPU time, which other ranks on that core do not disturb.

    It draws no random numbers.
    """
    side, threads = 256, torch.get_num_threads()
    matrix = torch.ones(side, side)
    torch.set_num_threads(1)
    times_s = []
    for _ in range(20):
        started = time.thread_time()
        torch.mm(matrix, matrix)
        times_s.append(time.thread_time() - started)
    torch.set_num_threads(threads)
    return 2 * side**3 / max(min(times_s), 1e-5)


class _DelayedWork:
    def __init__(self, work: Any, future: "torch.futures.Future[Any]") -> None:
        self._work, self._future = work, future

    def get_future(self) -> "torch.futures.Future[Any]":
        return self._future

    def is_completed(self) -> bool:
        return self._future.done()

    def wait(self, *args: Any, **kwargs: Any) -> bool:
        self._work.wait(*args, **kwargs)
        self._future.wait()
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)


def _slow_links(link: _Link) -> None:
    all_reduce = dist.all_reduce
    tried: weakref.WeakSet[Any] = weakref.WeakSet()

    @functools.wraps(all_reduce)
    def delayed_all_reduce(
        tensor: Any, op: Any = dist.ReduceOp.SUM, group: Any = None, async_op: bool = False
    ) -> Any:
        work = all_reduce(tensor, op, group, async_op)
        carry = functools.partial(
            link.carry, tensor.numel() * tensor.element_size(), dist.get_world_size(group)
        )
        if work is None:
            return carry()

        def delay(done: "torch.futures.Future[Any]") -> Any:
            value = done.value()
            carry()
            return value

        return _DelayedWork(work, work.get_future().then(delay))

    def hook_first(pre_forward: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        # DDP's own all-reduce is in C++. Any other hook is in place by now, and calls the one above.
        hooked = getattr(model, "_comm_hooks", True) or model in tried
        if torch.is_grad_enabled() and not hooked:
            tried.add(model)
            with suppress(RuntimeError):  # it has one of torch's built-in hooks
                own = model.process_group is not dist.group.WORLD  # The default group cannot be pickled.
                model.register_comm_hook(model.process_group if own else None, _mean_hook)
        return pre_forward(model, *args, **kwargs)

    # gloo's threads free these callbacks after the script has moved on, and abort if Python is ending.
    atexit.register(time.sleep, 0.25)
    dist.all_reduce = delayed_all_reduce
    if hasattr(DistributedDataParallel, "_pre_forward"):
        patch(DistributedDataParallel, "_pre_forward", hook_first)


def _mean_hook(group: Any, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    work: Any = dist.all_reduce(bucket.buffer().div_(dist.get_world_size(group)), group=group, async_op=True)
    return work.get_future().then(lambda done: done.value()[0])  # type: ignore[no-any-return]


def attach_torchrun(run: Any) -> None:
    """Lets `--nproc-per-node gpu` and `auto` count the simulated cards."""
    cards = str(len(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")))
    patch(
        run, "determine_local_world_size", lambda count, how: count(cards if how in ("gpu", "auto") else how)
    )
