"""The table of sync methods, compression in rigd.train, and the patches that a job gets."""

import json
from contextlib import suppress

import pytest
import torch

from rigd.costmodel import methods, steptime
from rigd.runtime.sync import optimizers, synctimes
from rigd.runtime.sync.rates import Rates
from support.harness import environment, run

LOOP = """
import sys, torch, rigd.train
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
torch.manual_seed(0)
model = torch.nn.Linear(128, 64, bias=False)
loop = rigd.train.Loop(model, lambda batch: model(batch).square().mean(), accum=1, compress=sys.argv[1])
if "own hook" in sys.argv:
    loop.ddp.register_comm_hook(None, allreduce_hook)
batches = list(torch.randn(2, 4, 128))
next(loop.steps(batches))
exact = torch.autograd.grad(model(torch.cat(batches)).square().mean(), model.weight)[0]
torch.save((model.weight.grad, exact), f"{loop.rank}.pt")
assert "rigd.runtime.unedited" not in sys.modules
"""
COUNT_PATCHES = """
import json, torch
from rigd.runtime.unedited.entry import attach
from rigd.runtime.unedited import patching
attach.on_torch(torch)
torch.optim.SGD([torch.zeros(1, requires_grad=True)])

def layers(function):
    own = getattr(getattr(function, "__code__", None), "co_filename", None) == patching.__file__
    return own + layers(function.__wrapped__) if hasattr(function, "__wrapped__") else own

owners = (
    torch.autograd, torch.distributed, torch.distributed.TCPStore, torch.multiprocessing, torch.nn.utils,
    torch.nn.Module, torch.nn.parallel.DistributedDataParallel, torch.amp.GradScaler, torch.optim.Optimizer,
    torch.optim.SGD,
)
functions = {f"{owner.__name__}.{name}": each for owner in owners for name, each in vars(owner).items()}
counts = {name: layers(each) for name, each in functions.items() if type(each) is type(layers)}
print(json.dumps({name: count for name, count in counts.items() if count}))
"""


def with_brief(folder, **asked):
    """Returns the variables of a job that has this brief, and no sitecustomize to bring in the patches."""
    unset = ("filled_accum", "kept", "compress", "trace_folder", "measure", "mark_ranges")
    brief = {"sizing": {}, "prefix": "rigd: ", "rig": [], "folder": str(folder), "observe": True}
    return environment() | {"RIGD_BRIEF": json.dumps(brief | dict.fromkeys(unset) | asked)}


def train(folder, *arguments):
    (folder / "train.py").write_text(LOOP)
    command = ("torchrun", "--standalone", "--nproc-per-node=2", "train.py", *arguments)
    return run(*command, cwd=folder)


def test_gradients_that_have_16_bits_already_are_sent_as_they_are():
    assert (methods.sent_share("fp16", 2), methods.sent_share("fp16", 4)) == (1, 0.5)
    assert methods.candidates("auto", 2) == [None, "int8", "int4"]


@pytest.mark.parametrize("values_per_s", [1e6, 5e8])
@pytest.mark.parametrize("latency_s", [0, 0.0004, 0.004, 0.01])
@pytest.mark.parametrize("all_values", [100, 500_000, 25_000_000, 10**9])
def test_a_links_latency_is_not_taken_for_its_rate(monkeypatch, all_values, latency_s, values_per_s):
    rounds_s = []

    def time_link(_lane, _parameters, _method, most_values, most_rounds=None):
        values = min(most_values, all_values)
        rounds_s.append(latency_s + values / values_per_s)
        return rounds_s[-1] * all_values / values

    monkeypatch.setattr(synctimes, "_time", time_link)
    syncing = synctimes.time_plain(None, [torch.empty(all_values, device="meta")])
    true_s = steptime.bucket_count(4 * all_values) * latency_s + all_values / values_per_s
    assert syncing.plain_s == pytest.approx(true_s, rel=0.15)
    assert sum(rounds_s) < 3 * synctimes.LONGEST_ROUND_S


@pytest.mark.parametrize(
    ("package", "name", "is_elementwise"),
    [
        *(("torch.optim.x", name, True) for name in ("SGD", "AdamW", "RMSprop", "NAdam")),
        ("bitsandbytes.optim.adamw", "PagedAdamW8bit", True),
        ("lion_pytorch.lion_pytorch", "Lion", True),
        *(("torch.optim.x", name, False) for name in ("Muon", "Adafactor", "LBFGS")),
        ("pytorch_optimizer.optimizer.soap", "SOAP", False),
        ("galore_torch.adamw", "AdamW", False),
        ("__main__", "SGD", False),
    ],
)
def test_only_known_optimizers_count_as_element_wise(package, name, is_elementwise):
    adam = torch.optim.Adam([torch.zeros(1)])
    found = optimizers.find_not_elementwise([adam, type(name, (), {"__module__": package})()])
    assert found == (None if is_elementwise else name)
    assert optimizers.find_not_elementwise([])


@pytest.mark.preload("torch")
def test_rigd_train_compresses_under_torchrun(tmp_path):
    done = train(tmp_path, "int4")
    assert done.returncode == 0 and "a compressed all-reduce" in done.stdout, done.stdout + done.stderr
    (first, exact), (second, _) = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert torch.equal(first, second) and 0.01 * exact.norm() < (first - exact).norm() < 0.2 * exact.norm()
    assert "it ran" not in done.stdout  # No iteration has run without the method.


@pytest.mark.preload("torch")
def test_rigd_train_leaves_a_hook_of_the_scripts_alone(tmp_path):
    done = train(tmp_path, "int4", "own hook")
    assert "left out, since the script has a communication hook" in done.stdout, done.stdout + done.stderr
    torch.testing.assert_close(*torch.load(tmp_path / "0.pt"))


def test_no_function_of_torchs_is_patched_twice(tmp_path):
    env = with_brief(tmp_path, accumulate=True, fix_sync=True, fast=True, compress="bf16")
    env |= {"RIGD_STARTED_AS": "0", "RIGD_LOOPBACK_PORT": "1", "RIGD_STEPS_FILE": str(tmp_path / "steps")}
    done = run("python", "-c", COUNT_PATCHES, env=env)
    assert (done.returncode, "rigd: " in done.stderr) == (0, False), done.stderr
    counts = json.loads(done.stdout)
    assert {"torch.distributed.init_process_group", "GradScaler.step", "SGD.step"} <= counts.keys()
    assert set(counts.values()) == {1}, counts


def test_a_step_that_raises_leaves_no_raised_rate_behind():
    rates, used = Rates(), []
    rates.gain = 4

    class Parent(torch.optim.SGD):
        def step(self, fails):
            used.append(self.param_groups[0]["lr"])
            if fails:
                raise MemoryError

    class Child(Parent):
        def step(self, fails):
            super().step(fails)

    Parent([torch.zeros(1)])  # Now torch calls the hooks for both classes.
    optimizer = Child([torch.zeros(1)], lr=0.25)
    optimizer.register_step_pre_hook(lambda stepping, *_: rates.before_step(stepping))
    optimizer.register_step_post_hook(lambda stepping, *_: rates.after_step(stepping))
    for fails in (True, False, True, True, False):
        with suppress(MemoryError):
            optimizer.step(fails)
    assert used == [1] * 5
    assert optimizer.param_groups[0]["lr"] == 0.25
