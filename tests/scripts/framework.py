"""One small regression under each framework. Arguments: the framework, its own accumulation, and a file."""

import os
import sys
from contextlib import nullcontext

import torch
from torch.utils.data import DataLoader

framework, own_accum, output = sys.argv[1], int(sys.argv[2]), sys.argv[3]
torch.manual_seed(0)
data = [{"inputs": inputs, "labels": inputs.sum()[None]} for inputs in torch.randn(96, 4)]


class Net(torch.nn.Linear):
    def forward(self, inputs, labels):
        return {"loss": (super().forward(inputs) - labels).square().mean()}


def with_accelerate(net):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=own_accum)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.LinearLR(
        optimizer, 1, 0.1, 24 // accelerator.gradient_accumulation_steps
    )
    model, optimizer, loader, schedule = accelerator.prepare(net, optimizer, DataLoader(data, 4), schedule)
    for batch in loader:
        with accelerator.accumulate(model) if framework == "accelerate" else nullcontext():
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    return schedule.get_last_lr()[0]


def with_trainer(net):
    from transformers import Trainer, TrainingArguments
    from transformers.trainer_utils import get_last_checkpoint

    folder = f"{output}.checkpoints"
    checkpoint = get_last_checkpoint(folder) if os.path.isdir(folder) else None
    settings = TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=own_accum,
        num_train_epochs=1,
        learning_rate=0.1,
        save_steps=1,
        report_to=[],
        ddp_backend="gloo",
    )
    trainer = Trainer(net, settings, train_dataset=data)
    trainer.train(resume_from_checkpoint=checkpoint)
    return trainer.lr_scheduler.get_last_lr()[0]


if framework.startswith("lightning"):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, net):
            super().__init__()
            self.net = net

        def training_step(self, batch):
            return self.net(**batch)["loss"]

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
            schedule = torch.optim.lr_scheduler.LinearLR(
                optimizer, 1, 0.1, self.trainer.estimated_stepping_batches
            )
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def with_lightning(net):
    trainer = lightning.Trainer(
        max_epochs=1,
        accumulate_grad_batches=own_accum,
        accelerator="cpu",
        devices=2,
        strategy="ddp" if framework == "lightning" else "ddp_spawn",
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(Module(net), DataLoader(data, 4))
    return trainer.optimizers[0].param_groups[0]["lr"] if trainer.optimizers else None


if __name__ == "__main__":
    trained = Net(4, 1)
    train = {"accelerate": with_accelerate, "transformers": with_trainer, "lightning": with_lightning}
    rate = train[framework.partition(",")[0]](trained)
    if os.environ.get("LOCAL_RANK", "0") == "0":
        torch.save({"weights": trained.state_dict(), "rate": rate}, output)
