"""An ordinary loop with fully_shard: the transformer from scratch, or a LoRA fine-tune of distilgpt2."""

import argparse
from collections.abc import Callable
from typing import Any

import common

# isort: split
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import transformer

LORA_RANK, LORA_CONTEXT, LORA_VALIDATION = 8, 64, 8
LossOf = Callable[[nn.Module, torch.Generator, bool], Tensor]


class Adapted(nn.Module):
    def __init__(self, base: Any) -> None:
        super().__init__()
        inputs, outputs = base.weight.shape
        self.base = base
        self.down, self.up = (
            nn.Linear(inputs, LORA_RANK, bias=False),
            nn.Linear(LORA_RANK, outputs, bias=False),
        )
        nn.init.zeros_(self.up.weight)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.add(self.base(inputs), self.up(self.down(inputs)))


def build_transformer() -> tuple[Any, list[Any], LossOf]:
    net = transformer.EXAMPLE["ByteGPT"](128, 4, transformer.CONTEXT)
    return net, list(net.body[:-1]), transformer.loss_of


def build_lora(sequences: int) -> tuple[Any, list[Any], LossOf]:
    import transformers

    name = "distilbert/distilgpt2"
    pieces = common.load_prose(transformers.AutoTokenizer.from_pretrained(name), LORA_CONTEXT)
    net: Any = transformers.AutoModelForCausalLM.from_pretrained(name).requires_grad_(False)
    for block in net.transformer.h:
        block.attn.c_attn, block.mlp.c_fc = Adapted(block.attn.c_attn), Adapted(block.mlp.c_fc)
    validation, training = pieces[: 2 * LORA_VALIDATION], pieces[2 * LORA_VALIDATION :]

    def loss_of(model: nn.Module, order: torch.Generator, trains: bool) -> Tensor:
        batch = validation.chunk(dist.get_world_size())[dist.get_rank()]
        if trains:
            batch = training[torch.randint(len(training), (sequences,), generator=order)]
        loss: Tensor = model(batch, labels=batch, use_cache=False).loss
        return loss

    return net, list(net.transformer.h), loss_of


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--lora", type=int, metavar="N", help="fine-tune on N sequences in a pass")
    parser.add_argument("--passes", type=int, default=4)
    parser.add_argument("--bf16", action="store_true", help="gather and reduce in bf16")
    parser.add_argument("--reduce-once", action="store_true", help="as Accelerate does by default")
    parser.add_argument("--gather-once", action="store_true", help="keep all blocks gathered within a step")
    options = common.parse_options(48, parser)
    dist.init_process_group("gloo")
    torch.manual_seed(options.seed)
    net, blocks, loss_of = build_lora(options.lora) if options.lora else build_transformer()
    how: dict[str, Any] = {
        "mesh": init_device_mesh("cpu", (dist.get_world_size(),)),
        "mp_policy": MixedPrecisionPolicy(torch.bfloat16 if options.bf16 else None),
        **({"reshard_after_forward": False} if options.gather_once else {}),
    }
    # By hand, the adapters are sharded apart, so that the frozen blocks can stay gathered for good.
    frozen = [*blocks, net] if options.lora and options.gather_once else []
    adapted = [each for each in net.modules() if frozen and isinstance(each, Adapted)]
    for module in (*(layer for each in adapted for layer in (each.down, each.up)), *blocks, net):
        fully_shard(module, **how)
    optimizer = torch.optim.AdamW([each for each in net.parameters() if each.requires_grad], options.lr)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: common.rate_share(step, options.steps)
    )
    order = torch.Generator().manual_seed(1000 * (options.seed + 1) + dist.get_rank())

    def validate() -> float:
        loss = float(loss_of(net, torch.Generator().manual_seed(dist.get_rank()), False))
        net.reshard()
        return loss

    watch = common.Stopwatch(net.train(), options, validate)
    for _ in range(options.steps):
        for left in reversed(range(options.passes)):
            net.set_requires_gradient_sync(not (left and options.reduce_once))
            net.set_reshard_after_backward(not (left and options.gather_once))
            for module in frozen:
                module.set_reshard_after_backward(False, recurse=False)
            (loss_of(net, order, True) / options.passes).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        watch.after_step()
    watch.report()


if __name__ == "__main__":
    main()
