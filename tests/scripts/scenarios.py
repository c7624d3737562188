"""Trains small models through rigd.train in many ways, and saves what each rank saw."""

import os
import random
import sys
import time

import numpy as np
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn import functional
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

from rigd.errors import BadInput
from rigd.train import Loop

MICRO_BATCH = 4
TOKENS = 12
IGNORED = -100


def dataset(samples):
    """Each sample has an id and from 0 to 12 tokens that count. Samples 4 to 7 have none at all."""
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(samples, TOKENS, 8, generator=generator)
    targets = torch.randint(5, (samples, TOKENS), generator=generator)
    lengths = torch.randint(1, TOKENS + 1, (samples, 1), generator=generator)
    lengths[4:8] = 0
    return TensorDataset(torch.arange(samples), inputs, targets, torch.arange(TOKENS) < lengths)


def build(spare=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 5))
    if spare:
        model.spare = nn.Parameter(torch.ones(3))
    return model, torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9, weight_decay=0.01)


def mean_loss(model, batch, by_tokens):
    _, inputs, targets, counts = batch
    targets = targets.masked_fill(~counts, IGNORED) if by_tokens else targets
    return functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())


def update(model, optimizer):
    nn.utils.clip_grad_norm_(model.parameters(), 0.2)
    optimizer.step()


class Shuffled(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return (self.data[index] for index in random.sample(range(len(self.data)), len(self.data)))


def train(batches, by_tokens=False, sharded=False, load=None, save_at=None, pass_s=0, **options):
    model, optimizer = build(spare=options.get("find_unused_parameters"))
    seen, syncs, steps = [], [], []

    def loss_fn(batch):
        seen.append(batch[0].tolist())
        time.sleep(pass_s)
        loss = mean_loss(model, batch, by_tokens)
        return (loss, batch[3].sum()) if by_tokens else loss

    def counting_hook(group, bucket):
        syncs.append(bucket.is_last())
        return allreduce_hook(group, bucket)

    loop = Loop(model, loss_fn, **options)
    if loop.ddp:
        loop.ddp.register_comm_hook(None, counting_hook)
    if load:
        assert loop.load(load, optimizer=optimizer)
    scaler = options.get("scaler")
    while loop.epoch < 2:
        for step in loop.steps(batches, sharded=sharded):
            if scaler:
                scaler.unscale_(optimizer)
                scaler.update()
            update(model, optimizer)
            # The trial before the first step repeats its first batch.
            ids = [sample for batch in dict.fromkeys(map(tuple, seen)) for sample in batch]
            steps.append({**vars(step), "ids": ids, "syncs": sum(syncs)})
            seen.clear()
            syncs.clear()
            if step.number == save_at:
                loop.save("checkpoint.pt", optimizer=optimizer)
    plan = {"accum": loop.plan.accum, "global_batch": loop.plan.global_batch, "reasons": loop.plan.reasons}
    return {"weights": model.state_dict(), "steps": steps, "by_tokens": by_tokens, **plan}


def noisy_run(through_loop):
    """Trains with dropout, BatchNorm, a counter, three random generators and a loss that spoils its batch."""
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    batches = list(torch.randn(3, 6, 8))
    model.calls, model.sizes = 0, []
    model.register_buffer("mean", torch.zeros(()))

    def loss_fn(batch):
        model.calls += 1
        model.sizes.append(len(batch))
        model.mean = 0.9 * model.mean + 0.1 * batch.mean()
        offset = model.calls / 10 + sum(model.sizes) / 100 + random.random() + np.random.rand()
        return (model(batch.mul_(2)) + offset).square().mean()

    if through_loop:
        for _ in Loop(model, loss_fn).steps(batches):
            optimizer.step()
    else:
        for batch in batches:
            optimizer.zero_grad()
            loss_fn(batch).backward()
            optimizer.step()
    return model.state_dict(), [torch.rand(1).item(), random.random(), np.random.rand()]


def refusal(batches, **options):
    try:
        train(batches, **options)
    except BadInput as error:
        return str(error)
    return None


def loader(samples, batch_size=MICRO_BATCH, **options):
    return DataLoader(dataset(samples), batch_size=batch_size, **options)


def seeded(samples, seed=5, **options):
    return loader(samples, shuffle=True, generator=torch.Generator().manual_seed(seed), **options)


def fresh(rank, ranks):
    data = dataset(53)
    random.seed(rank)
    own_batches = list(loader(53))[[0, 1, 3, 14][rank] : [1, 3, 14][rank]] if ranks == 3 else list(loader(53))
    slow_s = 0.12 * (rank == 1)
    return {
        "even": train(loader(48), accum=2),
        "short last step": train(loader(53), accum=4),
        "tokens": train(loader(53), by_tokens=True, accum=3),
        "shuffled": train(loader(53, shuffle=True), accum=2, save_at=4),
        "own generator": train(seeded(53), accum=2),
        "workers": train(loader(53, shuffle=True, num_workers=1, persistent_workers=True), accum=2),
        "iterable": train(DataLoader(Shuffled(data), batch_size=MICRO_BATCH), accum=2),
        "distributed sampler": train(loader(48, sampler=DistributedSampler(range(48), ranks, rank)), accum=3),
        "uneven shards": train(own_batches, sharded=True, accum=2),
        "fewer batches than ranks": train(loader(6), accum=2),
        "unused parameters": train(loader(53), accum=4, find_unused_parameters=True),
        "scaler": train(loader(53), by_tokens=True, accum=3, scaler=torch.amp.GradScaler("cpu")),
        "global batch": train(loader(53), global_batch=24),
        "auto": train(loader(53)),
        "mixed cards": train(seeded(53, num_workers=1), by_tokens=True, accum=3, pass_s=slow_s),
        "mixed cards, iterable": train(DataLoader(Shuffled(data), MICRO_BATCH), accum=3, pass_s=slow_s),
        "refusals": [
            refusal(seeded(53, seed=rank), accum=2),
            refusal(loader(53), global_batch=50),
            refusal(loader(53), micro_batch=8),
            refusal([]),
        ],
    }


def resumed():
    return {
        "same": train(loader(53, shuffle=True), load="checkpoint.pt", max_accum=1),
        "smaller micro-batches": train(loader(53, 2, shuffle=True), load="checkpoint.pt"),
        "asked": train(loader(53, shuffle=True), load="checkpoint.pt", accum=1),
    }


if __name__ == "__main__":
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    results = resumed() if sys.argv[1] == "resumed" else fresh(rank, ranks)
    if ranks == 1 and sys.argv[1] == "fresh":
        results["noisy"] = [noisy_run(through_loop=True), noisy_run(through_loop=False)]
        whole = train(seeded(53), accum=2, save_at=9)
        results["own generator resumed"] = [whole, train(seeded(53), load="checkpoint.pt")]
    torch.save(results, f"{sys.argv[1]}.{rank}.pt")
