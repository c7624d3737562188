"""What the workloads share: their options, torch's own hooks as peers, and a stopwatch. None knows rigd."""

import argparse
import json
import math
import os
import socket
import statistics
import sys
import time
import timeit
from collections.abc import Callable
from contextlib import nullcontext
from pydoc_data.topics import topics
from typing import Any

# Every delay has to be the kernel's, and the simulator would attach as torch is imported.
assert "torch" not in sys.modules
os.environ.pop("RIGD_SIM_DIR", None)

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch.distributed import GradBucket  # type: ignore[attr-defined]  # noqa: E402
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook  # noqa: E402

VALIDATIONS = 20
TIMED_PASSES = 15


def parse_options(steps: int, parser: argparse.ArgumentParser | None = None) -> argparse.Namespace:
    parser = parser or argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--hook", choices=("fp16", "bf16", "powersgd"))
    parser.add_argument("--no-sync", action="store_true", help="never average gradients, as a bound on speed")
    parser.add_argument("--validations", type=int, default=VALIDATIONS)
    parser.add_argument("--turns", help="the socket on which ../turns.py gives this run its turns")
    parser.add_argument("--turn-steps", type=int, default=1)
    parser.add_argument("--time-passes", action="store_true", help="end each turn with a micro-batch's time")
    return parser.parse_args()


def add_hook(model: Any, name: str | None) -> None:
    if name == "fp16":
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif name == "bf16":
        model.register_comm_hook(None, default_hooks.bf16_compress_hook)
    elif name == "powersgd":  # It starts as early as torch allows, at the rank that its paper uses for text.
        state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=4, start_powerSGD_iter=2)
        model.register_comm_hook(state, _one_bucket_at_a_time)


def _one_bucket_at_a_time(state: Any, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Over gloo, PowerSGD starts collectives from callbacks, and those of two buckets would cross."""
    future = powerSGD_hook.powerSGD_hook(state, bucket)
    future.wait()
    return future


def load_prose(tokenizer: Any, context: int) -> torch.Tensor:
    """Returns Python's own help topics, as shuffled pieces of this many tokens."""
    paragraphs = dict.fromkeys(
        " ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n")
    )
    pieces = torch.tensor(tokenizer("\n".join(paragraphs), verbose=False).input_ids).unfold(
        0, context, context
    )
    return pieces[torch.randperm(len(pieces), generator=torch.Generator().manual_seed(0))]


def rate_share(step: int, steps: int) -> float:
    """Warms up over a twentieth of the run, and then follows a cosine down to a tenth."""
    return min(1, (step + 1) / (steps / 20)) * (0.55 + 0.45 * math.cos(math.pi * step / steps))


class Stopwatch:
    """Runs from the first step. It stops for validation, which the ranks share, and for other runs' turns."""

    def __init__(
        self,
        model: torch.nn.Module,
        options: argparse.Namespace,
        loss: Callable[[], float],
        one_pass: Callable[[], object] | None = None,
    ) -> None:
        """With `one_pass`, a turn reports the time of that call instead of its median step."""
        self._one_pass = one_pass
        self._model, self._options, self._loss = model, options, loss
        self._bytes = sum(4 * parameter.numel() for parameter in model.parameters())
        self._steps_s: list[float] = []
        self._curve: list[tuple[float, float]] = []
        self._turns = socket.socket(socket.AF_UNIX) if options.turns and not dist.get_rank() else None
        dist.barrier()
        if self._turns:
            self._turns.connect(options.turns)
            self._turns.recv(1)
        dist.barrier()
        self._since = time.perf_counter()

    def after_step(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self._steps_s.append(time.perf_counter() - self._since)
        if len(self._steps_s) % max(1, self._options.steps // self._options.validations) == 0:
            self._model.eval()
            with torch.no_grad():
                loss = torch.tensor(self._loss() / dist.get_world_size())
            dist.all_reduce(loss)
            self._curve.append((sum(self._steps_s), float(loss)))
            self._model.train()
        if self._options.turns and len(self._steps_s) % self._options.turn_steps == 0:
            self._wait_for_turn()
        self._since = time.perf_counter()

    def _wait_for_turn(self) -> None:
        dist.barrier()
        steps_s = self._steps_s[-self._options.turn_steps :]
        times_s = timeit.repeat(self._one_pass, repeat=TIMED_PASSES, number=1) if self._one_pass else steps_s
        if self._turns:
            self._turns.sendall(f"{statistics.median(times_s)} {self._bytes}".encode())
            self._turns.recv(1)
        dist.barrier()

    def report(self) -> None:
        later_s = self._steps_s[len(self._steps_s) // 3 :]
        figures = {
            "seconds": sum(self._steps_s),
            "step_s": sum(later_s) / len(later_s),
            "last_step_s": statistics.mean(later_s[len(later_s) // 2 :]),
            "curve": self._curve,
            "bytes": self._bytes,
        }
        if dist.get_rank() == 0:
            print("\n" + json.dumps(figures), flush=True)
        dist.barrier()
        time.sleep(0.3)  # gloo's threads finish with a collective a moment after it returns.


def train(
    net: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    options: argparse.Namespace,
    loss_of: Callable[[torch.nn.Module, torch.Generator, bool], torch.Tensor],
) -> None:
    """Runs an ordinary DDP loop. `loss_of` draws a batch, for training or else for validation."""
    dist.init_process_group("cpu:gloo,cuda:nccl" if next(net.parameters()).is_cuda else "gloo")
    model = torch.nn.parallel.DistributedDataParallel(net)
    add_hook(model, options.hook)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: rate_share(step, options.steps))
    order = torch.Generator().manual_seed(1000 * (options.seed + 1) + dist.get_rank())

    def validate() -> float:
        return float(loss_of(net, torch.Generator().manual_seed(dist.get_rank()), False))

    def one_pass() -> None:
        """Runs a micro-batch forward and backward, with no sync and no change of any gradient."""
        torch.autograd.grad(loss_of(net, torch.Generator(), True), list(net.parameters()))

    watch = Stopwatch(net, options, validate, one_pass if options.time_passes else None)
    for _ in range(options.steps):
        with model.no_sync() if options.no_sync else nullcontext():
            loss_of(model, order, True).backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        watch.after_step()
    watch.report()
