"""`Client` waits as long as a request is meant to, and still notices a daemon that hangs or dies."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from rigd import client
from rigd.errors import HungUp
from support.harness import cards_toml, eventually

SILENCE_S = 1.5  # In place of a minute. A busy machine must still answer a check within it.


class Counting(client.Client):
    """Counts its successful checks of the daemon."""

    checks = 0

    def call(self, method, path, body=None, **query):
        answer = super().call(method, path, body, **query)
        self.checks += query == {"most": 0}
        return answer


def waits(job, last_event):
    """Returns each kind of request that waits. All return True once the job has succeeded."""
    path = f"jobs/{job}"
    return [
        lambda own: own.call("GET", f"{path}/wait")["state"] == "succeeded",
        lambda own: own.call("GET", f"{path}/wait", timeout_s=500)["state"] == "succeeded",
        lambda own: own.call("GET", f"{path}/wait?until=ended")["state"] == "succeeded",
        lambda own: own.call("GET", "events", after=last_event, timeout_s=500)["events"][0]["job_id"] == job,
        lambda own: b"".join(own.stream(f"{path}/log", follow=1)) == b"waiting\nreleased\n",
        lambda own: "".join(frame["lines"] for frame in own.frames(job, follow=1)) == "waiting\nreleased\n",
    ]


@pytest.fixture
def waiting(start, monkeypatch):
    """Starts a job and every kind of wait for it, and returns once each has outlasted the timeout."""
    rig = start(cards_toml(1))
    job = rig.hold("go")
    eventually(lambda: rig.output(job))
    requests = waits(job, rig.client.call("GET", "events")["events"][-1]["id"])
    clients = [Counting(str(rig.socket)) for _ in requests]
    with ThreadPoolExecutor(len(requests)) as pool, monkeypatch.context() as patch:
        patch.setattr(client, "TIMEOUT_S", SILENCE_S)
        answers = [pool.submit(request, own) for request, own in zip(requests, clients, strict=True)]
        try:
            eventually(lambda: all(own.checks for own in clients) or any(a.done() for a in answers))
            assert [answer.result() for answer in answers if answer.done()] == []
            yield rig, answers
        finally:
            rig.write("go", "")


def test_a_request_that_is_meant_to_wait_outlasts_the_timeout(waiting):
    rig, answers = waiting
    rig.write("go", "")
    assert [answer.result(60) for answer in answers] == [True] * len(answers)


def test_a_daemon_that_hangs_ends_every_wait(waiting):
    rig, answers = waiting
    daemon = psutil.Process(rig.process.pid)
    daemon.send_signal(signal.SIGSTOP)
    try:
        assert {type(answer.exception(60)) for answer in answers} == {HungUp}
    finally:
        daemon.send_signal(signal.SIGCONT)


def test_a_daemon_that_dies_ends_every_wait(waiting):
    rig, answers = waiting
    rig.stop(kill=True)
    errors = [type(answer.exception(60)) for answer in answers]
    assert errors.count(HungUp) >= len(answers) - 1  # Raw bytes have no last frame to be missed.


def test_an_ordinary_request_fails_at_its_first_timeout(folder, monkeypatch):
    monkeypatch.setattr(client, "TIMEOUT_S", 0.05)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path := str(folder / "silent.sock"))
        listener.listen()
        with pytest.raises(HungUp, match="stopped answering"):
            client.Client(path).call("GET", "status")
        listener.setblocking(False)
        listener.accept()[0].close()
        with pytest.raises(BlockingIOError):  # There was no second connection for a check.
            listener.accept()
