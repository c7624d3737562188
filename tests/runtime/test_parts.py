"""Two supervisors on this machine, each with one part of the same job."""

import json
import os
import socket
import subprocess
import sys

import pytest

from rigd.errors import EXIT_NOT_RUN
from rigd.runtime import jobfiles
from rigd.runtime.supervisor.job import CLEANUP_GRACE_S
from support.harness import environment, eventually

SAVES_SLOWLY = f"""
import signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
open("ready", "w").close()
signal.sigwait([signal.SIGTERM])
time.sleep({CLEANUP_GRACE_S + 2})
open("saved", "w").close()
"""


def start_part(folder, position, port, command):
    meeting = jobfiles.Meeting(
        run_id="test",
        names=["a", "b"],
        position=position,
        address="127.0.0.1",
        listen="127.0.0.1",
        port=port,
        patience_s=120,
        offer={},
    )
    launch = jobfiles.Launch(
        command=command,
        cwd=str(folder),
        umask=0o022,
        env=environment(),
        ranks=[jobfiles.RankLaunch(wrapper=[], env={}, cpus=[])],
        prefix="",
        banner=[],
        cancel_grace_s=60,
        time_limit_s=None,
        memory_bytes=None,
        log_limit_bytes=2**20,
        mps=None,
        first_rank=position,
        python=sys.executable,
        meeting=meeting,
        tracking=None,
    )
    folder.mkdir()
    os.mkfifo(folder / jobfiles.CONTROL)
    (folder / jobfiles.SUPERVISOR_LOG).touch()
    (folder / jobfiles.OUTCOME_DRAFT).touch()
    (folder / jobfiles.ticket_file("1")).write_text(json.dumps(launch))
    return subprocess.Popen([sys.executable, "-m", "rigd.runtime.supervisor", folder, "1"])


@pytest.mark.slow
def test_a_part_has_the_whole_grace_to_save_when_another_is_stopped(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    a, b = tmp_path / "a", tmp_path / "b"
    with (
        start_part(a, 0, port, [sys.executable, "-c", SAVES_SLOWLY]) as saving,
        start_part(b, 1, port, ["sh", "-c", "touch ready; exec sleep 300"]) as stopped,
    ):
        try:
            eventually(lambda: (a / "ready").exists() and (b / "ready").exists(), 120)
            (b / jobfiles.CONTROL).write_bytes(jobfiles.CANCEL)
            saving.wait(90)
        finally:
            saving.kill()
            stopped.kill()
    outcome = json.loads((a / jobfiles.OUTCOME).read_text())
    assert (outcome["exit_code"], outcome["reason"]) == (EXIT_NOT_RUN, "its part on b was stopped")
    assert (a / "saved").exists()
