"""A torch that cannot use the cards is named with the driver, and with the command that mends it."""

import shutil
import sys

import pytest

from rigd.base import cudafit
from support.harness import BIN, SCRIPTS, assert_refused, cards_toml, environment, run

pytestmark = pytest.mark.skipif(bool(cudafit.read_driver_version()), reason="the real driver would answer")

NAMED = ("torch 2.13.0", "CUDA 13.0", "driver 580", "driver 570.133.07", "-m pip install 'torch<2.11'")
# What the kernel's module says of itself, in its closed and its open form.
CLOSED = "NVRM version: NVIDIA UNIX x86_64 Kernel Module  570.133.07  Fri Mar 14 13:12:07 UTC 2025\n"
OPEN = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  570.133.07  Release Build\n"


def with_torch(folder, version="2.13.0", cuda="13.0"):
    """Returns variables under which a Python finds a torch that has only its version file."""
    (folder / "site/torch").mkdir(parents=True, exist_ok=True)
    (folder / "site/torch/__init__.py").touch()
    (folder / "site/torch/version.py").write_text(f"__version__ = {version!r}\ncuda = {cuda!r}\n")
    return {"PYTHONPATH": str(folder / "site")}


def on_driver(start, version, **options):
    return start(f'driver_version = "{version}"\n{cards_toml(2)}', **options)


def test_a_torch_older_than_rigd_needs_is_named(rig):
    result = rig.ctl("run", rig.write("train.py", ""), env=with_torch(rig.folder, "2.0.1+cu117", "11.7"))
    assert "torch 2.0.1+cu117 is older than the 2.4 that rigd needs" in result.stderr


def test_a_job_whose_torch_needs_a_newer_driver_is_refused_before_it_is_queued(start):
    rig = on_driver(start, "570.133.07")
    env, script = with_torch(rig.folder), rig.write("train.py", "print('trained')")
    for typed in ([script], ["--", "python", "-m", "train"], ["--", "torchrun", script]):
        assert_refused(rig.ctl("run", *typed, env=env), 2, *NAMED)
    assert rig.states() == []
    for typed, more in (([script], {"RIGD_ALLOW_CPU": "1"}), ([script, "--launcher", "none"], {})):
        done = rig.ctl("run", *typed, env=env | more)
        assert (done.stdout, "driver 570.133.07" in done.stderr) == ("trained\n", True)
    assert rig.ctl("run", script, env=with_torch(rig.folder, "2.10.0", "12.8")).stdout == "trained\n"


@pytest.mark.parametrize(
    ("cuda", "driver", "driver_cuda", "mend"),
    [
        ("13.0", "580.65.06", None, None),
        ("12.8", "525.60.13", None, None),
        ("12.1", "610.1", None, None),
        ("13.0", None, None, None),
        ("13.0", "570.1", "13.0", None),  # libcuda from NVIDIA's forward compatibility package
        ("13.0", None, "12.4", "torch<2.11"),
        ("13.0", "470.256.02", None, "Install driver 580 or newer"),
        ("12.4", "470.256.02", None, "Install driver 525 or newer"),
    ],
)
def test_which_drivers_run_which_builds(cuda, driver, driver_cuda, mend):
    found = cudafit.too_old(cudafit.Build("python", "2.13.0", cuda), driver, driver_cuda)
    assert found is None if mend is None else mend in found[1]


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_libcuda_is_asked_which_cuda_it_runs(rig):
    source = rig.write("cuda.c", "int cuDriverGetVersion(int *version) { *version = 12040; return 0; }")
    assert run("cc", "-shared", "-o", rig.folder / "libcuda.so.1", source).returncode == 0
    env = with_torch(rig.folder) | {"LD_LIBRARY_PATH": str(rig.folder)}
    assert_refused(
        rig.ctl("exec", rig.write("train.py", ""), env=env), 2, "CUDA 13.0", "a driver for CUDA 12.4"
    )


def test_torch_27_is_warned_of_on_the_cards_where_its_nccl_crashes():
    build = cudafit.Build("python", "2.7.1+cu128", "12.8")
    assert "nvidia-nccl-cu12" in cudafit.crashes_on(build, ["NVIDIA GeForce RTX 5090"])
    assert cudafit.crashes_on(build, ["NVIDIA GeForce RTX 4090", "Quadro RTX 5000"]) is None
    assert cudafit.crashes_on(build._replace(torch="2.8.0"), ["NVIDIA GeForce RTX 5090"]) is None


@pytest.mark.parametrize("words", [CLOSED, OPEN])
def test_the_drivers_version_is_read_from_the_kernel(folder, words):
    assert cudafit.read_driver_version(folder) is None
    (folder / "proc/driver/nvidia").mkdir(parents=True)
    (folder / "proc/driver/nvidia/version").write_text(words + "GCC version:  gcc version 12.2.0\n")
    assert cudafit.read_driver_version(folder) == "570.133.07"


def test_install_names_a_driver_that_is_too_old(folder):
    (folder / "proc/driver/nvidia").mkdir(parents=True)
    (folder / "proc/driver/nvidia/version").write_text(OPEN)
    # Copying torch would take a minute, and is tested with the service.
    code = "from rigd.cli.verbs import install; install.service.install = print; "
    code += f"install.main(['--root', '{folder}'])"
    said = run(sys.executable, "-c", code, env=environment(**with_torch(folder))).stdout
    assert all(words in said for words in NAMED), said


AS_PYPIS = "import torch; torch.__version__, torch.version.cuda = '2.13.0', '13.0'"


@pytest.mark.slow
def test_a_probe_names_both_versions(start, folder):
    python = folder / "python"
    code = f"{AS_PYPIS}; import runpy; runpy.run_module('rigd.runtime.probes', run_name='__main__')"
    python.write_text(f'#!/bin/sh\nexec {BIN}/python -c "{code}"\n')
    python.chmod(0o755)
    rig = on_driver(start, "570.133.07", config=f'[bench]\nauto = false\npython = "{python}"')
    done = rig.ctl("bench")
    assert done.returncode == 1 and all(words in done.stdout + done.stderr for words in NAMED)


@pytest.mark.slow
@pytest.mark.parametrize(("disguise", "named"), [(AS_PYPIS, NAMED), ("pass", ("CUDA", "RIGD_ALLOW_CPU=1"))])
def test_a_job_that_would_train_on_the_cpu_beside_real_cards_is_stopped(start, disguise, named):
    rig = on_driver(start, "570.133.07")
    rig.write("train.py", f"{disguise}\n{(SCRIPTS / 'ddp.py').read_text()}")
    # The variable is all that the simulator sets, and a shell script hides the interpreter from rigctl.
    rig.write("train.sh", "env -u RIGD_ALLOW_CPU python train.py\ntouch went-on")
    done = rig.ctl("run", "train.sh", "--launcher", "ddp", "--gpus", 2, "--no-observe")
    assert (done.returncode, "of 2:" in done.stdout, (rig.folder / "went-on").exists()) == (125, False, False)
    assert all(words in rig.job(1)["reason"] for words in named), rig.job(1)["reason"]
