"""Loops with fully_shard under --fast and without it, run by forked pairs. The argument names a case.

Timings would make the tuner's choice uncertain, so most cases have it settle on a given setting.
"""

import sys

import generated_sharded
import torch
import torch.distributed as dist
from devices import DEVICE
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

from rigd.costmodel import iterations
from rigd.costmodel.fast import Setting
from rigd.runtime.sync import memory
from rigd.runtime.sync.tuner import Tuner
from rigd.runtime.unedited.accumulate import owed
from rigd.runtime.unedited.entry import attach

WIDTH, BLOCKS, PASSES, STEPS = 128, 3, 3, 9
BLOCK_BYTES = 4 * (WIDTH + 1) * WIDTH
KEEP, ROUND = Setting(drops_syncs=True), Setting("int8", rounds_weights=True)


def settling_on(setting, loop):
    def choose(tuner, _):
        tuner.is_tuning = False
        return setting

    def run(**style):
        attach.on_fsdp(None)
        iterations.MOST_TIMED = 1
        Tuner._choose_next = choose
        return loop(**style)

    return run


class Packed(nn.Module):
    """Its frozen weights are bits that pose as floats, NaNs among them."""

    def __init__(self):
        super().__init__()
        bits = torch.randint(-(2**31), 2**31, (WIDTH, WIDTH), dtype=torch.int32)
        self.weight, self.checksum = (
            nn.Parameter(bits.view(torch.float32), requires_grad=False),
            int(bits.sum()),
        )

    def forward(self, inputs):
        assert int(self.weight.view(torch.int32).sum()) == self.checksum
        return inputs + 0


class Layer(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs).tanh()


def layers(how=None, steps=STEPS, passes=PASSES):
    """Returns the shards, and the sum of the first layer's weights as each kind of pass saw it."""
    torch.manual_seed(0)
    net, rank, seen = nn.Sequential(*(Layer(WIDTH, WIDTH) for _ in range(BLOCKS))), dist.get_rank(), {}
    first, options = net[0], {"mesh": dist.init_device_mesh(DEVICE, (2,))}
    if how == "packed":
        first.packed = Packed()
        first.register_forward_hook(lambda _module, _inputs, output: first.packed(output))
    elif how == "frozen":
        net[1].requires_grad_(False)
        net[2].weight.requires_grad_(False)
    elif how == "bf16":
        options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)
    elif how == "hsdp":
        options["mesh"] = dist.init_device_mesh(DEVICE, (2, 1), mesh_dim_names=("copies", "shards"))
    elif how == "offload":
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=False)
    elif how == "writes":  # FSDP drops this change as it frees the gathered weights.
        net[1].register_forward_pre_hook(lambda layer, _: layer.bias.detach().mul_(2) is None or None)
    elif how == "compiled":
        for layer in net:
            layer.compile(backend="aot_eager")

    def look(_module, _inputs, output):
        weight = first.weight
        seen["forward" if torch.is_grad_enabled() else "evaluation"] = weight.detach().clone()
        if output.requires_grad:
            output.register_hook(lambda _: seen.update(backward=weight.detach().clone()))

    if how != "compiled":
        first.register_forward_hook(
            lambda module, inputs, output: (look(module, inputs, output), output + 0)[1]
        )
    for module in (*net, net):
        fully_shard(module, **options)
    if how == "own hook":
        first.set_all_reduce_hook(lambda gradients: gradients.clamp_(-0.001, 0.001))
    optimizer = torch.optim.SGD([each for each in net.parameters() if each.requires_grad], 0.1)
    if how == "steps in backward":
        first.weight.register_post_accumulate_grad_hook(lambda each: each.grad.mul_(0.5) is None or None)
    own_peak_bytes = 10**6
    memory.GAUGES[DEVICE] = lambda _: (10**7, own_peak_bytes)
    owed.PATIENCE_S = 0
    torch.manual_seed(1 + rank)
    for step in range(steps):
        for number in range(passes):
            common = 10 * (1 - 2 * rank) if how == "cancelling" else 0
            output = net(
                torch.randn(16, WIDTH, generator=torch.Generator().manual_seed(step) if common else None)
            )
            ((output.float() - 1).square().mean() * (common + 0.1 if common else 1)).backward()
            if (how, rank, number) == ("lone read", 0, 0) and step == STEPS - 3:
                first.weight.grad.to_local().norm()
            if (how, rank, number) == ("permutes", 1, 0):
                rows = net[1].weight.data.to_local()
                rows.copy_(rows.roll(1, 0))
            if (how, rank, number) == ("always reads", 0, 0):
                seen[step] = first.weight.grad.to_local().norm()
            if (how, rank, number, step) == ("longer batch", 1, 0, STEPS - 3):
                own_peak_bytes = 8.25 * 10**6 + 2 * BLOCKS * BLOCK_BYTES - 2.5 * BLOCK_BYTES
        if step == steps - 1:
            with torch.no_grad():
                net(torch.ones(1, WIDTH))
            seen["stored"] = first.weight.detach().full_tensor().clone()
        optimizer.step()
        optimizer.zero_grad()
    shards = {name: each.to_local() for name, each in net.state_dict().items() if "packed" not in name}
    return {"shards": shards, "seen": seen}


FAST = {"fast": True}
# Each case has the brief, the setting, and the loop's arguments.
CASES = {
    "kept": (FAST, KEEP, {}),
    "none kept": ({**FAST, "keep_gathered_bytes": 0}, Setting(), {}),
    "some kept": ({**FAST, "keep_gathered_bytes": 2 * BLOCK_BYTES}, KEEP, {}),
    "rounded": (FAST, ROUND, {}),
    "rounded and kept": (FAST, Setting("int4", True, True), {}),
    "named": ({"compress": "int4"}, Setting("int4"), {}),
    "packed": (FAST, ROUND, {"how": "packed"}),
    "cancelling": (FAST, Setting("int4"), {"how": "cancelling"}),
    **{
        how: (FAST, KEEP, {"how": how})
        for how in (
            *("frozen", "bf16", "compiled", "hsdp", "offload", "own hook", "steps in backward"),
            *("lone read", "always reads", "longer batch", "writes", "permutes"),
        )
    },
}

if __name__ == "__main__":
    from unedited import run_pairs

    name = sys.argv[1]
    if name in CASES:
        (asked, setting, style), loop = CASES[name], layers
    else:
        how, seed = name.split()
        setting = KEEP if how == "exact" else Setting("int8", int(seed) % 2 == 0, True)
        asked, loop = FAST, generated_sharded.train
        style = {"seed": int(seed), **({} if how == "exact" else {"width": 129})}
    run_pairs(
        [
            (f"{name}.patched", asked, style, settling_on(setting, loop)),
            (f"{name}.by hand", None, style, loop),
        ]
    )
