"""The command that trains today, behind `rigctl run`: what starts once, and flags reaching its ranks."""

import functools
import os
import re
import shlex
import shutil
import sys
import textwrap
import venv

import pytest

from rigd.cli.jobs import jobargs
from support.harness import BIN, SCRIPTS, TOOLS, assert_refused, environment, needs_tools, run

SPAWNS = """
    import torch.distributed as dist, torch.multiprocessing as mp
    from ddp import train
    def setup(rank): dist.init_process_group("gloo", rank=rank, world_size=2)
    def work(rank): setup(rank); train()
    if __name__ == "__main__":
        mp.spawn(work, nprocs=2)
"""
FILES = {
    "spawns.py": SPAWNS,
    "processes.py": SPAWNS.replace(
        "mp.spawn(work, nprocs=2)", "[mp.Process(target=work, args=(n,)).start() for n in range(2)]"
    ),
    "either.py": SPAWNS.replace("mp.spawn(work, nprocs=2)", "mp.spawn(work, nprocs=2) if 1 else work(-1)"),
    "prepares.py": """
        import torch.multiprocessing as mp
        from ddp import main
        def tokenize(part): print("tokenized", part)
        if __name__ == "__main__":
            mp.spawn(tokenize, nprocs=2)
            main()
    """,
    "imported.py": """
        import torch.multiprocessing as mp, ddp
        if __name__ == "__main__":
            mp.spawn(ddp.main, (2,), 2)
    """,
    "subprocesses.py": """
        import subprocess, sys
        ranks = [subprocess.Popen([sys.executable, "-c", f"import ddp; ddp.main({n}, 2)"]) for n in range(2)]
        sys.exit(max(rank.wait() for rank in ranks))
    """,
    "calls.py": "import subprocess; subprocess.run(['torchrun', '--nproc-per-node=2', 'ddp.py'], check=True)",
    "package/__main__.py": "import ddp; ddp.main()",
    "spawner/__main__.py": SPAWNS,
    "launch.sh": """\
        #!/usr/bin/env bash
        set -euo pipefail  # Don't go on after an error.
        echo "it's started" >> starts
        export PYTHONPATH=.:$PYTHONPATH
        OMP_NUM_THREADS=1 "${RUNNER:-torchrun}" --nproc-per-node 2 \\
            ddp.py "$@" 2>&1 | tee log
    """,
    "variable.sh": 'CMD="python -m torch.distributed.run --nproc-per-node 2"\nif :; then $CMD ddp.py; fi',
    "found.sh": "PYTHON=$(which python)\n$PYTHON -m torch.distributed.run ddp.py",
    "eval.sh": 'command="accelerate launch ddp.py"\neval "$command"',
    "outer.sh": 'cd "$(dirname "$0")"\n[[ -e ddp.py ]] && bash launch.sh',
    "loop.sh": "for r in 0 1; do\n  RANK=$r WORLD_SIZE=2 python ddp.py &\ndone\nwait",
    "hidden.sh": "PYTHONPATH=. $(echo torchrun) --nproc-per-node 2 ddp.py",
    "one.sh": """\
        #!/bin/sh
        # Start it with torchrun --no-python.
        echo "torchrun gave rank $RANK"
        cat <<END
        torchrun one.sh
        END
        exec python ddp.py --launcher torchrun
    """,
    "replaces.sh": "export PYTHONPATH=src\ntorchrun --nproc-per-node 2 ddp.py",
}
TORCHRUN = "torchrun --nproc-per-node 2 ddp.py"
ACCELERATE = "accelerate launch --multi_gpu --num_processes 2 --main_process_port 0 ddp.py"


def lay_out(folder):
    shutil.copy(SCRIPTS / "ddp.py", folder)
    for name, content in FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(textwrap.dedent(content) + "\n")


def weights(output):
    return sorted(re.findall(r"rank \d+ of \d+: \S+", output))


@functools.cache
def under_torchrun(k):
    done = run(
        "torchrun", "--standalone", "--nproc-per-node=2", SCRIPTS / "ddp.py", env=environment(BY_HAND=str(k))
    )
    assert len(weights(done.stdout)) == 2, done.stderr
    return weights(done.stdout)


@pytest.fixture
def rig(rig):
    lay_out(rig.folder)
    return rig


@pytest.mark.parametrize(
    ("typed", "launcher"),
    [
        (f"-- {TORCHRUN}", "none"),
        ("-- /opt/env/bin/torchrun --standalone -m package", "none"),
        ("-- python3.11 -u -X faulthandler -m torch.distributed.launch ddp.py", "none"),
        ("-- python -mtorch.distributed.run ddp.py", "none"),
        (f"-- {ACCELERATE}", "none"),
        ("-- python -m accelerate.commands.launch ddp.py", "none"),
        (f"-- uv run --python python3.12 --with numpy {TORCHRUN}", "none"),
        ("-- uv run -m torch.distributed.run ddp.py", "none"),
        (f"-- conda run -n python --no-capture-output {ACCELERATE}", "none"),
        (f"-- env -u A B=a.py nice -n 5 timeout 1h {TORCHRUN}", "none"),
        (f"-- bash -eo pipefail -lc 'cd . && {TORCHRUN}'", "none"),
        ("-- deepspeed ddp.py", "none"),
        *(
            (name, "none")
            for name in ("launch.sh", "variable.sh", "found.sh", "eval.sh", "outer.sh", "loop.sh")
        ),
        *(
            (name, "none")
            for name in ("spawns.py", "processes.py", "-- uv run spawns.py", "-- python -m spawner")
        ),
        *((name, "ddp") for name in ("ddp.py", "prepares.py", "either.py", "one.sh", "-- python -m package")),
        ("-- uv run --with deepspeed --with accelerate ddp.py", "ddp"),
        ("-- conda run -n torchrun python ddp.py", "ddp"),
        ("-- python ddp.py --launcher torchrun", "ddp"),
        ("-- accelerate env", "ddp"),
        ("-- echo torchrun", "ddp"),
        ("--launcher ddp launch.sh", "ddp"),
    ],
)
def test_what_starts_its_own_ranks_is_recognised(folder, monkeypatch, typed, launcher):
    lay_out(folder)
    monkeypatch.chdir(folder)
    assert (
        jobargs.parse(jobargs.parser_for("run", "", ""), shlex.split(typed)).request["launcher"] == launcher
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("typed", "attempts", "ranks"),
    [
        ("-- torchrun --nproc-per-node gpu ddp.py", 1, 1),
        ("-- env PYTHONPATH=. python -m torch.distributed.run --nproc-per-node {world_size} ddp.py", 1, 1),
        (f"-- {ACCELERATE}", 1, 1),
        (f"-- uv run --no-project --offline {TORCHRUN}", 1, 1),
        pytest.param(
            f"-- {TOOLS}/conda/bin/conda run --no-capture-output env PATH={BIN} {TORCHRUN}",
            1,
            1,
            marks=needs_tools,
        ),
        *((name, 1, 1) for name in ("launch.sh", "loop.sh", "spawns.py", "processes.py")),
        *((name, 2, 1) for name in ("either.py", "imported.py", "subprocesses.py", "calls.py")),
        *((name, 1, 2) for name in ("prepares.py", "-- ./one.sh", "-- python -m package")),
        ("-- uv run --no-project --offline ddp.py", 1, 2),
    ],
)
def test_each_command_trains_once_and_the_flags_reach_its_ranks(rig, typed, attempts, ranks):
    done = rig.ctl("run", "--gpus", 2, "--accum", 3, *shlex.split(typed), env={"VIRTUAL_ENV": sys.prefix})
    assert (done.returncode, weights(done.stdout)) == (0, under_torchrun(3)), done.stdout + done.stderr
    job = rig.job(1)
    assert (job["attempt"], job["ranks"], job["plan"]["accum"]) == (attempts, ranks, 3)
    assert (job["observed"]["ranks"], job["observed"]["steps"]) == (2, 4)
    assert typed != "launch.sh" or (rig.folder / "starts").read_text() == "it's started\n"


@pytest.mark.slow
@pytest.mark.parametrize("typed", ["either.py", "hidden.sh", f"--launcher ddp -- {TORCHRUN}"])
def test_ranks_are_never_multiplied_even_unobserved(rig, typed):
    done = rig.ctl("run", "--gpus", 2, "--no-observe", *shlex.split(typed))
    assert (done.returncode, weights(done.stdout)) == (0, under_torchrun(1)), done.stdout + done.stderr
    assert "starts ranks of its own" in rig.job(1)["earlier"][0]["reason"]


@pytest.mark.slow
def test_exec_also_starts_again_once_and_a_launchers_ranks_are_observed(rig):
    done = rig.ctl("exec", "either.py", env={"CUDA_VISIBLE_DEVICES": "0,1"})
    assert (done.returncode, weights(done.stdout)) == (0, under_torchrun(1)), done.stdout + done.stderr
    done = rig.ctl("run", "--gpus", 3, "--", *TORCHRUN.split())
    assert (rig.job(1)["observed"]["ranks"], rig.job(1)["observed"]["steps"]) == (2, 12)
    assert "has started 2 ranks on 3 cards" in done.stdout


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("python ddp.py --gpus 2 --lr 1", "--gpus 2 -- python ddp.py --lr 1"),
        ("--gpus 2 python -m package", "--gpus 2 -- python -m package"),
        ("-m package --gpus 2 -- --lr 1", "--gpus 2 -- python -m package --lr 1"),
        (f"{TORCHRUN} --gpus 2", f"--gpus 2 -- {TORCHRUN}"),
        ("bash launch.sh", "-- bash launch.sh"),
        ("accelerate launch ddp.py", "-- accelerate launch ddp.py"),
        ("--standalone --nproc_per_node=4 ddp.py --lr 1", "ddp.py --gpus 4 -- --lr 1"),
        ("--nnodes 1 --nproc-per-node gpu --max-restarts 2 ddp.py", "ddp.py --gpus all --retries 2"),
        ("--nproc-per-node 2 -m package", "--gpus 2 -- python -m package"),
        ("ddp.py --master_port 1", "ddp.py -- --master_port 1"),
    ],
)
def test_a_command_in_the_wrong_place_gets_the_line_that_works(folder, typed, meant):
    lay_out(folder)
    done = run(BIN / "rigctl", "run", *shlex.split(typed), cwd=folder)
    assert_refused(done, 2)
    assert done.stderr.rstrip().endswith(f": rigctl run {meant}")


def test_a_shell_script_runs_under_its_shell_with_or_without_its_run_bit(rig):
    rig.write("a.sh", "#!/bin/bash -e\necho ${BASH_VERSION:+bash} $1")
    rig.write("b.sh", "echo ${BASH_VERSION:+bash} $1").chmod(0o755)
    rig.write("c", "#!/usr/bin/env bash\necho ${BASH_VERSION:+bash} $1")
    for typed in ("a.sh -- x", "b.sh -- x", "c -- x", "-- ./a.sh x", "-- a.sh x", "-- ./b.sh x"):
        assert rig.ctl("run", *typed.split()).stdout == "bash x\n", typed
    (rig.folder / "windows.sh").write_bytes(b"#!/bin/bash\r\necho x\r\n")
    assert_refused(rig.ctl("run", "windows.sh"), 2, "dos2unix windows.sh")


def test_the_python_that_was_asked_for_runs_commands_and_shell_scripts_too(rig):
    venv.create(rig.folder / "env", symlinks=True)
    python = rig.folder / "env/bin/python"
    rig.write("where", f"#!{sys.executable}\nimport sys; print(sys.prefix)").chmod(0o755)
    rig.write("where.sh", "python where")
    for typed in (
        "where",
        "where.sh",
        "-- python where",
        "-- env A=b python3 where",
        "-- sh -c 'python where'",
    ):
        done = rig.ctl("run", "--python", python, "--launcher", "none", *shlex.split(typed))
        assert done.stdout == f"{rig.folder}/env\n", typed
    job = rig.json("run", "-d", "--hold", "--python", python, "--", *TORCHRUN.split())
    assert job["command"][:3] == [str(python), "-m", "torch.distributed.run"]
    said = rig.ctl("run", "-d", "--hold", "--python", python, "--", "uv", "run", "ddp.py").stderr
    assert "uv chooses the job's Python itself" in said


def test_a_script_that_shuts_the_patches_out_is_told_and_its_flags_are_refused(rig):
    assert_refused(rig.ctl("run", "replaces.sh", "--gpus", 2, "--fix-sync"), 2, "PYTHONPATH=.:$PYTHONPATH")
    assert "replaces.sh replaces PYTHONPATH" in rig.ctl("run", "-d", "--hold", "replaces.sh").stderr


@pytest.mark.slow
def test_card_numbers_in_a_script_stay_within_the_jobs_cards(rig):
    rig.write("cards.py", "import os, torch; print(os.environ['CUDA_VISIBLE_DEVICES'])")
    rig.write("cards.sh", "for cards in 0,1 1 4,6; do CUDA_VISIBLE_DEVICES=$cards python cards.py; done")
    done = rig.ctl("run", "cards.sh", "--gpus", "2,3", "--launcher", "none")
    assert [line for line in done.stdout.splitlines() if not line.startswith("rigd")] == ["2,3", "3", "2,3"]


def test_a_job_that_is_submitted_from_a_job_has_its_patches_once(rig):
    inner = "rigctl run --launcher none -- printenv PYTHONPATH"
    done = rig.ctl("run", "--launcher", "none", "--", *inner.split())
    (path,) = (line for line in done.stdout.splitlines() if not line.startswith("rigctl"))
    assert sum(entry.endswith("unedited/site") for entry in path.split(os.pathsep)) == 1
