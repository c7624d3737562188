"""A fine-tune of distilgpt2 through Trainer, on the prose of Python's own help topics."""

import sys
import tempfile
from typing import Any

import common

# isort: split
import torch.distributed as dist
import transformers

MODEL = "distilbert/distilgpt2"
STEPS, BATCH, CONTEXT, VALIDATION_BATCH = 9, 4, 64, 4

tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
net = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
if "--download" in sys.argv:
    sys.exit()

options = common.parse_options(STEPS)
pieces = common.load_prose(tokenizer, CONTEXT)
settings = transformers.TrainingArguments(
    tempfile.gettempdir(),
    use_cpu=True,
    ddp_backend="gloo",
    ddp_find_unused_parameters=False,
    per_device_train_batch_size=BATCH,
    num_train_epochs=1,
    learning_rate=options.lr,
    seed=options.seed,
    save_strategy="no",
    logging_strategy="no",
    disable_tqdm=True,
    report_to=[],
)
held_out = settings.world_size * VALIDATION_BATCH
validation = pieces[:held_out].chunk(settings.world_size)[dist.get_rank()]
training = pieces[held_out : held_out + options.steps * BATCH * settings.world_size]


class Timer(transformers.TrainerCallback):
    watch: common.Stopwatch

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        common.add_hook(trainer.model_wrapped, options.hook)
        self.watch = common.Stopwatch(net, options, lambda: float(net(validation, labels=validation).loss))

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.watch.after_step()

    on_substep_end = on_step_end


timer = Timer()
data = [{"input_ids": piece, "labels": piece} for piece in training]
trainer = transformers.Trainer(net, settings, train_dataset=data, callbacks=[timer])
trainer.train()
timer.watch.report()
