"""Less ordinary loops for unedited.py. With k = 1 each is the user's script; with more, it accumulates."""

import torch
import torch.distributed as dist
from devices import DEVICE
from torch import nn
from torch.nn.parallel import DistributedDataParallel

STEPS = 12


def build(*nets, **options):
    torch.manual_seed(0)
    models = [DistributedDataParallel(net(), **options) for net in nets]
    torch.manual_seed(1 + dist.get_rank())
    return models, [torch.optim.SGD(model.parameters(), lr=0.1) for model in models]


def linear():
    return nn.Linear(8, 1)


def loss_of(model):
    return (model(torch.randn(4, 8)) - 1).square().mean()


def update(optimizer):
    optimizer.step()
    optimizer.zero_grad()


def static_graph(k):
    (model,), (optimizer,) = build(linear, static_graph=True)
    for step in range(1, STEPS + 1):
        (loss_of(model) / k).backward()
        if step % k == 0:
            update(optimizer)
    return [model]


class Layers(nn.Sequential):
    def forward(self, inputs):  # torch.compile skips a DDP model that has no code of the user's.
        return super().forward(inputs)


def graphed(k):
    """Each replay of a CUDA graph overwrites its gradients, so the loop by hand cannot use one."""
    from torch._inductor.cudagraph_trees import get_manager

    (model,), (optimizer,) = build(lambda: Layers(nn.Linear(8, 8), nn.Tanh(), linear()))
    replayed = torch.compile(model, mode="reduce-overhead") if k == 1 else model
    for step in range(1, 2 * STEPS + 1):
        (loss_of(replayed) / k).backward()
        if step % k == 0:
            update(optimizer)
    assert k > 1 or get_manager(torch.cuda.current_device()).roots
    return [model]


def closure(k, kind=torch.optim.SGD):
    (model,), _ = build(linear)
    optimizer = kind(model.parameters(), lr=0.1)

    def evaluate():
        optimizer.zero_grad()
        loss = sum(loss_of(model) for _ in range(k)) / k
        loss.backward()
        return loss

    for _ in range(STEPS // k):
        assert optimizer.step(evaluate) > 0
    return [model]


def lbfgs(k):
    return closure(k, torch.optim.LBFGS)


def two_paces(k):
    """One model steps half as often as the other, under one scaler whose scale keeps growing."""
    models, optimizers = build(linear, linear)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=4, growth_interval=1, enabled=k == 1)
    for step in range(1, STEPS + 1):
        for pace, model, optimizer in zip((1, 2), models, optimizers, strict=True):
            if step % pace == 0:
                scaler.scale(loss_of(model) / k).backward()
            if step % (pace * k) == 0:
                scaler.step(optimizer)
                optimizer.zero_grad()
        scaler.update()
    return models


def sparse(k, passes=3):
    """Its last step is short, and every rank reads its gradients between passes from the third step on."""
    (model,), (optimizer,) = build(lambda: nn.Sequential(nn.EmbeddingBag(50, 8, sparse=True), linear()))
    for step in range(1, STEPS + 1):
        for _ in range(passes - (step == STEPS)):
            ((model(torch.randint(50, (4, 3))) - 1).square().mean() / k / passes).backward()
            if step > 2 and (gradient := model.module[1].bias.grad) is not None:
                gradient.norm()
        if step % k == 0:
            update(optimizer)
    return [model]


def gan(k):
    """The critic makes two passes for a step, and gets gradients from the generator's pass too."""
    (generator, critic), (for_generator, for_critic) = build(lambda: nn.Linear(8, 8), linear)
    for _ in range(STEPS):
        fake = generator(torch.randn(4, 8))
        critic.zero_grad()
        loss_of(critic).backward()
        critic(fake.detach()).square().mean().backward()
        for_critic.step()
        generator.zero_grad()
        (critic(fake) - 1).square().mean().backward()
        for_generator.step()
    return [generator, critic]


def clips_each_pass(k):
    (model,), (optimizer,) = build(linear)
    for _ in range(STEPS):
        for _ in range(2):
            loss_of(model).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        update(optimizer)
    return [model]


def sets_gradients(k):
    (model,), (optimizer,) = build(linear)
    for _ in range(STEPS):
        loss_of(model).backward()
        model.module.bias.grad = torch.ones(1)
        update(optimizer)
    return [model]


def one_model_after_another(k):
    """The first has steps left over, which are not the second's."""
    models = []
    for steps in (STEPS + 1, STEPS):
        (model,), (optimizer,) = build(linear)
        models.append(model)
        for step in range(1, steps + 1):
            (loss_of(model) / k).backward()
            if step % k == 0:
                update(optimizer)
    return models


def shared_by_turns(k):
    """Two optimizers step after passes of their own, and both hold the first layer."""
    (model,), _ = build(lambda: nn.Sequential(nn.Linear(8, 8), linear()))
    first, last = model.module
    optimizers = [torch.optim.SGD([*first.parameters(), own], lr=0.1) for own in last.parameters()]
    for step in range(STEPS):
        model.zero_grad()
        loss_of(model).backward()
        optimizers[step % 2].step()
    return [model]
