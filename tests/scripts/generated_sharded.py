"""Training loops with fully_shard, drawn from seeds. They know nothing of rigd."""

import random
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from devices import DEVICE
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

STEPS = 14
RESUMED_AT = 10


def draw(seed):
    dice = random.Random(seed)
    traits = ("tied", "unused", "repeated", "clips", "evaluates", "resumes", "discards", "reads", "scaler")
    return SimpleNamespace(
        width=dice.choice([8, 9]),  # With 9, the shards are uneven.
        passes=dice.choice([1, 2, 3, 4]),
        epoch=dice.choice([4, 5, STEPS]),
        precision=dice.choice([None, None, (torch.float32, None), (torch.float32, torch.float64)]),
        frozen=dice.choice([None, None, "base", "other types", "moving"]),
        recomputes=dice.choice([None, None, "reentrant", "not reentrant"]),
        own=dice.choice(
            [None, None, None, "no sync", "no reshard", "stays", "sums", "unshards", "prefetches"]
        ),
        has_root=dice.randrange(6) > 0,
        **{name: dice.randrange(3) == 0 for name in traits},
    )


class Block(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.base, self.adapter = nn.Linear(style.width, style.width), nn.Linear(style.width, style.width)
        self.base.requires_grad_(not style.frozen)
        if style.frozen == "other types":
            self.base.float()
            self.codes = nn.Parameter(torch.randint(3, (style.width,), dtype=torch.int8), requires_grad=False)
        if style.unused:
            self.rarely = nn.Linear(style.width, style.width)

    def forward(self, inputs, is_rare=False):
        hidden = self.base(inputs.to(self.base.weight.dtype)).to(inputs.dtype) + self.adapter(inputs)
        if is_rare and hasattr(self, "rarely"):
            hidden = hidden + self.rarely(inputs)
        return (hidden + getattr(self, "codes", 0)).tanh()


class Net(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.style = style
        self.words, self.head = nn.Embedding(11, style.width), nn.Linear(style.width, 11)
        nn.init.normal_(self.words.weight, std=style.width**-0.5)
        self.blocks = nn.ModuleList(Block(style) for _ in range(2))
        if style.tied:
            self.head.weight = self.words.weight

    def forward(self, tokens, is_rare=False):
        hidden, how = self.words(tokens), self.style.recomputes
        for block in (*self.blocks, *self.blocks[: self.style.repeated]):
            if how and torch.is_grad_enabled():
                hidden = checkpoint(block, hidden, is_rare, use_reentrant=how == "reentrant")
            else:
                hidden = block(hidden, is_rare)
        return self.head(hidden) + 0


def shard(style):
    """Returns the model, and its outermost sharded modules."""
    torch.manual_seed(0)
    net, mesh = Net(style), dist.init_device_mesh(DEVICE, (dist.get_world_size(),))
    options = {"mesh": mesh, "mp_policy": MixedPrecisionPolicy(*style.precision or ())}
    if style.own in ("no reshard", "stays"):
        options["reshard_after_forward"] = False
    if style.has_root or style.tied:
        modules, roots = [*net.blocks, net], [net]
    else:
        modules = roots = [*net.blocks, net.words, net.head]
    for module in modules:
        fully_shard(module, **options)
        if style.own == "sums":
            module.set_force_sum_reduction_for_comms(True)
            module.set_gradient_divide_factor(3.0)
    if style.own == "prefetches" and roots == [net]:
        net.blocks[0].set_modules_to_forward_prefetch([net.blocks[1]])
    return net, roots


def train(seed, **changes):
    style = SimpleNamespace(**{**vars(draw(seed)), **changes})
    torch.set_default_dtype(torch.float64)
    net, roots = shard(style)
    trained = [each for each in net.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, 0.08 / style.width, eps=1e-3)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=256, growth_interval=3, enabled=style.scaler)
    torch.manual_seed(1 + dist.get_rank())
    seen = []

    def evaluate():
        with torch.no_grad():
            seen.append(net(torch.arange(11)).double().sum())
        for root in roots:
            root.reshard()

    for step in range(STEPS):
        count = max(1, style.passes - 2 * ((step + 1) % style.epoch == 0))  # An epoch ends with a short step.
        for number in range(count):
            for root in roots:
                root.set_requires_gradient_sync(style.own != "no sync" or number == count - 1)
                root.set_reshard_after_backward(style.own != "stays" or number == count - 1)
            if style.own == "unshards":
                net.blocks[0].unshard() if step or number else None
            tokens = torch.randint(11, (4, 3))
            loss = nn.functional.cross_entropy(
                net(tokens, step % 3 == number == 0).flatten(0, 1), tokens.flatten()
            )
            scaler.scale(loss / count).backward()
            if number == 0 and count > 1 and style.own not in ("no sync", "stays"):
                if style.evaluates and step % 4 == 1:
                    evaluate()
                if style.discards and step == 11:
                    optimizer.zero_grad()
                if style.reads and step == 12:
                    seen.append(trained[-1].grad.to_local().sum())
        if style.clips:
            scaler.unscale_(optimizer)
            seen.append(nn.utils.clip_grad_norm_(net.parameters(), 0.3).full_tensor())
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if style.frozen == "moving" and step % 3 == 0:  # as a teacher's weights follow its student's
            net.blocks[1].base.weight.data.lerp_(net.blocks[1].adapter.weight.data, 0.1)
        if style.resumes and step in (RESUMED_AT - 2, RESUMED_AT):
            state = dict(zip(("model", "optimizer"), get_state_dict(net, optimizer), strict=True))
            (dcp.load if step == RESUMED_AT else dcp.save)(state, checkpoint_id="checkpoint")
            set_state_dict(
                net, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
            )
    evaluate()
    return {"shards": {name: each.to_local() for name, each in net.state_dict().items()}, "seen": seen}
