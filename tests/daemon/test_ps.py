"""`rigctl ps`."""

import asyncio
import subprocess
import sys
import threading

from rigd.base import procfs
from rigd.host import processes
from support.harness import assert_refused, cards_toml, eventually


def test_ps_lists_jobs_strangers_and_desktops_once_each(start):
    rig = start(cards_toml(4))
    assert "No process is using a card." in rig.ctl("ps").stdout
    command = [sys.executable, "-m", "rigd.sim.fake_job", "3"]
    job_id = rig.submit("", "0-1", name="train", command=command, env=rig.env())
    words = [sys.executable, "-c", "import time; time.sleep(170)", "a b\x1b[2J", b"\xff"]
    with subprocess.Popen(words) as stranger:
        try:
            rig.occupy(2, stranger.pid, 2048)
            rig.sim("desktop", 3, 300)
            eventually(lambda: [len(each["gpus"]) for each in rig.json("ps")["processes"]] == [2, 1, 1])
            (own, other, desktop), shown = rig.json("ps")["processes"], rig.ctl("ps").stdout
            (half,) = rig.json("ps", "--gpus", 1)["processes"]
        finally:
            stranger.kill()
    assert (own["job"], own["memory_used_bytes"], half["memory_used_bytes"]) == (job_id, 6 * 2**30, 3 * 2**30)
    assert (other["pid"], other["job"], other["gpus"]) == (stranger.pid, None, ["0000:03:00.0"])
    assert 0 <= other["age_s"] < 60 and other["user"] == own["user"]
    assert (desktop["is_graphics"], desktop["command"], desktop["age_s"]) == (True, None, None)
    assert "job 1 (train)" in shown and "'a b\\x1b[2J'" in shown
    eventually(lambda: stranger.pid not in [each["pid"] for each in rig.json("ps")["processes"]], 5)
    assert_refused(rig.ctl("ps", "--gpus", 9), 2, "no card 9")


def test_ps_says_what_it_cannot_see(start):
    rig = start(cards_toml(1, extra='unsupported = ["processes"]'))
    assert rig.ctl("ps").stdout.splitlines()[1:] == [
        "The driver does not list the processes on card 0 (0000:01:00.0)."
    ]


def test_a_process_that_is_stuck_holds_up_nothing(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(procfs, "command", lambda pid: ["quick"] if pid == 1 else released.wait() and [])
    monkeypatch.setattr(processes, "COMMANDS_DEADLINE_S", 0.5)
    try:
        assert asyncio.run(processes.CommandReader().read([1, 2])) == {1: "quick"}
    finally:
        released.set()
