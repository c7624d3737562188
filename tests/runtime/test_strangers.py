"""By default rigd breaks no script, whatever it imports and whichever torch it has. Flags refuse instead."""

import re
import sys
from pathlib import Path

import pytest
import torch

from support.harness import SCRIPTS, run

pytestmark = [pytest.mark.preload("torch"), pytest.mark.slow]

DDP = (SCRIPTS / "ddp.py").read_text()


def weights(done):
    assert done.returncode == 0, done.stdout + done.stderr
    found = re.findall(r"rank \d of 2: (\S+)", done.stdout)
    assert len(found) == 2 and found[0] == found[1], done.stdout
    return found[0]


def from_rigd(done):
    return [line for line in done.stdout.splitlines() if "rigd" in line]


@pytest.mark.parametrize(
    "first",
    [
        "from accelerate import Accelerator",
        "from transformers import Trainer",
        "from lightning.pytorch.trainer.trainer import Trainer",
        "import pytorch_lightning",
        "import torch._dynamo, torch.distributed.run",
        "from rigd.train import Loop",
        "import importlib.util, signal; importlib.util.find_spec('torch')",
    ],
)
@pytest.mark.preload(None)
def test_any_first_import_works_and_the_script_is_observed(rig, first):
    done = rig.ctl("run", rig.write("train.py", f"{first}\n{DDP}"))
    assert (done.returncode, from_rigd(done)) == (0, []), done.stdout
    assert rig.job(1)["observed"]["steps"] == 12


def test_accelerates_own_check_of_gradient_syncs_passes(rig):
    module = "accelerate.test_utils.scripts.test_sync"
    done = rig.ctl("run", "--gpus", 2, "--", "python", "-m", module, env={"ACCELERATE_USE_CPU": "true"})
    assert done.returncode == 0 and "Test Distributed" in done.stdout, done.stdout


def torch_with_renamed(folder, name):
    """Returns variables under which a Python finds this torch, but with one name changed throughout."""
    changed = [Path(file) for file in ("nn/parallel/distributed.py", "optim/optimizer.py")]

    def mirror(place):
        (folder / "site/torch" / place).mkdir(parents=True)
        for entry in (Path(torch.__file__).parent / place).iterdir():
            own, copy = place / entry.name, folder / "site/torch" / place / entry.name
            if own in changed:
                copy.write_text(re.sub(rf"\b{name}\b", f"{name}_v2", entry.read_text()))
            elif any(own in file.parents for file in changed):
                mirror(own)
            elif entry.name != "__pycache__":
                copy.symlink_to(entry)

    mirror(Path())
    return {"PYTHONPATH": str(folder / "site")}


@pytest.mark.parametrize("name", ["_pre_forward", "_patch_step_function", "require_backward_grad_sync"])
def test_a_torch_without_a_private_name_runs_unobserved_and_refuses_the_flags(rig, name):
    env, job = torch_with_renamed(rig.folder, name), ("run", SCRIPTS / "ddp.py", "--gpus", 2)
    done = rig.ctl(*job, env=env)
    assert weights(done) == weights(rig.ctl(*job))
    (line,) = from_rigd(done)
    assert "not observed" in line and name in line
    refused = rig.ctl(*job, "--accum", 2, env=env)
    assert (refused.returncode, "of 2:" in refused.stdout) == (125, False)
    assert name in rig.job(3)["reason"] and "Leave out --accum" in rig.job(3)["reason"]


@pytest.mark.parametrize(
    "trouble",
    [
        "torch.optim.SGD.__hash__ = None; torch.optim.SGD.zero_grad = lambda self: model.zero_grad()",
        "model.register_forward_hook(lambda *_: setattr(torch.Tensor, 'register_hook', lambda *_: len(0)))",
    ],
    ids=["at the start", "in a pass"],
)
def test_a_failure_of_the_patches_is_one_line_and_the_script_trains_on(rig, trouble):
    script = rig.write("train.py", DDP.replace("    optimizer = ", f"    {trouble}\n    optimizer = "))
    done = rig.ctl("run", script, "--gpus", 2)
    assert weights(done) == weights(rig.ctl("run", SCRIPTS / "ddp.py", "--gpus", 2))
    (line,) = from_rigd(done)
    assert "not observed" in line and "TypeError" in line
    assert rig.ctl("run", script, "--gpus", 2, "--fix-sync").returncode == 125


def test_a_script_may_copy_and_pickle_its_model(rig):
    copies = "    model = __import__('copy').deepcopy(model)\n    optimizer = "
    source = DDP.replace("    optimizer = ", copies).replace(
        "    sys.stdout", "    torch.save(model, 'x')\n    sys.stdout"
    )
    script = rig.write("train.py", source)
    assert weights(rig.ctl("run", script, "--gpus", 2)) == weights(
        rig.ctl("run", SCRIPTS / "ddp.py", "--gpus", 2)
    )
    assert rig.job(1)["observed"]["layout"] == "ddp"


@pytest.mark.parametrize("flag", [("--fix-sync",), ("--accum", 2), ("--compress", "bf16")])
def test_a_job_whose_ranks_drift_apart_is_stopped(rig, flag):
    drift = "optimizer.zero_grad(); model.module.bias.data += 0.01 * dist.get_rank() * (step == 6)"
    script = rig.write("train.py", DDP.replace("optimizer.zero_grad()", drift))
    done = rig.ctl("run", script, "--gpus", 2, *flag)
    assert (done.returncode, "of 2:" in done.stdout) == (125, False)
    assert "no longer train the same model, since bias differs" in rig.job(1)["reason"]


def test_a_job_that_accum_kept_from_any_update_fails_even_if_it_ends_abruptly(rig):
    script = rig.write("train.py", f"{DDP}    os._exit(0)\n")
    assert rig.ctl("run", script, "--gpus", 2, "--accum", 13).returncode == 125
    assert "the model was never updated" in rig.job(1)["reason"]
    assert rig.ctl("run", script, "--gpus", 2, "--accum", 12).returncode == 0


def test_one_rank_may_evaluate_alone_without_no_grad_while_the_other_waits(rig):
    alone = "optimizer.zero_grad(); step < 2 or dist.get_rank() or model(torch.ones(1, 8)); dist.barrier()"
    script = rig.write("train.py", DDP.replace("optimizer.zero_grad()", alone))
    assert weights(rig.ctl("run", script, "--gpus", 2, "--fix-sync")) == weights(
        rig.ctl("run", script, "--gpus", 2)
    )


@pytest.mark.preload(None)
def test_the_patches_import_no_module_with_a_name_that_users_give_their_files(rig):
    script = rig.write(
        "modules.py", "import sys, torch; print(*{name.partition('.')[0] for name in sys.modules})"
    )
    alone = set(run("python", script).stdout.split())
    command = ("env", "-u", "RIGD_SIM_DIR", "python", script)
    patched = set(
        rig.ctl("run", "--gpus", 2, "--accum", "auto", "--", *command).stdout.splitlines()[-1].split()
    )
    added = {name for name in patched - alone if not name.startswith(("_", "["))}
    added -= set(sys.builtin_module_names)  # Python finds these before any file.
    assert "torch" in alone and {"rigd"} <= added <= {"rigd", "sitecustomize", "shlex", "sysconfig"}


def test_a_rank_that_fails_in_its_first_backward_pass_ends_the_job_with_its_own_error(rig):
    fails = "    model.module.bias.register_hook(lambda gradient: gradient * (1 // (1 - dist.get_rank())))\n"
    script = rig.write("train.py", DDP.replace("    optimizer = ", fails + "    optimizer = "))
    assert rig.ctl("run", script, "--gpus", 2, "--fix-sync").returncode == 1
    assert "rank 1 exited with code 1: ZeroDivisionError" in rig.job(1)["reason"]
