"""Ordinary DDP loops under --fast, --compress and --accum auto, and without them, run by forked pairs."""

import copy
import itertools
import json
import pickle
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from rigd.sim import copyengine, slowlinks

NOISY_STEPS = 121
TUNED = 40  # The tuner has settled after this many steps, even if it times every method six times.
FOR_K_OF_4 = 6e3  # A link of so many bytes a second needs k = 4, even where a busy host slows each pass.


def slow_down(link):
    """Gives the pair a link of so many bytes a second."""
    if link:
        slowlinks.attach(link)


class Mixed(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.words = nn.Embedding(200, 48, sparse=sparse)
        self.picture = nn.Conv2d(48, 32, 3).to(memory_format=torch.channels_last)
        self.head = nn.Linear(32, 1)
        self.spare = nn.Linear(70, 70)

    def forward(self, tokens):
        return self.head(self.picture(self.words(tokens).permute(0, 3, 1, 2)).mean((2, 3)))


def mixed(sparse=False, **ddp):
    """Only the first 100 words occur, and one rank's loss overflows in one step."""
    torch.manual_seed(0)
    net = Mixed(sparse)
    first = copy.deepcopy(net.state_dict())
    model = DistributedDataParallel(net, find_unused_parameters=True, **ddp)
    optimizer = (
        torch.optim.SGD(net.parameters(), 0.05) if sparse else torch.optim.Adam(net.parameters(), 0.003)
    )
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    torch.manual_seed(1 + dist.get_rank())
    for step in range(8):
        loss = (model(torch.randint(100, (8, 4, 4))) - 1).square().mean()
        scaler.scale(loss * (1e38 if (step, dist.get_rank()) == (3, 1) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    moved = {name: weights - first[name] for name, weights in net.state_dict().items()}
    return {"moved": moved, "scale": scaler.get_scale(), "traces": b"rigd" in pickle.dumps(model)}


def wide(
    link=None, steps=12, passes=1, pass_s=0.002, hook_at=None, cancels=0, apart=False, join=False, copies=None
):
    slow_down(link)
    if copies:
        copyengine.attach(copies)
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Linear(128, 128))
    rank, calls = dist.get_rank(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1 * (1 + rank * apart))
    common = torch.randn(128, 128) * cancels * (1 - 2 * rank)
    torch.manual_seed(1 + rank)
    with model.join() if join else nullcontext():
        for step in range(steps - rank * join):
            if step == hook_at:
                model.register_comm_hook(
                    None, lambda _, bucket: calls.append(1) or allreduce_hook(None, bucket)
                )
            if hook_at == "built in" and not step:
                model._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
            for _ in range(passes):
                loss = (model(torch.randn(32, 128)) - 1).square().mean() + (
                    model.module.weight * common
                ).sum()
                time.sleep(pass_s)
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return {"weights": model.module.state_dict(), "calls": len(calls)}


def joining(batches, steps_before=0, link=None):
    """Returns each step's mean gradient, which is 1 if DDP divides by the ranks that have not joined."""
    slow_down(link)
    model, means = DistributedDataParallel(nn.Linear(128, 128, bias=False)), []
    optimizer = torch.optim.SGD(model.parameters(), 0)

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.ones(1, 128)).sum().backward()
            optimizer.step()
            means.append(float(model.module.weight.grad.mean()))

    train(steps_before)
    with model.join(divide_by_initial_world_size=False):
        train(batches[dist.get_rank()])
    return means[steps_before:]


def pruned():
    """Half of the weights are zero, and from the third step on a mask keeps their gradients zero."""
    torch.manual_seed(0)
    net = nn.Linear(128, 128)
    keep, model = torch.rand(128, 128) < 0.5, DistributedDataParallel(net)
    torch.manual_seed(1 + dist.get_rank())
    for step in range(6):
        if step in (0, 2):
            optimizer = torch.optim.AdamW(net.parameters())
        if step == 2:
            net.weight.data.mul_(keep)
            net.weight.register_hook(lambda gradient: gradient * keep)
        model(torch.randn(32, 128)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return {"is zero": net.weight == 0, "is pruned": ~keep}


class Whitening(torch.optim.SGD):
    """Nothing is known of it, though its parent works element by element."""


def unknown_optimizer(from_step=0, only_on=(0, 1), in_loop=False, steps=TUNED // 2):
    slow_down(SLOW)
    net = nn.Linear(128, 128)
    optimizer = torch.optim.AdamW(net.parameters())
    if in_loop:
        from rigd.train import Loop

        optimizer = Whitening(net.parameters()) if from_step == 0 else optimizer
        loop = Loop(net, lambda batch: net(batch).square().mean(), accum=1)
        for _ in loop.steps(list(torch.randn(2 * steps, 8, 128))):
            optimizer.step()
        return json.loads(Path("report.json").read_text())["plan"] if not dist.get_rank() else {}
    model = DistributedDataParallel(net)
    for step in range(steps):
        if step == from_step and dist.get_rank() in only_on:
            _other = Whitening([torch.zeros(1, requires_grad=True)])
        model(torch.randn(32, 128)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return {}


def without_triton():
    """The CPU poses as a device that has kernels, and one rank lacks a tool to build them."""
    from rigd.runtime.collectives import kernelbuild

    kernelbuild.DEVICE_TYPES.add("cpu")
    kernelbuild._try = lambda *_: "Triton needs a C compiler. Install gcc" if dist.get_rank() else None
    return wide(steps=3)


def warming_up():
    """Its first forward pass takes far longer than the all-reduce, as one that compiles does."""
    slow_down(SLOW)
    net = nn.Linear(128, 128)
    pauses_s = [1]
    net.register_forward_hook(lambda *_: time.sleep(pauses_s.pop() if pauses_s else 0))
    model, optimizer = DistributedDataParallel(net), torch.optim.SGD(net.parameters(), 0.1)
    for _ in range(TUNED // 2):
        (model(torch.randn(32, 128)) - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return {}


def odd(how):
    """One rank tries the model alone before the first step, or a part of rigd fails on some ranks."""
    from rigd.runtime.sync import synctimes
    from rigd.runtime.unedited import script
    from rigd.runtime.unedited.observe import reporter

    script.GIVING_UP_PATIENCE_S = 1
    slow_down(10 * SLOW)
    model = DistributedDataParallel(nn.Linear(128, 128))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if how == "report fails" and dist.get_rank():
        reporter.Observation = None
    elif how == "all fail" or (how == "one fails" and dist.get_rank()):
        synctimes.time_plain = None
    elif how == "alone" and dist.get_rank():
        model(torch.ones(128))
    dist.barrier()
    for _ in range(10):
        model(torch.ones(128)).sum().backward()
        optimizer.step()
    return {}


def slow_codecs():
    """Every method takes longer than the plain all-reduce."""
    from rigd.runtime import collectives

    all_reduce = collectives.all_reduce
    collectives.all_reduce = lambda *args, **kwargs: time.sleep(0.15) or all_reduce(*args, **kwargs)
    return wide(link=10 * SLOW, steps=TUNED)


def two_models():
    """A large generator and a small critic, whose optimizers take turns."""
    slow_down(SLOW)
    torch.manual_seed(0)
    generator, critic = (DistributedDataParallel(nn.Linear(128, width)) for width in (128, 1))
    for_generator, for_critic = (torch.optim.SGD(each.parameters(), 0.01) for each in (generator, critic))
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(TUNED):
        fake = generator(torch.randn(4, 128))
        for_critic.zero_grad()
        for inputs in (torch.randn(4, 128), fake.detach()):
            critic(inputs).square().mean().backward()
        for_critic.step()
        for_generator.zero_grad()
        (critic(fake) - 1).square().mean().backward()
        for_generator.step()
    return [generator.state_dict(), critic.state_dict()]


def logs_a_gradient(steps=24):
    """It accumulates without no_sync, and in its last step but two rank 0 reads a gradient between passes."""
    from rigd.runtime.unedited.accumulate import owed

    owed.PATIENCE_S = 0
    slow_down(20 * SLOW)
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Linear(128, 128))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    torch.manual_seed(1 + dist.get_rank())
    for step, number in itertools.product(range(steps), range(3)):
        model(torch.randn(4, 128)).square().mean().backward()
        if (step, number, dist.get_rank()) == (steps - 3, 1, 0):
            model.module.weight.grad.norm()  # the lone read
        if number == 2:
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


def cached_loss(link=None):
    """The passes run inside a hook of the loss's backward call, as in sentence-transformers."""
    slow_down(link)
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Linear(128, 128))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(1 + dist.get_rank())

    @torch.enable_grad()
    def replay(scale):
        for part in torch.randn(2, 16, 128):
            ((model(part) - 1).square().mean() * scale).backward()

    for _ in range(TUNED):
        loss = torch.ones((), requires_grad=True)
        loss.register_hook(replay)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def late_to_ask():
    """Asks for the future of an all-reduce that gloo has ended, and that the slow link has not."""
    slow_down(100)
    work = dist.all_reduce(torch.ones(1000), async_op=True)
    time.sleep(0.1)
    dist.barrier()
    return {"is_done": work.get_future().done()}


def noisy(link=2e4, noise=30, kind="SGD", steps=NOISY_STEPS, resume_at=None, habit=None):
    """Returns for each update its steps, its gradient's error, the script's rate and the rate used."""
    slow_down(link)
    torch.manual_seed(0)
    net = nn.Linear(256, 1, bias=False)
    model, rank = DistributedDataParallel(net), dist.get_rank()
    optimizer = getattr(torch.optim, kind)(net.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, NOISY_STEPS)
    batches = 1 + noise * torch.randn(NOISY_STEPS, 2, 1, 256)
    if resume_at:
        saved = torch.load(Path(f"../{resume_at}.patched/result0.pt"))["optimizer"]
        optimizer.load_state_dict(saved)
    updates, since = [], 0
    scaler = torch.amp.GradScaler("cpu", enabled=habit == "scaled")

    def note(*_):
        nonlocal since
        true = batches[since : step + 1].mean((0, 1))
        updates.append((step + 1 - since, float((net.weight.grad - true).abs().max()), own, used.pop()))
        since = step + 1

    # This reads the rate from inside the optimizer, after any hook has run.
    used, gather = [], optimizer._init_group
    optimizer._init_group = lambda group, *rest: used.append(group["lr"]) or gather(group, *rest)
    optimizer.register_step_post_hook(torch._dynamo.disable(note) if habit is None else lambda *_: None)
    for step in range(steps):
        own = optimizer.param_groups[0]["lr"]
        scaler.scale(model(batches[step, rank]).sum()).backward()
        scaler.unscale_(optimizer)
        reads_late = habit == "reads late" and step >= 57 and not rank
        if (
            habit in ("unguarded", "scaled")
            or reads_late
            or (habit == "guarded" and net.weight.grad is not None)
        ):
            net.weight.grad.norm()
        elif habit == "decays":
            net.weight.data.mul_(0.99)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        schedule.step()
    rate = optimizer.param_groups[0]["lr"]
    return {
        "weights": net.state_dict(),
        "updates": updates,
        "rate": rate,
        "optimizer": optimizer.state_dict(),
    }


def measured_steps():
    """Returns the steps whose noise is measured, on a slow link and with a gradient that has little."""
    slow_down(2e4)
    net = nn.Linear(256, 1, bias=False)
    model, optimizer, measured = DistributedDataParallel(net), torch.optim.SGD(net.parameters(), 0.01), []
    net.weight.register_hook(lambda _: measured.append(bool(net.weight._post_accumulate_grad_hooks)))
    for _ in range(112):
        model(1 + 0.3 * torch.randn(256)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [step for step, is_measured in enumerate(measured) if is_measured]


def looped(resume=None, steps=80, **options):
    from rigd.train import Loop

    slow_down(2e4 if resume else FOR_K_OF_4)
    torch.manual_seed(0)
    net = nn.Linear(256, 1, bias=False)
    data = torch.utils.data.DataLoader(1 + 30 * torch.randn(320, 256), shuffle=True)
    loop = Loop(net, lambda batch: net(batch).mean() + 1e5, **options)  # A steep loss would hold k back.
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    if resume == "0.1.0":
        place = {"seed": 1, "step": 60, "epoch": 0, "position": 0, "sampler_state": None}
        loop.load_state_dict({"format": 1, "window": 6, "micro_batch": 1, **place})
    elif resume:
        assert loop.load(f"../{resume}.patched/checkpoint.pt", optimizer=optimizer)
    seen = []
    while loop.step < steps:
        for step in loop.steps(data):
            before = net.weight.detach().clone()
            optimizer.step()
            seen.append(
                (step.samples, float((before - net.weight.detach()).norm() / net.weight.grad.norm()) / 0.01)
            )
            if step.number == 66:
                loop.save("checkpoint.pt", optimizer=optimizer)
            if step.number == steps:
                break
    return {"weights": net.state_dict(), "steps": seen, "rate": optimizer.param_groups[0]["lr"]}


FAST, AUTO, SLOW = {"fast": True}, {"accumulate": True}, 1.5e5
# Each case has the brief, the loop, its arguments, and True if it also runs without rigd.
CASES = {
    "int8": ({"compress": "int8"}, mixed, {}, True),
    "int4": ({"compress": "int4"}, mixed, {"gradient_as_bucket_view": True}, True),
    "sparse": ({"compress": "int8"}, mixed, {"sparse": True}, True),
    "own hook": ({"compress": "int4"}, wide, {"hook_at": 0}, True),
    "built-in hook": (FAST, wide, {"hook_at": "built in"}, True),
    "late hook": ({"compress": "int4"}, wide, {"hook_at": 4}, False),
    "join": ({"compress": "int4"}, wide, {"join": True}, True),
    **{
        f"join {name}": ({"compress": "int8"}, joining, {"link": 1e9, **style}, True)
        for name, style in {
            "uneven": {"batches": (4, 2)},
            "empty": {"batches": (2, 0)},
            "later": {"batches": (4, 2), "steps_before": 3},
            "later empty": {"batches": (2, 0), "steps_before": 3},
        }.items()
    },
    "pruned": ({"compress": "int4"}, pruned, {}, False),
    "unknown optimizer": (FAST, unknown_optimizer, {"only_on": (1,)}, False),
    "late optimizer": (FAST, unknown_optimizer, {"from_step": TUNED // 2, "steps": TUNED}, False),
    "unknown in loop": (FAST, unknown_optimizer, {"in_loop": True}, False),
    "known in loop": (FAST, unknown_optimizer, {"in_loop": True, "from_step": None}, False),
    "no triton": ({"compress": "int4"}, without_triton, {}, False),
    "exact": (
        {**FAST, "compress": "off"},
        wide,
        {"link": 10 * SLOW, "copies": 100 * SLOW, "steps": 16},
        True,
    ),
    "slow copies": ({**FAST, "compress": "off"}, wide, {"link": 10 * SLOW, "copies": SLOW}, True),
    "named": ({"compress": "int4"}, wide, {"link": 10 * SLOW, "copies": 100 * SLOW}, False),
    "named again": ({"compress": "int4"}, wide, {}, False),
    "fast link": (FAST, wide, {"pass_s": 0.15, "steps": 9}, True),
    "slow link": (FAST, wide, {"link": SLOW, "steps": TUNED}, False),
    "short": (FAST, wide, {"link": 4 * SLOW, "steps": 3}, True),
    "slow codecs": (FAST, slow_codecs, {}, False),
    "two models": (FAST, two_models, {}, False),
    "logs a gradient": ({**FAST, "compress": "off"}, logs_a_gradient, {}, True),
    "cached loss": (FAST, cached_loss, {"link": 4 * SLOW}, False),
    "cached loss observed": ({}, cached_loss, {}, True),
    "warming up": (FAST, warming_up, {}, False),
    "no no_sync": ({**FAST, "compress": "off"}, wide, {"link": 20 * SLOW, "passes": 3, "steps": 22}, True),
    "cancelling": (FAST, wide, {"link": 4 * SLOW, "cancels": 10, "steps": 30}, False),
    "apart": (FAST, wide, {"link": 4 * SLOW, "apart": True, "steps": 18}, False),
    "fast join": (FAST, wide, {"join": True, "steps": 4}, True),
    **{how: (FAST, odd, {"how": how}, False) for how in ("alone", "all fail", "one fails", "report fails")},
    "late to ask": ({}, late_to_ask, {}, False),
    "noisy": (AUTO, noisy, {"link": FOR_K_OF_4}, False),
    "noisy adam": ({**AUTO, "sizing": {"max_accum": 2}}, noisy, {"kind": "Adam"}, False),
    "resumed": (AUTO, noisy, {"resume_at": "noisy", "steps": 8}, False),
    "resting": (AUTO, measured_steps, {}, False),
    "quiet": (AUTO, noisy, {"noise": 0.3, "steps": 58}, True),
    **{
        habit: (AUTO, noisy, {"habit": habit, "steps": 54}, False)
        for habit in ("unguarded", "guarded", "decays", "scaled")
    },
    "reads late": (AUTO, noisy, {"habit": "reads late", "steps": 70}, False),
    "loop": ({}, looped, {}, False),
    "loop resumed": ({}, looped, {"resume": "loop"}, False),
    "loop of 0.1.0": ({}, looped, {"resume": "0.1.0"}, False),
    "loop fixed": ({}, looped, {"resume": "loop", "accum": 3, "steps": 68}, False),
}

if __name__ == "__main__":
    from unedited import run_pairs

    name = sys.argv[1]
    asked, loop, style, is_compared = CASES[name]
    run_pairs(
        [(f"{name}.patched", asked, style, loop), (f"{name}.by hand", None, style, loop)][: 1 + is_compared]
    )
