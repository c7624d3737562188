"""The real Slurm, Metaflow and Horovod."""

import re
import socket
import subprocess
import sys

import pytest

from support.harness import BIN, ROOT, TOOLS, environment, eventually, run

SLURM_CONF = """ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
StateSaveLocation={folder}/slurm-state
SlurmdSpoolDir={folder}/slurm-spool
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
MailProg=/bin/true
HealthCheckProgram={folder}/check
HealthCheckInterval=5
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=4 Gres={gres}
PartitionName=all Nodes=ALL Default=YES
"""
# In namespaces of its own, with its programs laid over /usr and device nodes that stand for the cards.
SLURM_BOOT = """mount -t overlay overlay -o lowerdir={debian}/usr:/usr /usr
mount -t tmpfs none /run; mount -t tmpfs none /sys/fs/cgroup
mkdir dev; mount -t tmpfs none dev; cp -a /dev/null /dev/zero /dev/*random /dev/fd /dev/std* dev
mkdir dev/shm
for minor in 0 1 2 3; do mknod dev/nvidia$minor c 1 3; done; mount --move dev /dev
ip link set lo up; ip addr add 127.0.0.2/8 dev lo
/usr/sbin/slurmctld -D >&2 & /usr/sbin/slurmd -D >&2 &
echo ready; cat"""


@pytest.fixture
def slurm(start):
    rig = start("demo", '[jobs]\nscheduler = "slurm"')
    assert rig.ctl("gpu", "drain", 1).returncode == 0
    rig.configure(
        f'[jobs]\nscheduler = "slurm"\n[[gpu]]\nid = "{rig.column("bus_id")[1]}"\nschedulable = false'
    )
    assert rig.ctl("reload").returncode == 0
    exported, host = rig.ctl("export", "slurm").stdout, socket.gethostname().partition(".")[0]
    rig.write("gres.conf", exported)
    rig.write("cgroup.conf", "CgroupPlugin=cgroup/v1\n")
    rig.write(
        "slurm.conf",
        SLURM_CONF.format(host=host, folder=rig.folder, gres=re.search(r" Gres=(\S+)", exported)[1]),
    )
    check = f"export SLURM_CONF={rig.folder}/slurm.conf RIGD_SOCKET={rig.socket}"
    rig.write("check", f"#!/bin/sh\n{check}\n{BIN}/rigctl health --node-check slurm\n").chmod(0o755)
    env = environment(SLURM_CONF=str(rig.folder / "slurm.conf"))
    boot = ["unshare", "--mount", "--net", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-ec"]
    boot.append(SLURM_BOOT.format(debian=TOOLS / "debian"))
    with subprocess.Popen(
        boot, cwd=rig.folder, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as node:
        assert node.stdout.readline() == b"ready\n"
        enter = ("nsenter", f"--target={node.pid}", "--mount", "--net", f"--wdns={ROOT}")
        rig.slurm = lambda *words: run(*enter, f"--pid=/proc/{node.pid}/ns/pid_for_children", *words, env=env)
        eventually(lambda: rig.slurm("sinfo", "-ho", "%t").stdout.strip() == "idle")
        yield rig


def test_slurm_runs_the_example_on_the_exported_cards_and_drains_a_sick_node(slurm):
    uuids = slurm.column("uuid")
    given = slurm.slurm("srun", "--gres=gpu:3", "rigctl", "exec", "--launcher", "none", "--", "env").stdout
    assert sorted(re.search("CUDA_VISIBLE_DEVICES=(.*)", given)[1].split(",")) == sorted(
        {*uuids} - {uuids[1]}
    )
    out = slurm.folder / "out"
    done = slurm.slurm("sbatch", "--wait", "-o", out, "examples/slurm/train.sbatch", "--steps", 3)
    assert done.returncode == 0, out.read_text()
    assert "Cards: 2 given by Slurm" in out.read_text() and "(2 cards x k = " in out.read_text()
    assert slurm.ctl("gpu", "drain", 2).returncode == 0
    eventually(lambda: slurm.slurm("sinfo", "-ho", "%t %E").stdout.startswith("drain rigd: "))
    assert slurm.ctl("gpu", "undrain", 2).returncode == 0
    eventually(lambda: slurm.slurm("sinfo", "-ho", "%t").stdout.startswith("idle"))


@pytest.mark.parametrize("decorator", ["parallel", "pytorch_parallel"])
def test_a_metaflow_gang_trains_one_model_on_separate_cards(folder, decorator):
    source = (ROOT / "examples/metaflow/flow.py").read_text()
    source = source.replace("FlowSpec, parallel", f"FlowSpec, {decorator}").replace(
        "@parallel ", f"@{decorator} "
    )
    (folder / "flows").mkdir()
    (folder / "flows" / "flow.py").write_text(source)
    (folder / "train.py").write_text((ROOT / "examples/train.py").read_text())
    env = environment(USER="tester", CUDA_VISIBLE_DEVICES="4,5")
    done = run(sys.executable, "flows/flow.py", "--no-pylint", "run", env=env, cwd=folder)
    said = done.stdout + done.stderr
    assert done.returncode == 0 and "(2 cards x k = " in said, said
    assert "node 0 had cards ['4']" in said and "node 1 had cards ['5']" in said


def test_horovod_takes_rigds_k(rig):
    horovod = ("horovodrun", "-np", "{world_size}", "--gloo", "python", ROOT / "examples/horovod/train.py")
    done = rig.ctl(
        "run",
        "--gpus",
        2,
        "--launcher",
        "none",
        "--params",
        "350M",
        "--step-ms",
        120,
        "--",
        *horovod,
        "{accum}",
    )
    assert done.returncode == 0, done.stdout
    results = re.findall(r"of 2, k = (\d+): loss (\S+), weights (\S+)", done.stdout)
    assert [int(k) for k, _, _ in results] == [rig.job(1)["plan"]["accum"]] * 2 != [1, 1]
    assert results[0][2] == results[1][2] and float(results[0][1]) < 0.01
