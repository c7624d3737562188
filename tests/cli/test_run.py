"""Launching, output and the end of a job. These scripts import no torch, so they are quick."""

import json
import os
import signal
import sys
import venv

import psutil
import pytest

from support.harness import alive, eventually, run

REPORT = """
    import json, os, sys
    facts = {"env": dict(os.environ), "argv": sys.argv, "cwd": os.getcwd(), "python": sys.executable}
    print(json.dumps({**facts, "umask": os.umask(0), "cpus": sorted(os.sched_getaffinity(0))}))
"""


def reports(rig, job_id, ranks):
    return [json.loads(rig.ctl("logs", job_id, "--rank", rank).stdout) for rank in range(ranks)]


def read_until(process, words):
    for line in process.stdout:
        if words in line:
            return line
    pytest.fail(f"rigctl ended without printing {words!r}")


def test_each_rank_gets_torchruns_variables_and_the_callers_world(rig):
    rig.write("report.py", REPORT)
    arguments = ["--lr", "3e-4", "a b", "$HOME", "{world_size}", '{"json": 1}', "--", "--gpus"]
    env = {"MINE": "x\ny", "RANK": "7", "CUDA_VISIBLE_DEVICES": "0", "PYTHONPATH": "/my/lib"}
    result = rig.ctl("run", "--gpus", "3,1", "report.py", "--", *arguments, env=env, umask=0o027)
    assert result.returncode == 0
    uuids = rig.column("uuid")
    for rank, facts in enumerate(reports(rig, 1, 2)):
        expected = {
            "RANK": str(rank),
            "LOCAL_RANK": str(rank),
            "WORLD_SIZE": "2",
            "LOCAL_WORLD_SIZE": "2",
            "MASTER_ADDR": "127.0.0.1",
            "CUDA_VISIBLE_DEVICES": f"{uuids[3]},{uuids[1]}",
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
            "RIGD_JOB_ID": "1",
            "MINE": "x\ny",
        }
        assert {key: facts["env"][key] for key in expected} == expected
        assert facts["env"]["PYTHONPATH"].endswith(":/my/lib")
        assert facts["argv"] == ["report.py", *(word.replace("{world_size}", "2") for word in arguments)]
        assert (facts["cwd"], facts["umask"]) == (str(rig.folder), 0o027)
    job = rig.json("show", 1)
    assert (job["state"], job["exit_code"], job["gpus"]) == ("succeeded", 0, ["0000:04:00.0", "0000:02:00.0"])


@pytest.mark.slow
def test_no_variable_of_torchruns_is_missing(rig):
    rig.write(
        "names.py",
        """
        import os
        print(*os.environ, file=open(os.environ["OUT"] + os.environ["RANK"], "w"), flush=True)
        """,
    )
    theirs = run(
        "torchrun", "--standalone", "--nproc-per-node=2", "names.py", cwd=rig.folder, env=rig.env(OUT="a")
    )
    assert theirs.returncode == rig.ctl("run", "names.py", "--gpus", 2, env={"OUT": "b"}).returncode == 0
    under_torchrun, under_rigd = (set((rig.folder / name).read_text().split()) for name in ("a1", "b1"))
    assert "GROUP_RANK" in under_torchrun
    # These two are for torchrun's own agent.
    assert under_torchrun - under_rigd <= {"TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_SIGNALS_TO_HANDLE"}


def test_the_job_runs_in_the_python_on_the_callers_path_with_rigd_alone_added(rig):
    venv.create(rig.folder / "env", symlinks=True)
    python = rig.folder / "env/bin/python"
    rig.write(
        "where.py",
        """
        import importlib.util, sys
        found = [bool(importlib.util.find_spec(name)) for name in ("rigd", "torch", "aiohttp")]
        print(sys.executable, *found)
        """,
    )
    result = rig.ctl("run", "--launcher", "none", "where.py", env={"PATH": str(python.parent)})
    assert result.stdout == f"{python} True False False\n"
    result = rig.ctl(
        "run", "--launcher", "none", "where.py", "--python", sys.executable, env={"PATH": "/none"}
    )
    assert result.stdout == f"{sys.executable} True True True\n"


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs a CPU for each of two nodes")
def test_ranks_are_pinned_near_their_cards(start):
    rig = start("rack26")
    rig.write("report.py", REPORT)
    assert rig.ctl("run", "report.py", "--gpus", "0,25").returncode == 0
    cpus = sorted(os.sched_getaffinity(0))
    assert [facts["cpus"] for facts in reports(rig, 1, 2)] == [cpus[0::2], cpus[1::2]]


def test_output_is_live_and_marked_by_rank(rig):
    rig.write(
        "talk.py",
        """
        import os, sys, time
        print("hello from", os.environ["RANK"], file=sys.stderr if os.environ["RANK"] == "1" else sys.stdout)
        while not os.path.exists("go"):
            time.sleep(0.05)
        """,
    )
    with rig.spawn("run", "talk.py", "--gpus", 2) as process:
        lines = {read_until(process, "hello"), read_until(process, "hello")}
        assert lines == {"hello from 0\n", "[rank1]: hello from 1\n"}
        assert rig.column("state") == ["busy", "busy", "idle", "idle"]
        assert "talk.py" in rig.ctl("status").stdout
        rig.write("go", "")
    assert process.returncode == 0
    assert rig.ctl("logs", 1, "--rank", 1).stdout == "hello from 1\n"


def test_a_progress_bar_shows_before_its_line_ends(rig):
    job = rig.shell(r"printf '\r 50%%'; sleep 100")
    eventually(lambda: rig.output(job) == " 50%")


def test_long_output_arrives_whole(rig):
    result = rig.ctl("run", "--launcher", "none", "--", "seq", 500_000)
    assert result.stdout == "".join(f"{n}\n" for n in range(1, 500_001))


@pytest.mark.parametrize(("script", "code"), [("exit 0", 0), ("exit 42", 42), ("kill -SEGV $$", 139)])
def test_the_exit_code_is_the_jobs(rig, script, code):
    assert rig.ctl("run", "--launcher", "none", "--", "sh", "-c", script).returncode == code
    assert rig.ctl("wait", 1).returncode == code
    assert rig.json("jobs")["jobs"][0]["state"] == ("failed" if code else "succeeded")


def test_ctrl_c_cancels_after_the_job_has_had_its_say(rig):
    script = "trap 'echo checkpoint; exit 0' TERM; echo ready; while :; do sleep 0.05; done"
    with rig.spawn("run", "--launcher", "none", "--", "sh", "-c", script) as process:
        read_until(process, "ready")
        process.send_signal(signal.SIGINT)
        assert "checkpoint\n" in process.stdout.read()
    assert process.returncode == 130
    assert (rig.job(1)["state"], rig.job(1)["exit_code"]) == ("cancelled", 130)


def test_ctrl_c_takes_a_waiting_job_out_of_the_queue(rig):
    rig.hold("go", gpus="all")
    with rig.spawn("run", "--launcher", "none", "--", "touch", "ran") as process:
        read_until(process, "behind job 1")
        process.send_signal(signal.SIGINT)
        process.stdout.read()
    assert (process.returncode, rig.job(2)["state"], rig.job(2)["gpus"]) == (130, "cancelled", [])


def test_a_closed_terminal_does_not_cancel(rig):
    script = "echo ready; while [ ! -e go ]; do sleep 0.05; done; echo done"
    with rig.spawn("run", "--launcher", "none", "--", "sh", "-c", script) as process:
        read_until(process, "ready")
        process.send_signal(signal.SIGHUP)
    assert process.returncode == -signal.SIGHUP
    rig.write("go", "")
    assert rig.ctl("logs", "-f", 1).stdout == "ready\ndone\n"
    assert rig.job(1)["state"] == "succeeded"


def test_cancel_ends_every_descendant_before_it_frees_the_cards(start):
    rig = start(config="[jobs]\ncancel_grace_s = 0.5")
    job = rig.shell("trap '' TERM; (setsid sleep 100 & echo $!); echo $$; sleep 100", gpus="all")
    pids = eventually(lambda: len(words := rig.output(job).split()) == 2 and [int(word) for word in words])
    assert rig.json("cancel", job)["state"] == "cancelled"
    assert not any(map(alive, pids))
    assert rig.column("state") == ["idle"] * 4


def test_what_a_finished_job_leaves_behind_is_ended(rig):
    result = rig.ctl("run", "--launcher", "none", "--", "sh", "-c", "setsid sleep 100 & echo $!")
    assert result.returncode == 0
    assert not alive(int(result.stdout))


def test_jobs_wait_their_turn_and_say_why(rig):
    first, everything, small = rig.hold("one", gpus=2), rig.hold("two", gpus="all"), rig.shell("true")
    assert [job["reason"] for job in rig.json("jobs")["jobs"]] == [
        None,
        f"waiting for 4 cards, behind job {first}",
        f"waiting for 1 card, behind jobs {first}-{everything}",
    ]
    rig.write("one", "")
    eventually(lambda: rig.column("job_id") == [everything] * 4)
    assert rig.job(small)["state"] == "queued"
    rig.write("two", "")
    assert rig.ctl("wait", small).returncode == 0


def test_all_leaves_out_foreign_and_unschedulable_cards(start, stranger):
    rig = start(config='[[gpu]]\nid = "01:00.0"\nschedulable = false')
    rig.occupy(2, stranger.pid)
    eventually(lambda: rig.column("state")[2] == "foreign")
    result = rig.ctl("run", "--gpus", "all", "--launcher", "none", "--", "true")
    assert rig.job(1)["gpu_indices"] == [1, 3]
    assert "schedulable = false" in result.stderr
    assert f"sleep (pid {stranger.pid}" in result.stderr
    assert alive(stranger.pid)


def test_a_slow_card_is_not_taken_for_foreign_after_its_job(rig):
    job = rig.shell("echo $$; while [ ! -e go ]; do sleep 0.05; done", gpus="all")
    rig.occupy(1, int(eventually(lambda: rig.output(job))))
    eventually(lambda: rig.column("processes")[1])
    everything = rig.shell("true", gpus="all")
    rig.change(1, fault="hung")
    rig.write("go", "")
    # The last reading of card 1 still shows the job's process, for longer than a sample waits.
    rig.client.call("GET", f"jobs/{job}/wait", timeout_s=1.5)
    rig.change(1, fault=None)
    assert rig.ctl("wait", everything).returncode == 0
    assert "foreign" not in " ".join(rig.job(everything)["notes"])


def test_jobs_outlive_the_daemon(rig):
    ends_meanwhile = rig.shell("while [ ! -e one ]; do sleep 0.05; done; exit 7")
    script = "echo before; while [ ! -e two ]; do sleep 0.05; done; echo after"
    with rig.spawn("run", "--launcher", "none", "--", "sh", "-c", script) as attached:
        read_until(attached, "before")
        queued = rig.shell("echo once", gpus="all")
        rig.stop(kill=True)
        rig.write("one", "")
        eventually((rig.state / "jobs/1/outcome.json").exists)
        rig.start()
        assert rig.ctl("wait", ends_meanwhile).returncode == 7
        assert rig.column("state").count("busy") == 1
        rig.write("two", "")
        rest = attached.stdout.read()
    assert (attached.returncode, rest.count("after"), rest.count("before")) == (0, 1, 0)
    assert rig.ctl("wait", queued).returncode == 0
    assert rig.output(queued) == "once\n"


def test_a_job_whose_supervisor_is_killed_is_lost(rig):
    job = rig.shell("echo $$; exec sleep 100")
    pid = int(eventually(lambda: rig.output(job)))
    psutil.Process(pid).parent().kill()
    assert rig.ctl("wait", job).returncode == 125
    assert rig.job(job)["state"] == "lost"
    eventually(lambda: not alive(pid))


def test_a_job_that_cannot_start_says_why(rig):
    rig.hold("go", gpus="all")
    (rig.folder / "gone").mkdir()
    job = rig.json("run", "-d", "--launcher", "none", "--", "true", cwd=rig.folder / "gone")["id"]
    (rig.folder / "gone").rmdir()
    rig.write("go", "")
    result = rig.ctl("wait", job)
    assert result.returncode == 125
    assert "could not start" in result.stdout
    assert "gone" in result.stdout


def test_hostile_names_and_output_stay_text(rig):
    name = "a\x1b]0;title\x07\n'; DROP TABLE jobs; $(touch x).py"
    rig.write(name, r"print('\x1b[31mred\x1b[0m \x1b]52;c;ZXZpbA==\x07'); raise ValueError('\x1b[2J')")
    result = rig.ctl("run", name)
    assert "\x1b[31mred\x1b[0m \\x1b]52" in result.stdout
    shown = [
        result.stderr,
        rig.log,
        *(rig.ctl(*words).stdout for words in (["jobs"], ["show", 1], ["wait", 1])),
    ]
    assert not [output for output in shown if "\x1b" in output or "\x07" in output]
    assert len(rig.ctl("jobs").stdout.splitlines()) == 3
    assert not (rig.folder / "x").exists()


def test_bytes_that_are_not_utf8_reach_the_job(rig):
    script = 'printf "%s%s" "$1" "$ODD" > out'
    result = rig.ctl(
        "run", "--launcher", "none", "--", "sh", "-c", script, "sh", b"\xff", env={"ODD": "\udcfe\u00e9"}
    )
    assert result.returncode == 0
    assert (rig.folder / "out").read_bytes() == b"\xff\xfe\xc3\xa9"
    assert rig.ctl("show", 1).returncode == 0
