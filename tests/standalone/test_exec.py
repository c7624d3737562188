"""Under another scheduler. tests/integrations has the real Slurm, Metaflow and HTCondor tools."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from rigd.standalone import schedulers
from support.harness import BIN, EXAMPLE, ROOT, SCRIPTS, assert_refused, environment, eventually, run

RANKS = SCRIPTS / "ranks.py"
CHIRP = """#!/bin/sh
case "$*" in
    "put -mode cwt - "*) cat > "$5" ;;
    "fetch "*" -") cat "$2" ;;
    *) exit 1 ;;
esac
"""


def rigctl_exec(folder, env, *words):
    return run(BIN / "rigctl", "exec", *words, env=environment(RIGD_SOCKET="/absent", **env), cwd=folder)


def on_nodes(folder, envs, *words):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = {"MASTER_PORT": str(probe.getsockname()[1])}
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda env: rigctl_exec(folder, port | env, *words), envs))


def test_htcondor_nodes_trade_an_address_and_join_with_unlike_cards(folder):
    (folder / "condor_chirp").write_text(CHIRP)
    (folder / "condor_chirp").chmod(0o755)
    job = {
        "_CONDOR_NPROCS": "2",
        "_CONDOR_REMOTE_SPOOL_DIR": str(folder),
        "PATH": f"{BIN}:{folder}:/usr/bin:/bin",
    }
    nodes = [{"_CONDOR_PROCNO": "0", "CUDA_VISIBLE_DEVICES": "GPU-aaaa1111"}, {"_CONDOR_PROCNO": "1"}]
    nodes[1]["_CONDOR_AssignedGPUs"] = "GPU-bbbb2222, GPU-cccc3333"
    first, second = on_nodes(folder, [job | node for node in nodes], RANKS, "--interface", "lo", "--", "fail")
    assert "rank 0 of 3: 0 1 0, sum 6, cards GPU-aaaa1111." in first.stdout, first.stderr
    assert "rank 2 of 3: 1 2 1, sum 6, cards GPU-bbbb2222,GPU-cccc3333." in second.stdout
    assert (first.returncode, second.returncode) == (7, 7)
    assert "on node 1, rank 2 exited with code 7" in first.stderr and "Traceback" not in first.stdout


@pytest.mark.slow
def test_metaflow_tasks_split_the_cards_and_agree_on_k(folder):
    flow = {"MF_PARALLEL_NUM_NODES": "2", "MF_PARALLEL_MAIN_IP": "127.0.0.1", "CUDA_VISIBLE_DEVICES": "4,5"}
    nodes = [{**flow, "MF_PARALLEL_NODE_INDEX": str(n), "WORLD_SIZE": "9"} for n in range(2)]
    script = (
        ROOT / "tests" / "scripts" / "workload.py",
        "--",
        "--updates",
        8,
        "--passes",
        "{accum}",
        "--sync",
        "last",
    )
    done = on_nodes(folder, nodes, "--json", "--global-batch", 24, "--micro-batch", 4, *script)
    assert [each.returncode for each in done] == [0, 0], done[0].stderr + done[1].stderr
    jobs = [json.loads(each.stdout) for each in done]
    assert [(j["card_ids"], j["attempt"], j["observed"]["passes"]) for j in jobs] == [
        ([c], 1, 3) for c in "45"
    ]


@pytest.mark.slow
def test_a_node_that_never_comes_is_named(folder):
    step = {"SLURM_JOB_ID": "5", "SLURM_STEP_NUM_NODES": "2", "SLURM_NODEID": "0", "MASTER_ADDR": "127.0.0.1"}
    (done,) = on_nodes(folder, [{**step, "SLURM_STEP_NODELIST": "rig[07-08]"}], RANKS, "--wait", "2s")
    assert done.returncode == 125 and "rig08 did not come" in done.stderr


SLURM = {"SLURM_JOB_ID": "5", "SLURM_NODEID": "0"}


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"SLURM_JOB_ID": "5"}, "SLURM_JOB_NUM_NODES is not"),
        ({**SLURM, "SLURM_JOB_NUM_NODES": "2"}, "SLURM_JOB_NODELIST is not"),
        ({**SLURM, "SLURM_JOB_NUM_NODES": "2", "ENVIRONMENT": "BATCH"}, "srun"),
        ({**SLURM, "SLURM_STEP_NUM_NODES": "1", "SLURM_STEP_NUM_TASKS": "4"}, "4 tasks on 1 node"),
        ({"_CONDOR_PROCNO": "0"}, "_CONDOR_NPROCS is not"),
        ({"_CONDOR_PROCNO": "2", "_CONDOR_NPROCS": "2"}, "_CONDOR_PROCNO is '2'"),
        ({"MF_PARALLEL_NUM_NODES": "2", "MF_PARALLEL_NODE_INDEX": "0"}, "MF_PARALLEL_MAIN_IP is not"),
    ],
)
def test_a_half_set_environment_is_named(folder, env, words):
    assert_refused(rigctl_exec(folder, env, "--", "true"), 2, words)


def test_slurm_node_lists():
    assert schedulers.expand_nodelist("a[08-10,3],b,r[1-2]n[5]") == [
        "a08",
        "a09",
        "a10",
        "a3",
        "b",
        "r1n5",
        "r2n5",
    ]


def test_a_slurm_job_gets_the_exported_cards_and_never_the_sick_one(rig):
    assert rig.ctl("gpu", "drain", 1, "--reason", "a bad riser\\").returncode == 0
    exported, cards = rig.ctl("export", "slurm"), rig.status()["gpus"]
    files = [line.split()[2] for line in exported.stdout.splitlines() if line.startswith("Name=gpu")]
    assert files == [f"File=/dev/nvidia{minor}" for minor in sorted(cards[n]["minor"] for n in (0, 2, 3))]
    assert "not CUDA's" in exported.stderr and "\\\n" not in exported.stdout
    rig.write("gres.conf", exported.stdout)
    step = {**SLURM, "SLURM_JOB_NUM_NODES": "1", "SLURM_CONF": str(rig.folder / "slurm.conf")}
    step |= {"SLURM_STEP_GPUS": "0,1,2", "CUDA_VISIBLE_DEVICES": "0,1,2"}
    done = rigctl_exec(rig.folder, step, "--launcher", "none", "--", "printenv", "CUDA_VISIBLE_DEVICES")
    assert sorted(done.stdout.strip().split(",")) == sorted(cards[n]["uuid"] for n in (0, 2, 3))
    assert (
        f"OFFLINE_MACHINE_RESOURCE_GPUs = {cards[1]['uuid'][:12]}\n" in rig.ctl("export", "htcondor").stdout
    )


def test_under_another_scheduler_rigd_keeps_caps_and_health_and_takes_no_job(start):
    rig = start("demo", '[power]\nlimit = 240\n[jobs]\nscheduler = "slurm"\n[bench]\nauto = true')
    assert_refused(rig.ctl("run", "--", "true"), 125, "leaves scheduling to slurm", "rigctl exec")
    assert rig.true_limits_w() == [240] * 4 and not any(rig.column("probe"))
    assert rig.ctl("health", "--node-check", "htcondor").stdout == 'RigdHealthy = True\nRigdReason = ""\n'
    rig.sim("lost", 2)
    eventually(lambda: "RigdHealthy = False" in rig.ctl("health", "--node-check", "htcondor").stdout)
    rig.stop()
    assert "no daemon" in rig.ctl("health", "--node-check", "htcondor").stdout


@pytest.mark.slow
def test_a_script_with_rigd_train_and_an_unsized_accum_trains_to_its_end(folder):
    (folder / "train.py").write_text(EXAMPLE.read_text().replace("parse_args()", "parse_known_args()[0]"))
    done = rigctl_exec(
        folder, {"CUDA_VISIBLE_DEVICES": "0,1"}, "train.py", "--json", "--", "--steps", 10, "{accum}"
    )
    job = json.loads(done.stdout)
    assert (job["state"], job["attempt"], job["plan"]["accum"]) == ("succeeded", 1, 1), done.stderr
