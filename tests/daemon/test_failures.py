"""When one rank dies, its traceback is the one shown."""

import pytest

from support.harness import alive

DDP = """
    import os, signal, sys, time
    import torch, torch.distributed as dist

    dist.init_process_group("gloo")
    how = sys.argv[1]
    try:
        for step in range(10_000):
            if step == 3 and dist.get_rank() == 1:
                if how == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                raise ValueError("the real cause")
            dist.all_reduce(torch.ones(4))
    finally:
        if how == "slow" and dist.get_rank() == 1:
            # The peers lose their connection, and exit, before this rank has printed anything.
            dist.destroy_process_group()
            time.sleep(2)
"""


@pytest.mark.parametrize("how", ["raise", "slow"])
@pytest.mark.preload("torch")
def test_the_first_failure_is_shown_and_its_victims_are_not(rig, how):
    rig.write("ddp.py", DDP)
    result = rig.ctl("run", "ddp.py", "--gpus", 3, "--", how)
    assert result.returncode == 1
    assert result.stdout.count("Traceback") == 1
    assert "[rank1]: ValueError: the real cause" in result.stdout
    assert "[rank1]: [rank1]" not in result.stdout
    assert rig.job(1)["reason"] == "rank 1 exited with code 1: ValueError: the real cause"
    if how == "slow":
        assert "Traceback" in rig.ctl("logs", 1, "--rank", 0).stdout + rig.ctl("logs", 1, "--rank", 2).stdout


@pytest.mark.slow
@pytest.mark.preload("torch")
def test_a_killed_rank_gives_its_signal(rig):
    rig.write("ddp.py", DDP)
    result = rig.ctl("run", "ddp.py", "--gpus", 2, "--", "kill")
    assert result.returncode == 137
    assert "rank 1 was killed by SIGKILL" in result.stderr
    assert "Traceback" not in result.stdout


def test_the_others_are_stopped(rig):
    rig.write(
        "one_fails.py",
        """
        import glob, os, sys, time
        open(f"pid.{os.getpid()}", "w")
        while os.environ["RANK"] != "2" or len(glob.glob("pid.*")) < 4:
            time.sleep(0.05)
        sys.exit(9)
        """,
    )
    assert rig.ctl("run", "one_fails.py", "--gpus", "all").returncode == 9
    assert [alive(int(path.suffix[1:])) for path in rig.folder.glob("pid.*")] == [False] * 4
    assert rig.column("state") == ["idle"] * 4


def test_the_earlier_traceback_wins_over_the_earlier_exit(rig):
    rig.write(
        "race.py",
        """
        import atexit, os, time
        if os.environ["RANK"] == "0":
            atexit.register(lambda: (open("raised", "w"), time.sleep(1.5)))
            raise KeyError("first")
        while not os.path.exists("raised"):
            time.sleep(0.05)
        time.sleep(0.2)
        raise OSError("second")
        """,
    )
    result = rig.ctl("run", "race.py", "--gpus", 2)
    assert "KeyError: 'first'" in result.stdout
    assert "second" not in result.stdout


def test_a_traceback_that_a_rank_survives_is_shown(rig):
    rig.write(
        "logs.py", "import traceback\ntry: 1 / 0\nexcept Exception: traceback.print_exc()\nprint('went on')"
    )
    result = rig.ctl("run", "logs.py", "--gpus", 2)
    assert result.returncode == 0
    assert result.stdout.count("ZeroDivisionError") == result.stdout.count("went on") == 2
