"""Training loops drawn from seeds, each in a process of its own. It knows nothing of rigd.

Arguments: a folder for the results, k, and the first and last seed. With k = 1 a loop is the user's script.
With more, it is the loop that they would have written by hand to make k of its steps into one.
"""

import gc
import os
import random
import sys
import traceback
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

WIDTH, STEPS = 6, 12


def draw(seed):
    dice = random.Random(seed)

    def one_in(count):
        return dice.randrange(count) == 0

    style = SimpleNamespace(
        shape=dice.choice(["joint", "chained", "separate", "interleaved", "sequential"]),
        optimizers=dice.choice(["one", "each", "halves"]),
        adam=one_in(2),
        backward=dice.choice(["plain", "plain", "detached", "surrogate", "chunks"]),
        clip=dice.choice([None, "norm", "value", "by hand"]),
        scaler=one_in(3),
        overflow=dice.randrange(2 * STEPS),
        zero_at=dice.choice(["top", "before backward", "end"]),
        zero=dice.choice(["optimizer", "fill", "module", "none"]),
        evaluation=dice.choice([None, "no_grad", "careless"]),
        passes=dice.choice([1, 2, 3, 4]),
        no_sync=one_in(3),
        epoch=dice.choice([4, 5, STEPS]),
        logs_norm=one_in(3),
        models=[],
    )
    if style.shape == "sequential":
        style.optimizers = "each"
    for number in range(dice.choice([1, 2, 2, 3])):
        names = ("batch_norm", "running_mean", "tied", "unused", "views", "recomputes", "twice")
        model = SimpleNamespace(**{name: one_in(3) for name in names})
        # A model that sits some steps out needs an optimizer that has other work in them.
        model.sometimes = number > 0 and style.optimizers == "one" and one_in(2)
        model.twice &= not (model.batch_norm or model.running_mean or model.unused)
        style.models.append(model)
    if style.shape in ("separate", "interleaved") and style.zero_at == "before backward":
        style.zero_at = "before backward" if style.optimizers == "each" else "top"
    return style


class Net(nn.Module):
    def __init__(self, traits):
        super().__init__()
        self.traits = traits
        self.first, self.middle, self.last = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.norm = nn.BatchNorm1d(WIDTH) if traits.batch_norm else nn.Dropout(0.1)
        if traits.tied:
            self.last.weight = self.first.weight
        if traits.unused:
            self.never, self.rarely = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        if traits.running_mean:
            self.register_buffer("mean", torch.zeros(WIDTH))

    def forward(self, inputs):
        if self.traits.running_mean:
            inputs = inputs - self.mean.lerp_(inputs.detach().mean(0), 0.2).clone()
        hidden = self.norm(self.first(inputs)).tanh()
        if self.traits.unused and torch.rand(()) < 0.3:
            hidden = hidden + self.rarely(hidden)
        if self.traits.recomputes:
            return self.last(checkpoint(self.middle, hidden, use_reentrant=False))
        return self.last(self.middle(hidden))


class Loop:
    def __init__(self, style, k):
        self.style, self.k = style, k
        torch.manual_seed(0)
        self.nets = [Net(traits) for traits in style.models]
        self.models = [
            DistributedDataParallel(
                net, find_unused_parameters=net.traits.unused, gradient_as_bucket_view=net.traits.views
            )
            for net in self.nets
        ]
        everything = [parameter for net in self.nets for parameter in net.parameters()]
        groups = {
            "one": [everything],
            "each": [list(net.parameters()) for net in self.nets],
            "halves": [everything[::2], everything[1::2]],
        }[style.optimizers]
        self.optimizers = [
            torch.optim.AdamW(group, 0.01, eps=1e-3)
            if style.adam
            else torch.optim.SGD(group, 0.05, 0.9, 0, 0.01)
            for group in groups
        ]
        self.schedules = [torch.optim.lr_scheduler.CosineAnnealingLR(each, STEPS) for each in self.optimizers]
        self.scaler = torch.amp.GradScaler("cpu", init_scale=256, growth_interval=2, enabled=style.scaler)
        torch.manual_seed(1 + dist.get_rank())

    def zero(self, optimizers):
        for optimizer in optimizers:
            if self.style.zero == "module" and self.style.optimizers == "each":
                self.models[self.optimizers.index(optimizer)].zero_grad()
            elif self.style.zero == "none":
                for parameter in optimizer.param_groups[0]["params"]:
                    parameter.grad = None
            else:
                optimizer.zero_grad(set_to_none=self.style.zero != "fill")

    def forward(self, model, inputs):
        return model(inputs) + model(inputs.flip(1)) if model.module.traits.twice else model(inputs)

    def backward(self, output, factor):
        def loss(part):
            return self.scaler.scale((part - 0.5).square().sum() / output.numel() * factor / self.k)

        if self.style.backward == "plain":
            loss(output).backward()
            return
        detached = output.detach().requires_grad_()
        for part in detached.chunk(2 if self.style.backward == "chunks" else 1):
            loss(part).backward()
        if self.style.backward == "surrogate":
            (output * detached.grad).sum().backward()
        else:
            output.backward(detached.grad)

    def run_passes(self, step, models, optimizers):
        style = self.style
        opens, closes = step % self.k == 0, (step + 1) % self.k == 0
        count = max(1, style.passes - 2 * ((step + 1) % style.epoch == 0))  # An epoch ends with a short step.
        models = [model for model in models if not (model.module.traits.sometimes and step % 5 in (2, 3))]
        if opens and style.zero_at == "top":
            self.zero(optimizers)
        for number in range(count):
            zeroes = opens and number == 0 and style.zero_at == "before backward"
            factor = float("inf") if style.scaler and step == style.overflow else 1 / count
            with ExitStack() as contexts:
                for model in models:
                    # By hand, a model that may sit the last step out has to sync in every step.
                    waits = not (closes or model.module.traits.sometimes)
                    if waits or (style.no_sync and number < count - 1):
                        contexts.enter_context(model.no_sync())
                self.run_pass(models, optimizers if zeroes else [], factor)
            for model in models if not closes else ():
                model.require_forward_param_sync = False

    def run_pass(self, models, to_zero, factor):
        shape, inputs = self.style.shape, torch.randn(8, WIDTH)
        if shape == "chained":
            for model in models:
                inputs = self.forward(model, inputs)
            outputs = [inputs]
        else:
            outputs = (self.forward(model, inputs) for model in models)
            outputs = (
                [sum(outputs)] if shape == "joint" else list(outputs) if shape == "interleaved" else outputs
            )
        for place, output in enumerate(outputs):
            self.zero(to_zero if shape in ("joint", "chained") else to_zero[place : place + 1])
            self.backward(output, factor)

    def update(self, optimizers):
        style = self.style
        parameters = [parameter for each in optimizers for parameter in each.param_groups[0]["params"]]
        if style.logs_norm and dist.get_rank() == 0:
            sum(float(parameter.grad.norm()) for parameter in parameters if parameter.grad is not None)
        for optimizer in optimizers if style.clip else ():
            self.scaler.unscale_(optimizer)
        if style.clip == "norm":
            nn.utils.clip_grad_norm_(iter(parameters), 0.3)
        elif style.clip == "value":
            nn.utils.clip_grad_value_(parameters, 0.02)
        for parameter in parameters if style.clip == "by hand" else ():
            if parameter.grad is not None:
                parameter.grad.clamp_(-0.02, 0.02)
        for optimizer in optimizers:
            self.scaler.step(optimizer)
        if style.zero_at == "end":
            self.zero(optimizers)

    def evaluate(self):
        for model in self.models:
            traits = model.module.traits
            # A careless script leaves out no_grad, which DDP bears only in a plain model.
            plain = not (traits.batch_norm or traits.running_mean or traits.unused)
            with torch.set_grad_enabled(plain and self.style.evaluation == "careless"):
                model.eval()(torch.ones(2, WIDTH))
            model.train()

    def train(self):
        phases = [(self.models, self.optimizers)]
        if self.style.shape == "sequential":
            phases = [([model], [each]) for model, each in zip(self.models, self.optimizers, strict=True)]
        for step in range(STEPS):
            closes = (step + 1) % self.k == 0
            for models, optimizers in phases:
                self.run_passes(step, models, optimizers)
                if closes:
                    self.update(optimizers)
            if closes:
                self.scaler.update()
            for schedule in self.schedules:
                schedule.optimizer._opt_called = True
                schedule.step()
            if self.style.evaluation and (step + 1) % self.style.epoch == 0:
                self.evaluate()


def run(folder, k, seed):
    torch.set_num_threads(1)
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", f"file://{folder}/store{seed}", rank=rank, world_size=size)
    loop = Loop(draw(seed), k)
    everything = nn.ModuleList(loop.nets)
    first = nn.utils.parameters_to_vector(everything.parameters()).detach().clone()
    loop.train()
    result = {
        "state": everything.state_dict(),
        "update": nn.utils.parameters_to_vector(everything.parameters()).detach() - first,
        "scale": loop.scaler.get_scale(),
        "collectives": dist.group.WORLD._get_sequence_number_for_group(),
    }
    torch.save(result, folder / f"{seed}.{rank}.pt")
    dist.barrier()


if __name__ == "__main__":
    results, k, first_seed, last_seed = Path(sys.argv[1]).absolute(), *map(int, sys.argv[2:])
    results.mkdir(exist_ok=True)
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    gc.freeze()
    for seed in range(first_seed, last_seed + 1):
        if not os.fork():
            try:
                print(f"seed {seed}: {draw(seed)}", flush=True)
                run(results, k, seed)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        if os.wait()[1]:
            sys.exit(1)
