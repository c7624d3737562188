"""The command that trains today, behind `rigctl run`: what starts once, and flags reaching its ranks."""

import functools
import json
import os
import re
import shlex
import shutil
import sys
import textwrap
import venv

import pytest

from rigd.base import jobenv
from rigd.cli.jobs import jobargs
from support.harness import (
    BIN,
    SCRIPTS,
    TOOLS,
    assert_refused,
    environment,
    eventually,
    needs_tools,
    run,
    until,
)

SPAWNS = """
    import os, torch.distributed as dist, torch.multiprocessing as mp
    from ddp import train
    def work(rank):
        dist.init_process_group("gloo", rank=rank, world_size=2)
        train()
    if __name__ == "__main__":
        print("started", file=open("starts", "a"), flush=True)
        mp.spawn(work, nprocs=2)
"""
FILES = {
    "spawns.py": SPAWNS,
    # Each copy finds a port of its own, so nothing would fail: the job would only train twice.
    "own_port.py": SPAWNS.replace(
        "mp.spawn(",
        "import socket; port = socket.create_server(('127.0.0.1', 0)).getsockname()[1]; "
        "os.environ['MASTER_PORT'] = str(port); mp.spawn(",
    ),
    "subprocesses.py": """
        import subprocess, sys
        ranks = [subprocess.Popen([sys.executable, "-c", f"import ddp; ddp.main({n}, 2)"]) for n in range(2)]
        sys.exit(max(rank.wait() for rank in ranks))
    """,
    "calls.py": "import subprocess; subprocess.run(['torchrun', '--nproc-per-node=2', 'ddp.py'], check=True)",
    "helpers.py": """
        import os, torch.distributed as dist, torch.multiprocessing as mp
        from ddp import train
        def tokenize(part): print("tokenized", part)
        def serve(rank, size, name):
            dist.init_process_group("gloo", f"file://{os.path.abspath(name)}", rank=rank, world_size=size)
            dist.barrier()
        if __name__ == "__main__":
            rank = os.environ["RANK"]
            mp.start_processes(tokenize, nprocs=2, start_method="fork")
            mp.start_processes(serve, (1, f"alone{rank}"), 1, start_method="fork")
            if rank == "0":
                mp.start_processes(serve, (2, "server"), 2, start_method="fork")
            dist.init_process_group("gloo")
            mp.spawn(serve, (2, f"later{rank}"), 2)
            train()
    """,
    "package/__main__.py": "import ddp; ddp.main()",
    "launch.sh": """\
        echo "it's started" >> starts
        export PYTHONPATH=.:$PYTHONPATH
        torchrun --nproc-per-node 2 ddp.py
    """,
    "one.sh": "exec python ddp.py",
    "train": "#!/usr/bin/env python\nimport ddp; ddp.main()",
}
TORCHRUN = "torchrun --nproc-per-node 2 ddp.py"
ACCELERATE = "accelerate launch --multi_gpu --num_processes 2 --main_process_port 0 ddp.py"


def lay_out(folder):
    shutil.copy(SCRIPTS / "ddp.py", folder)
    for name, content in FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(textwrap.dedent(content) + "\n")
    (folder / "train").chmod(0o755)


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


FOR_EACH_CARD = [
    *(
        "ddp.py",
        "spawns.py",
        "train",
        "-- ddp.py",
        "-- ./ddp.py",
        "-- python -m package",
        "-- python -c pass",
    ),
    "-- python3.11 -u -X faulthandler ddp.py --launcher torchrun",
    "-- uv run --with deepspeed --frozen --python 3.12 ddp.py",
    "-- uv --directory . run -m package",
    "-- conda run -n torchrun --no-capture-output python ddp.py",
    "-- env -u A B=b nice -n 5 timeout -k 5 1h taskset -c 0-3 python ddp.py",
    "--launcher ddp one.sh",
]
ONCE = [
    *("launch.sh", "one.sh", "-- sh -c 'python ddp.py'", "-- make train", "-- python", "-- env", "-- uv run"),
    *(f"-- {TORCHRUN}", f"-- {ACCELERATE}", "-- deepspeed ddp.py", "--launcher none ddp.py"),
    "-- python /opt/env/bin/torchrun --standalone -m package",
    "-- python3.11 -u -X faulthandler -m torch.distributed.launch ddp.py",
    "-- python -mtorch.distributed.run ddp.py",
    "-- python -m accelerate.commands.launch ddp.py",
    "-- uv run -m torch.distributed.run ddp.py",
    f"-- conda run -n python --no-capture-output {ACCELERATE}",
    f"-- env -u A B=a.py nice -n 5 timeout 1h {TORCHRUN}",
    *(
        f"-- {wrapper} {command}"
        for wrapper in ("", "env A=b", "uv run --frozen", "conda run -n python", "timeout 1h")
        for command in (
            "docker run --gpus all image python ddp.py",
            "vllm serve model",
            "trl sft --config a.py",
        )
    ),
    "-- uv run --frozen pytest ddp.py",
    "-- uv pip install ddp.py",
]


@pytest.mark.parametrize(
    ("typed", "launcher"), [*((each, "ddp") for each in FOR_EACH_CARD), *((each, "none") for each in ONCE)]
)
def test_only_a_python_script_or_module_starts_for_each_card(folder, monkeypatch, typed, launcher):
    lay_out(folder)
    monkeypatch.chdir(folder)
    asked = jobargs.parse(jobargs.parser_for("run", "", ""), shlex.split(typed))
    assert asked.request["launcher"] == launcher


@pytest.mark.slow
@pytest.mark.parametrize(
    ("typed", "ranks"),
    [
        ("-- env PYTHONPATH=. python -m torch.distributed.run --nproc-per-node {world_size} ddp.py", 1),
        (f"-- {ACCELERATE}", 1),
        ("-- uv run --no-project --offline torchrun --nproc-per-node gpu ddp.py", 1),
        pytest.param(
            f"-- {TOOLS}/conda/bin/conda run --no-capture-output env PATH={BIN} {TORCHRUN}",
            1,
            marks=needs_tools,
        ),
        ("launch.sh", 1),
        ("--launcher none spawns.py", 1),
        ("helpers.py", 2),
        ("-- python -m package", 2),
        ("-- uv run --no-project --offline ddp.py", 2),
    ],
)
def test_each_command_trains_once_and_the_flags_reach_its_ranks(rig, typed, ranks):
    done = rig.ctl("run", "--gpus", 2, "--accum", 3, *shlex.split(typed), env={"VIRTUAL_ENV": sys.prefix})
    assert (done.returncode, weights(done.stdout)) == (0, under_torchrun(3)), done.stdout + done.stderr
    job = rig.job(1)
    assert (job["attempt"], job["ranks"], job["plan"]["accum"]) == (1, ranks, 3)
    assert (job["observed"]["ranks"], job["observed"]["steps"]) == (2, 4)
    assert "--launcher" not in done.stderr
    assert typed != "launch.sh" or (rig.folder / "starts").read_text() == "it's started\n"


@pytest.mark.slow
@pytest.mark.parametrize("script", ["spawns.py", "own_port.py", "subprocesses.py", "calls.py"])
@pytest.mark.preload("torch")
def test_a_script_that_starts_its_own_ranks_is_stopped_and_never_started_again(rig, script):
    done = rig.ctl("run", script, "--gpus", 2, "--no-observe", "--retries", 1, "--", "two words")
    assert (done.returncode, weights(done.stdout)) == (125, []), done.stdout + done.stderr
    assert done.stderr.endswith(
        f"rigctl run {script} --gpus 2 --no-observe --retries 1 --launcher none -- 'two words'\n"
    )
    assert rig.job(1)["attempt"] == 1 and "--launcher none" in rig.job(1)["reason"]


@pytest.mark.slow
@pytest.mark.preload("lightning")
def test_lightning_is_stopped_where_it_spawns_its_ranks(rig):
    """Its ranks all take their parent's RANK for their own."""
    done = rig.ctl("run", SCRIPTS / "framework.py", "--gpus", 2, "--", "lightning, spawning", 1, "out.pt")
    assert (done.returncode, rig.job(1)["suggested_launcher"]) == (125, "none"), done.stdout


@pytest.mark.slow
@pytest.mark.preload("torch")
def test_exec_stops_such_a_script_too(rig):
    done = rig.ctl("exec", "--launcher=ddp", "spawns.py", env={"CUDA_VISIBLE_DEVICES": "0,1"})
    assert done.returncode == 125 and done.stderr.endswith("rigctl exec spawns.py --launcher none\n")
    assert (rig.folder / "starts").read_text() == "started\n" * 2


@pytest.mark.slow
def test_a_launcher_that_starts_too_few_ranks_gets_a_warning(rig):
    done = rig.ctl("run", "--gpus", 3, "--", *TORCHRUN.split())
    assert (rig.job(1)["observed"]["ranks"], rig.job(1)["observed"]["steps"]) == (2, 12)
    assert "has started 2 ranks on 3 cards" in done.stdout


@pytest.mark.slow
def test_a_shell_script_for_one_rank_gets_the_command_that_works(rig):
    done = rig.ctl("run", "one.sh", "--gpus", 2)
    assert done.returncode == 1 and "without RANK" in rig.ctl("show", 1).stdout
    done = rig.ctl(*shlex.split(done.stderr.rpartition("Run: rigctl ")[2]))
    assert (done.returncode, weights(done.stdout)) == (0, under_torchrun(1)), done.stdout + done.stderr


@pytest.mark.parametrize(
    ("code", "hint"),
    [
        ("set -u; echo $RANK", "--launcher ddp"),
        ("echo ${LOCAL_RANK:?}", "--launcher ddp"),
        ("python -c 'import os; os.environ[\"LOCAL_RANK\"]'", "--launcher ddp"),
        ("python -c 'import os; int(os.environ[\"CUDA_VISIBLE_DEVICES\"][:9])'", "--card-ids index"),
        ("python -c 'import os; os.environ[\"LORA_RANK\"]'", None),
        ("echo RANK; exit 1", None),
    ],
)
def test_a_failure_gets_a_hint_only_where_the_launch_explains_it(rig, code, hint):
    done = rig.ctl("run", "--gpus", 2, "--", "sh", "-c", code)
    assert done.returncode and re.findall("--launcher ddp|--card-ids index", done.stderr)[:1] == [
        hint
    ] * bool(hint)


@pytest.mark.parametrize(
    ("program", "used", "hint"),
    [("server", 1, "--launcher ddp"), ("server", 2, None), ("mpirun", 1, "{world_size}")],
)
def test_a_command_that_uses_one_of_its_cards_gets_a_hint(rig, program, used, hint):
    rig.write(program, f"#!/bin/sh\n{until('end')}").chmod(0o755)
    job_id = rig.json("run", "-d", "--gpus", "0,1", "--", f"./{program}")["id"]
    for index in range(used):
        rig.occupy(index, rig.supervisors()[0].pid)
    eventually(lambda: all(rig.column("processes")[:used]))
    rig.release("end", job_id)
    advice = "".join(rig.job(job_id)["advice"])
    assert ("used only one of its 2 cards" in advice and hint in advice) if hint else not advice


# It reads its options and its cards as DeepSpeed's launcher does.
DEEPSPEED = """
    import argparse, os
    parser = argparse.ArgumentParser()
    parser.add_argument("--master_port", type=int, default=29500)
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    asked, cards = parser.parse_args(), os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    print(list(map(int, cards)), asked.master_port, asked.script, *asked.arguments)
"""


def test_deepspeed_gets_numeric_card_ids_and_the_jobs_port(rig):
    rig.write("deepspeed", f"#!{sys.executable}{textwrap.dedent(DEEPSPEED)}").chmod(0o755)
    for job_id, (typed, port) in enumerate(
        (("./deepspeed", None), ("env A=b python deepspeed", None), ("./deepspeed --master_port 7", 7)), 1
    ):
        done = rig.ctl("run", "--gpus", "2,3", "--", *typed.split(), "ddp.py", "--master_port", 1)
        assert done.stdout == f"[2, 3] {port or rig.job(job_id)['ports'][0]} ddp.py --master_port 1\n"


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


def test_a_script_that_shuts_the_patches_out_is_told_that_its_flags_had_no_effect(rig):
    done = rig.ctl("run", "--gpus", 2, "--fix-sync", "--", "sh", "-c", "PYTHONPATH=src python -c pass")
    assert "--fix-sync had no effect" in done.stderr and "PYTHONPATH" in done.stderr


@pytest.mark.slow
def test_card_numbers_in_a_script_stay_within_the_jobs_cards(rig):
    rig.write("cards.py", "import os, torch; print(os.environ['CUDA_VISIBLE_DEVICES'])")
    rig.write("cards.sh", "for cards in 0,1 1 4,6; do CUDA_VISIBLE_DEVICES=$cards python cards.py; done")
    done = rig.ctl("run", "cards.sh", "--gpus", "2,3", "--launcher", "none")
    assert [line for line in done.stdout.splitlines() if not line.startswith("rigd")] == ["2,3", "3", "2,3"]


SHOWS_ITS_VARIABLES = "python -c 'import json, os; print(json.dumps(dict(os.environ)))'"


def test_a_job_that_is_submitted_from_a_job_gets_its_own_variables_and_keeps_the_users(rig):
    (mps := rig.folder / "mps").mkdir()
    os.mkfifo(mps / "control")
    rig.configure(f'[jobs]\nmps_folder = "{mps}"')
    assert rig.ctl("reload").returncode == 0
    inner = f"rigctl run --launcher none --gpus 3, -- {SHOWS_ITS_VARIABLES}"
    users = {"NCCL_DEBUG": "WARN", "PYTHONPATH": "src", "CUDA_VISIBLE_DEVICES": "7"}
    direct = json.loads(rig.ctl(*shlex.split(inner)[1:], env=users).stdout)
    outer = f"[ $RANK = 0 ] || exit 0; GLOO_SOCKET_IFNAME=eth9 {inner} > nested.json"
    done = rig.ctl(
        "run", "--gpus", "0,1", "--share", "4G", "--launcher", "ddp", "--", "sh", "-c", outer, env=users
    )
    assert "It shares through NVIDIA MPS" in done.stdout
    nested, job = json.loads((rig.folder / "nested.json").read_text()), rig.job(3)
    assert nested.keys() - {"PWD", "SHLVL", "_"} == direct.keys() - {"PWD", "SHLVL", "_"}
    assert (nested["NCCL_RAS_ADDR"], nested["MASTER_PORT"]) == (
        f"localhost:{job['ports'][1]}",
        str(job["ports"][0]),
    )
    assert nested["CUDA_MPS_PIPE_DIRECTORY"] == str(rig.state / "jobs/3/no-mps")
    assert (nested["NCCL_DEBUG"], nested["GLOO_SOCKET_IFNAME"]) == ("WARN", "eth9")
    assert nested["PYTHONPATH"] == direct["PYTHONPATH"]


def test_a_job_that_adds_to_its_pythonpath_passes_the_patches_on_once(rig):
    inner = "PYTHONPATH=.:$PYTHONPATH rigctl run -- printenv PYTHONPATH"
    done = rig.ctl("run", "--", "sh", "-c", inner)
    (path,) = (line for line in done.stdout.splitlines() if not line.startswith("rigctl"))
    assert sum(entry.endswith("unedited/site") for entry in path.split(os.pathsep)) == 1


@pytest.mark.parametrize("record", ["", "[1]", '{"A": 1}', '{"A": [1, 2, 3]}', "[" * 10**4])
def test_a_damaged_record_of_variables_changes_none(record):
    assert jobenv.users_own({"A": "b", "RIGD_SET_VARIABLES": record}) == {"A": "b"}
