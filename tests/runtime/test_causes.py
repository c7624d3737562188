"""Why a job has failed or hangs, behind real launchers."""

import re

import pytest

from rigd.runtime import errortext
from rigd.runtime.supervisor import memory
from support.harness import SCRIPTS, assert_refused, eventually

preload = pytest.mark.preload
pytestmark = [preload("torch"), pytest.mark.slow]

TROUBLED = SCRIPTS / "troubled.py"
TORCHRUN = ("torchrun", "--nproc-per-node", "{world_size}")
OWN_LAUNCHER = 'for rank in 0 1; do WORLD_SIZE=2 RANK=$rank python "$@" >$rank.log 2>&1 & done; wait; exit 3'
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
STALLS_SOON = "[jobs]\nstall_s = 2\ncancel_grace_s = 1"


def failed(rig, *command, gpus=2, **env):
    done = rig.ctl(
        "run", "--gpus", gpus, "--", *command, env={"KERNEL_LOG": str(rig.state / "sim/kmsg"), **env}
    )
    job = rig.client.call("GET", "jobs")["jobs"][-1]
    assert job["state"] == "failed" and job["reason"] in done.stderr, done.stdout + done.stderr
    return job


@pytest.mark.parametrize(
    "launcher",
    [
        TORCHRUN,
        (*TORCHRUN, "--redirects", 3),
        ("accelerate", "launch", "--multi_gpu", "--num_processes", 2),
        ("sh", "-c", OWN_LAUNCHER, "sh"),
        ("sh", "-c", 'PYTHONPATH= torchrun --nproc-per-node 2 --tee 3 "$@"', "sh"),
    ],
    ids=["torchrun", "hidden output", "accelerate", "a shell script", "without rigd inside"],
)
def test_the_reason_is_the_first_failed_ranks_own_exception(rig, launcher):
    job = failed(rig, *launcher, TROUBLED, "raise")
    assert job["reason"] == f"rank 1 failed: {OUT_OF_MEMORY}"
    assert ["smaller micro-batch" in line for line in job["advice"]] == [True]


LIGHTNING = """
    import lightning, torch

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(2, 1)

        def training_step(self, batch, number):
            return self.net(batch).sum() / (1 if number < 3 else {0: 1}[self.global_rank])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    trainer = lightning.Trainer(accelerator="cpu", devices=2, logger=False, enable_checkpointing=False)
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(20, 2)))
"""


@preload("lightning")
@pytest.mark.xdist_group("frameworks")
def test_a_rank_that_lightning_has_started_is_named(rig):
    job = rig.json("run", "-d", rig.write("train.py", LIGHTNING), "--gpus", 2, "--launcher", "none")
    assert rig.ended(job["id"])["reason"] == "rank 1 failed: KeyError: 1"


def test_a_spawned_rank_and_a_signal_or_an_exit_behind_torchrun_are_told(rig):
    spawned = failed(rig, "sh", "-c", f"python {TROUBLED} raise spawn")
    assert spawned["reason"].endswith(OUT_OF_MEMORY)
    (rig.folder / "checkpoint").unlink()
    assert failed(rig, *TORCHRUN, TROUBLED, "segfault")["reason"] == "rank 1 was killed by SIGSEGV"
    (rig.folder / "checkpoint").unlink()
    assert failed(rig, *TORCHRUN, TROUBLED, "exit")["reason"] == "rank 1 exited with code 3"


def test_a_ranks_helper_that_was_allowed_to_fail_is_not_blamed(rig):
    script = rig.write("train.py", f"import os; os.system('python -c 1/0 2>&-')\n{TROUBLED.read_text()}")
    assert failed(rig, *TORCHRUN, script, "raise")["reason"] == f"rank 1 failed: {OUT_OF_MEMORY}"


def test_an_earlier_command_that_was_allowed_to_fail_is_not_blamed(rig):
    job = failed(rig, "sh", "-c", "RANK=1 python -c 1/0; python -c 'import no_such_package'")
    assert job["reason"].endswith("No module named 'no_such_package'") and "Install" in job["advice"][0]


@pytest.mark.parametrize("launcher", [("python",), TORCHRUN, ("sh", "-c", OWN_LAUNCHER, "sh")])
def test_a_kill_for_host_memory_is_stated_with_its_size(rig, launcher):
    job = failed(rig, *launcher, TROUBLED, "host-oom")
    stated = r"the host ran out of memory, and the kernel killed rank 1 \(pid \d+\), which held 30 GiB"
    assert re.fullmatch(stated, job["reason"]) and "DataLoader workers" in job["advice"][0]


def test_another_programs_kill_for_memory_is_not_the_jobs(rig, stranger):
    line = f"Out of memory: Killed process {stranger.pid} (x) total-vm:9kB, anon-rss:8kB"
    job = failed(rig, "sh", "-c", f'echo "{line}" >> $KERNEL_LOG; sleep 0.3; kill -9 $$')
    assert "perhaps" in job["reason"]


def test_the_cgroups_count_tells_of_a_kill_where_the_kernel_log_cannot(folder, monkeypatch):
    monkeypatch.setattr(memory, "CGROUPS", str(folder))
    monkeypatch.setattr(memory.procfs, "contents", lambda *_: b"0::/shared\n")
    (events := folder / "shared/memory.events").parent.mkdir()
    events.write_text("oom 0\noom_kill 2\n")
    kills = memory.OomKills()
    assert kills.recent(0, was_killed=True) is None
    events.write_text("oom 0\noom_kill 3\n")
    assert [kills.recent(*asked) for asked in ((1, True), (2, False), (500, True))] == ["host", None, None]


@pytest.mark.parametrize("launcher", [("python",), TORCHRUN])
def test_a_timeout_blames_the_rank_that_was_waited_for(rig, launcher):
    job = failed(rig, *launcher, TROUBLED, "prepare", gpus=3, TIMEOUT_S="8")
    blamed = r"a collective timed out waiting for rank 0: rank 0 was in prepare_data \(troubled.py:\d+\)"
    assert re.fullmatch(blamed, job["reason"]) and "timeout=" in job["advice"][0]


WATCHDOG = """
    import os, sys, time, torch.distributed as dist
    dist.init_process_group("gloo")
    def prepare_data():
        time.sleep(600)
    dist.get_rank() or prepare_data()
    time.sleep(5)
    words = "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1, OpType=ALLREDUCE)"
    print("terminate called after throwing an instance of 'c10::DistBackendError'", file=sys.stderr)
    print(f"  what():  [PG ID 0 Rank 1] Process group watchdog thread terminated with exception: {words}")
    os.abort()
"""


def test_so_does_an_abort_by_nccls_watchdog(rig):
    job = failed(rig, "python", rig.write("train.py", WATCHDOG))
    assert (
        job["reason"] == "a collective timed out waiting for rank 0: rank 0 was in prepare_data (train.py:5)"
    )


@pytest.mark.parametrize("launcher", [("python",), TORCHRUN])
def test_ranks_with_different_numbers_of_steps_are_told_so(rig, launcher):
    job = failed(rig, *launcher, TROUBLED, "uneven")
    assert (
        job["reason"] == "rank 1 had ended early; the ranks have begun different numbers of steps "
        "(12 on rank 1, 13 on rank 0)"
    )
    assert "same number of batches" in job["advice"][0]


@pytest.mark.parametrize(
    ("trouble", "place"),
    [
        ("hang", r"is in read_shard \(troubled.py:\d+\);"),
        ("freeze", r"is in decode_image \(.*frozen in native code"),
    ],
)
def test_a_stall_names_the_rank_that_the_others_wait_for(start, trouble, place):
    rig = start(config=STALLS_SOON)
    rig.json("run", "-d", TROUBLED, "--gpus", 3, "--", trouble)
    stall = eventually(lambda: rig.job(1)["stall"], 60)
    assert re.match(rf"ranks 0 and 2 wait in all-reduce \d+; rank 1 {place}", stall["summary"])
    assert "waiting for rank 1" in rig.events("stall")[0]["message"]
    shown = rig.ctl("show", 1).stdout
    assert stall["summary"] in shown and "is the slowest" not in shown and "Time left: unknown" in shown
    rig.await_passes(2)  # Asking for its stack has not woken it.
    assert rig.job(1)["stall"]["culprits"] == [1] and "troubled.py" in rig.job(1)["stall"]["stacks"]["1"]


@preload(None)
@pytest.mark.parametrize(
    ("trouble", "summary"),
    [
        ("freeze", r"rank 0 waits in all-reduce \d+; rank 1 is in decode_image"),
        (
            "uneven-waits",
            r"rank 0 waits in all-reduce .*; rank 1 waits in new_group.*different numbers of steps",
        ),
    ],
)
def test_ranks_that_a_script_has_spawned_are_told_apart_in_a_stall(start, trouble, summary):
    rig = start(config=STALLS_SOON)
    done = rig.ctl(
        "run", TROUBLED, "--gpus", 2, "--launcher", "none", "--on-stall", "fail", "--", trouble, "spawn"
    )
    assert done.returncode == 125 and re.search(summary, rig.job(1)["reason"]), done.stderr


def test_on_stall_fail_lets_a_retry_resume_the_job(start):
    rig = start(config=STALLS_SOON)
    done = rig.ctl("run", TROUBLED, "--gpus", 2, "--on-stall", "fail", "--retries", 1, "--", "freeze")
    assert (done.returncode, done.stdout.count("finished from step 10")) == (0, 2)
    (first,) = rig.job(1)["earlier"]
    assert first["exit_code"] == 125 and re.search("--on-stall.*rank 1 is in decode_image", first["reason"])
    assert_refused(rig.ctl("run", TROUBLED, "--on-stall", "fail", "--no-observe"), 2, "--no-observe")


def test_on_stall_fail_waits_until_the_disk_can_record_why(start):
    rig = start(config=STALLS_SOON)
    rig.json("run", "-d", TROUBLED, "--gpus", 2, "--on-stall", "fail", "--retries", 1, "--", "hang")
    eventually(lambda: (rig.folder / "checkpoint").exists())
    with rig.fill_disk():
        eventually(lambda: (rig.job(1)["stall"] or {}).get("is_total"), 60)
        rig.await_passes(2)
        rig.process.kill()
    rig.process.wait(30)
    assert (rig.start().ended(1)["state"], rig.job(1)["attempt"]) == ("succeeded", 2)


def test_on_stall_fail_spares_a_job_in_which_one_rank_evaluates(start):
    rig = start(config=STALLS_SOON)
    evaluation = (
        "rank or [time.sleep(0.2) for _ in __import__('tqdm').trange(40)]\n    dist.barrier()\n    print"
    )
    script = rig.write("train.py", TROUBLED.read_text().replace("print", evaluation))
    assert rig.ctl("run", script, "--gpus", 2, "--on-stall", "fail", "--", "none").returncode == 0


MIXED = """\
[rank0]: Traceback (most recent call last):
[rank1]: Traceback (most recent call last):
[rank1]:   File "train.py", line 3, in <module>
[rank0]:   File "train.py", line 9, in <module>
step 7
[rank1]: ValueError:
[rank1]: ======
[rank1]: no such column
 30%|###   | 3/10Traceback (most recent call last):
  File "x.py", line 1, in <module>
KeyboardInterrupt
[rank0]: RuntimeError: Connection closed by peer
"""


def test_mixed_tracebacks_are_told_apart():
    assert errortext.exceptions(MIXED) == [
        ("ValueError: no such column", 1),
        ("KeyboardInterrupt", None),
        ("RuntimeError: Connection closed by peer", 0),
    ]
