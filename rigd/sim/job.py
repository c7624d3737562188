"""Makes a real CPU job feel its simulated cards: slow links, and a speed that follows the cap."""

import atexit
import gc
import os
import random
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.torch_version import TorchVersion

from rigd.costmodel import steptime
from rigd.runtime.unedited.patching import patch
from rigd.sim import as_cpu, copyengine, memory, slowlinks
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
    if hardware.host.is_cuda_dead:
        patch(torch.autograd, "backward", _fail_to_start)
        patch(torch.cuda, "set_device", _fail_to_start)
        return
    hardware.attach(own, os.getpid(), CONTEXT_MIB)
    memory.attach(own.memory_mib * 2**20)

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
        slowest = steptime.bottleneck([hardware.wires(board) for board in boards])
        assert slowest
        # The link is slowed by the factor by which the CPU is slower than the card.
        cpu_share = _core_flops() / (fastest_tflops * 1e12 * ranks_per_core)
        slowlinks.attach(slowest.busbw_gb_per_s * 1e9 * cpu_share)
        copyengine.attach(slowest.copy_gb_per_s * 1e9 * cpu_share)


def _fail_to_start(*_: object, **__: object) -> None:
    raise RuntimeError("CUDA unknown error")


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


def attach_torchrun(run: Any) -> None:
    """Lets `--nproc-per-node gpu` and `auto` count the simulated cards."""
    cards = str(len(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")))
    patch(
        run, "determine_local_world_size", lambda count, how: count(cards if how in ("gpu", "auto") else how)
    )
