"""transformers' Trainer with FSDP2 and four micro-batches in a step.

On a card it trains GPT-2 124M in bf16, with all ranks on that card. On the CPU the model is tiny.
"""

import json
import os
import statistics
import time
from itertools import pairwise
from typing import Any

import torch
import transformers
from accelerate import DistributedType, PartialState

STEPS, PASSES = 36, 4
on_card = torch.cuda.is_available()
context, batch = 512 if on_card else 16, 2
TINY: dict[str, Any] = {"n_embd": 128, "n_head": 2, "n_layer": 1, "vocab_size": 256, "n_positions": context}
# NCCL lets ranks share a card only if it takes them for different hosts.
os.environ.update(NCCL_HOSTID=f"rank{os.environ['RANK']}", NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo")
if on_card:
    os.environ["LOCAL_RANK"] = "0"

step_ends_s: list[float] = []


class Clock(transformers.TrainerCallback):
    def on_step_end(self, *_: Any, **__: Any) -> None:
        if on_card:
            torch.cuda.synchronize()
        step_ends_s.append(time.perf_counter())


torch.manual_seed(0)
config = transformers.GPT2Config(**{} if on_card else TINY)
starts = torch.randint(256, (STEPS * PASSES * batch * int(os.environ["WORLD_SIZE"]), 1))
settings = transformers.TrainingArguments(
    "trained",
    use_cpu=not on_card,
    bf16=on_card,
    fsdp=True,  # type: ignore[arg-type]
    per_device_train_batch_size=batch,
    gradient_accumulation_steps=PASSES,
    max_steps=STEPS,
    learning_rate=3e-4,
    save_strategy="no",
    disable_tqdm=True,
    report_to=[],
)
if not on_card:  # Accelerate shards only on cards, though FSDP2 itself runs on the CPU too.
    PartialState(cpu=True).distributed_type = DistributedType.MULTI_GPU
data: Any = [{"input_ids": row, "labels": row} for row in (starts + torch.arange(context)) % 256]
model = transformers.GPT2LMHeadModel(config)
trainer = transformers.Trainer(model, settings, train_dataset=data, callbacks=[Clock()])
figures = {
    "loss": trainer.train().training_loss,
    "step_s": statistics.mean(after - before for before, after in pairwise(step_ends_s[-STEPS // 3 :])),
    "peak_bytes": torch.cuda.max_memory_allocated() if on_card else None,
}
if os.environ["RANK"] == "0":
    print("\n" + json.dumps(figures), flush=True)
torch.distributed.barrier()
torch.distributed.destroy_process_group()
