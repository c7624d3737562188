"""Ordinary DDP loops in many styles, each run under the patches and as written by hand, by forked pairs."""

import atexit
import gc
import json
import os
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import devices
import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from rigd.runtime.unedited.entry import attach

K = 3
STEPS = 12


def clip_by_hand(parameters):
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad.clamp_(-0.01, 0.01)


def clip_in_two(parameters):
    norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters])
    nn.utils.clip_grads_with_norm_(parameters, 0.1, norm)


CLIPS = {
    "norm": lambda parameters: float(nn.utils.clip_grad_norm_(parameters, 0.1)),
    "value": lambda parameters: nn.utils.clip_grad_value_(parameters, 0.01),
    "in two": clip_in_two,
    "by hand": clip_by_hand,
    "unguarded": lambda parameters: [parameter.grad.clamp_(-1, 1) for parameter in parameters],
    None: lambda parameters: None,
}


class Net(nn.Module):
    def __init__(self, pass_s):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Tanh())
        self.head = nn.Linear(16, 1)
        self.calls, self.pass_s = 0, pass_s

    def forward(self, inputs):
        if self.pass_s:
            time.sleep(self.pass_s)
            self.calls += 1
        return {"out": self.head(self.body(inputs)) * (1 + self.calls / 100)}


def train(k=1, passes=1, steps=STEPS, **style):
    """With k = 1 this is the user's script. With more, it is the loop that they would have written."""
    if "loop" in style:
        import odd_loops

        return {"weights": nn.ModuleList(getattr(odd_loops, style["loop"])(k)).state_dict()}
    torch.manual_seed(0)
    net = Net(style.get("pass_s"))
    if style.get("ddp", {}).get("find_unused_parameters"):
        net.spare = nn.Parameter(torch.ones(1))
    model = wrapped = DistributedDataParallel(net, **style.get("ddp", {}))
    syncs = []
    if style.get("count"):
        wrapped.register_comm_hook(
            None, lambda group, bucket: syncs.append(1) or allreduce_hook(group, bucket)
        )
    if style.get("compile"):
        model = torch.compile(model, backend="eager")
    parameters = list(net.parameters())
    optimizers = [
        torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01, fused=style.get("fused"))
    ]
    if style.get("two") or style.get("turns"):
        optimizers = [
            torch.optim.SGD(net.body.parameters(), lr=0.1),
            torch.optim.Adam(net.head.parameters(), 0.01),
        ]
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizers[0], steps, eta_min=0.001)
    scaler = torch.amp.GradScaler(
        devices.DEVICE, init_scale=1024, growth_interval=2, enabled=bool(style.get("scaler"))
    )
    torch.manual_seed(1 + dist.get_rank())
    collectives = dist.group.WORLD._get_sequence_number_for_group

    def backward(step, sync):
        with nullcontext() if sync else wrapped.no_sync():
            loss = (model(torch.randn(6, 8))["out"] - 1).square().mean()
            scaler.scale(loss * (1e38 if style.get("overflow") == step else 1) / k).backward()

    def zero():
        if style.get("zero") == "none":
            for parameter in parameters:
                parameter.grad = None
        else:
            for each in [net] if style.get("zero") == "module" else optimizers:
                each.zero_grad(set_to_none=style.get("zero") != "fill")

    for step in range(steps):
        last, before = (step + 1) % k == 0, collectives()
        if step in style.get("discards", ()):
            kept = [parameter.grad for parameter in parameters]
            if k > 1:
                zero()
            backward(step, False)
            zero()
            for parameter, gradient in zip(parameters, kept, strict=True) if k > 1 else ():
                parameter.grad = gradient
        count = passes - (step == style.get("short"))
        for number in range(count):
            backward(step, last and (number == count - 1 or not style.get("no_sync")))
            if step >= style.get("peeks_from", steps) and dist.get_rank() == 0:
                parameters[0].grad.norm()
        if style.get("decay"):
            parameters[0].data.mul_(0.99)
        if last:
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
            CLIPS[style.get("clip")](parameters)
            for optimizer in [optimizers[step % 2]] if style.get("turns") else optimizers:
                if not style.get("no_step"):
                    scaler.step(optimizer)
            scaler.update()
            if style.get("turns"):
                optimizers[step % 2].zero_grad()
            else:
                zero()
        optimizers[0]._opt_called = True
        schedule.step()
        per_step = collectives() - before
        if style.get("evaluate") and step % 2:
            model.eval()
            with torch.no_grad():
                model(torch.ones(2, 8))
            model.train()
    return {
        "weights": net.state_dict(),
        "lr": schedule.get_last_lr()[0],
        "scale": scaler.get_scale(),
        "syncs": len(syncs),
        "collectives": per_step,
    }


ACCUM = {"accumulate": True, "sizing": {"accum": K}}
EXACT = {
    "plain": {"count": True},
    **{f"clip {name}": {"clip": name} for name in ("norm", "value", "in two", "by hand")},
    **{f"zero {name}": {"zero": name} for name in ("none", "module", "fill")},
    "scaler": {"scaler": True, "clip": "norm", "overflow": 4},
    "fused scaler": {"scaler": True, "fused": True, "overflow": 7},
    "two optimizers": {"two": True, "scaler": True},
    "evaluation": {"evaluate": True},
    "compiled": {"compile": True, "clip": "norm", "evaluate": True},
    "accumulates": {"passes": 2, "short": 4},
    "accumulates with no_sync": {"passes": 3, "no_sync": True, "count": True},
    "discards once": {"passes": 2, "no_sync": True, "discards": (4,)},
    "bucket views": {"ddp": {"gradient_as_bucket_view": True}, "zero": "fill"},
    "unused": {"ddp": {"find_unused_parameters": True}},
    "left over": {"steps": 14},
}
ODD_BUT_EXACT = ("static_graph", "closure", "two_paces", "sparse", "one_model_after_another", "graphed")
# NCCL cannot add sparse gradients, and only a card has CUDA graphs.
ONLY_ON = {"sparse": "cpu", "fix sparse": "cpu", "graphed": "cuda"}
REFUSED = {
    "turns": {"turns": True},
    **{
        name: {"loop": name}
        for name in ("lbfgs", "gan", "clips_each_pass", "sets_gradients", "shared_by_turns")
    },
    "no step": {"no_step": True},
    "decay": {"decay": True},
    "unguarded": {"clip": "unguarded"},
    "discards always": {"discards": range(STEPS)},
    "discards a mixed sum": {"discards": (4,), "zero": "none"},
}
UNSYNCED = {"passes": 4, "ddp": {"broadcast_buffers": False}, "clip": "norm"}
OVERFLOWS = {**UNSYNCED, "short": 5, "scaler": True, "overflow": 0}
CASES = {
    **{name: (ACCUM, style, {**style, "k": K}) for name, style in EXACT.items()},
    **{name: (ACCUM, style, None) for name, style in REFUSED.items()},
    **{name: (ACCUM, {"loop": name}, {"loop": name, "k": K}) for name in ODD_BUT_EXACT},
    **{
        f"fix {name}": ({"fix_sync": True}, {"loop": name}, {"loop": name})
        for name in ("sparse", "gan", "lbfgs")
    },
    "global batch without no_sync": (
        {"accumulate": True, "sizing": {"global_batch": 72, "micro_batch": 6}},
        {"passes": 2, "clip": "norm"},
        {"passes": 2, "clip": "norm", "k": K},
    ),
    "observed": ({}, {"passes": 2}, {"passes": 2}),
    "auto": (
        {"accumulate": True, "sizing": {"efficiency": 0.99999, "max_accum": K}},
        {"pass_s": 0.001, "passes": 2, "no_sync": True},
        {"pass_s": 0.001, "passes": 2, "no_sync": True, "k": K},
    ),
    "global batch": (
        {"accumulate": True, "sizing": {"global_batch": 72, "micro_batch": 6}},
        {"passes": 2, "no_sync": True},
        {"passes": 2, "no_sync": True, "k": K},
    ),
    "fix": (
        {"fix_sync": True},
        OVERFLOWS,
        OVERFLOWS,
    ),
    "fix and accumulate": ({**ACCUM, "fix_sync": True}, UNSYNCED, {**UNSYNCED, "k": K}),
    "fix unsafe": ({"fix_sync": True}, {**UNSYNCED, "peeks_from": 0}, UNSYNCED),
    "fix unsafe later": ({"fix_sync": True}, {**UNSYNCED, "peeks_from": 5}, None),
    **{name: ({"compress": name}, {}, {}) for name in ("bf16", "fp16")},
}


def can_run(name, device):
    return ONLY_ON.get(name, device) == device


def rank_main(folder, rank, asked, style, loop):
    os.chdir(folder)
    os.dup2(os.open(folder / f"said{rank}", os.O_WRONLY | os.O_CREAT), 2)
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", RIGD_ALLOW_CPU="1")
    if asked is not None:
        nothing = (
            "filled_accum",
            "driver_version",
            "kept",
            "kept_gain",
            "noise_scale",
            "settled",
            "foreseen",
            "trace_folder",
            "compress",
        )
        off = ("fast", "kept_grows", "accumulate", "measure", "fix_sync", "mark_ranges")
        brief = {
            "sizing": {},
            "prefix": "rigd: ",
            "rig": [],
            "folder": str(folder),
            "ranks": 2,
            "cards": 2,
            "observe": True,
        }
        brief |= {"stall_s": 100, **dict.fromkeys(nothing), **dict.fromkeys(off, False), **asked}
        os.environ["RIGD_BRIEF"] = json.dumps(brief)
        attach.on_torch(torch)
    devices.join(f"file://{folder}/store", rank, 2)
    torch.save(loop(**style), folder / f"result{rank}.pt")
    devices.leave()


def pair(folder, asked, style, loop=train):
    folder.mkdir()
    for rank in range(2):
        if not os.fork():
            atexit._clear()
            # After a fork torch remakes its pool without a lock, so do it while this thread is alone.
            torch.set_num_threads(1)
            try:
                rank_main(folder, rank, asked, style, loop)
            except Exception as error:
                sys.last_value = error
                sys.excepthook(*sys.exc_info())
            atexit._run_exitfuncs()
            os._exit(int(hasattr(sys, "last_value")))
    codes = sorted(os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(2))
    (folder / "codes").write_text(json.dumps(codes))


def run_pairs(pairs):
    """Runs `pair` with each of these arguments. On cards most of the time goes into starting CUDA."""
    torch.set_num_threads(1)
    gc.freeze()
    at_once = 1 if devices.DEVICE == "cpu" else max(1, os.cpu_count() // 2)
    for number, (name, *rest) in enumerate(pairs):
        if number >= at_once:
            os.wait()
        if not os.fork():
            pair(Path(name).absolute(), *rest)
            os._exit(0)
    for _ in pairs[:at_once]:
        os.wait()


if __name__ == "__main__":
    if devices.DEVICE == "cpu":  # Each child then need not load the compiler. It would start CUDA.
        torch.set_num_threads(1)
        torch.compile(lambda value: value + 1, backend="eager")(torch.ones(1))
    cases = {name: each for name, each in CASES.items() if can_run(name, devices.DEVICE)}
    run_pairs(
        [(f"{name}.patched", asked, style) for name, (asked, style, _) in cases.items()]
        + [(f"{name}.by hand", None, style) for name, (*_, style) in cases.items() if style is not None]
    )
