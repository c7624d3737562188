"""Kills the daemon at random moments under a stream of submissions and cancels, and audits every job.

The cards are simulated; the daemon, its database, the supervisors and the jobs are real. Each job writes its
own start and end into a ledger and locks its cards, and rigd's account is compared with that.
"""

import os
import random
import shutil
import sqlite3
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rigd.client import Client
from rigd.errors import HungUp, NoDaemon
from support import forked

SUBMITTERS = 3
MOST_OPEN = 24
FAULT_SHARE = 0.2
SERVICE = """
    exec 3> $CUDA_VISIBLE_DEVICES.lock
    flock -n 3 || echo "service clash" >> ledger
    echo "service start $RIGD_ATTEMPT" >> ledger
    exec sleep 5
"""
JOB = """
    echo "$1 start" >> ledger
    fd=3
    for card in $(echo "$CUDA_VISIBLE_DEVICES" | tr , ' '); do
        eval "exec $fd> $card.lock"
        flock -n $fd || echo "$1 clash" >> ledger
        fd=$((fd + 1))
    done
    sleep $2
    echo "$1 end" >> ledger
    exit $3
"""


@dataclass
class Sent:
    name: str
    exit_code: int
    job_id: int
    cancel_answer: str | None = None  # the job's state in the answer to a cancel


def audit(sent: Sequence[Sent], jobs: Sequence[dict[str, Any]], ledger: str) -> list[str]:
    marks, by_id = Counter(ledger.splitlines()), {job["id"]: job for job in jobs}
    names = Counter(job["name"] for job in jobs)
    faults = [f"doubled: {name} is {count} jobs" for name, count in names.items() if count > 1]
    faults += (
        f"doubled: {mark}"
        for mark, count in marks.items()
        if mark.startswith("service") and (count > 1 or "clash" in mark)
    )
    for each in sent:
        job = by_id.get(each.job_id)
        starts, ends = marks[f"{each.name} start"], marks[f"{each.name} end"]
        if job is None or job["name"] != each.name or job["state"] == "lost":
            faults.append(f"lost: {each}")
        elif starts > 1 or marks[f"{each.name} clash"]:
            faults.append(f"doubled: {each} started {starts} times, or shared a card")
        elif job["state"] == "cancelled":
            if not each.cancel_answer or job["exit_code"] != 130 or (starts and not job["gpus"]):
                faults.append(f"misreported: {each} is cancelled, and started {starts} times")
        else:
            state = "failed" if each.exit_code else "succeeded"
            as_told = (job["state"], job["exit_code"], starts, ends) == (state, each.exit_code, 1, 1)
            if not as_told or each.cancel_answer == "cancelled":
                faults.append(f"misreported: {each} is {job['state']}: {job['reason']}, with {ends} ends")
    return faults


class Stream:
    def __init__(self, folder: Path) -> None:
        self.sent: list[Sent] = []
        self.counts: Counter[str] = Counter()
        self.stop = threading.Event()
        self._folder = folder
        self._client = Client(str(folder / "sock"))

    def call(self, method: str, path: str, body: object = None, **query: object) -> Any:
        """Repeats a request until a daemon answers, as rigctl does."""
        deadline = time.monotonic() + 120
        while True:
            try:
                return self._client.call(method, path, body, **query)
            except NoDaemon as error:
                if time.monotonic() > deadline:
                    raise
                self.counts["submissions and cancels cut off"] += (
                    isinstance(error, HungUp) and method == "POST"
                )
                time.sleep(0.01)

    def submit(self, name: str, command: list[str], **fields: object) -> int:
        request = {
            "command": command,
            "launcher": "none",
            "cwd": str(self._folder),
            "env": {"PATH": os.defpath},
        }
        return int(self.call("POST", "jobs", {**request, "name": name, "token": name, **fields})["id"])

    def use_shells(self) -> None:
        """Pipes a job's script into one shell after another, through rigctl."""
        env = {**os.environ, "RIGD_SOCKET": self._client.socket_path, "SHELL": "/bin/sh"}
        while not self.stop.wait(1):
            name = f"shell-{self.counts['shells']}"
            command = [sys.executable, "-m", "rigd.cli", "shell", "--name", name]
            script = f"set -- {name} 0.3 42\n{JOB}".encode()
            done = subprocess.run(
                command, input=script, env=env, cwd=self._folder, capture_output=True, check=False
            )
            if (
                done.returncode != NoDaemon.exit_code
            ):  # With that, it came between two daemons and made no job.
                (job_id,) = (job["id"] for job in self.call("GET", "jobs")["jobs"] if job["name"] == name)
                self.sent.append(Sent(name, done.returncode if done.returncode == 42 else -1, job_id))
                self.counts["shells"] += 1

    def feed(self, seed: int) -> None:
        pick, number = random.Random(seed), 0
        while not self.stop.wait(pick.uniform(0, 0.03)):
            waiting = self.call("GET", "jobs", ended=0)["jobs"]
            own = [
                each
                for each in self.sent[-60:]
                if each.name.startswith(f"{seed}-") and not each.cancel_answer
            ]
            if own and pick.random() < 0.1:
                victims = {each.job_id: each for each in pick.choices(own, k=pick.choice((1, 1, 3)))}
                for job in self.call("POST", "jobs/cancel", {"ids": list(victims)})["jobs"]:
                    victims[job["id"]].cancel_answer = job["state"]
            elif len(waiting) < MOST_OPEN and time.monotonic() % 20 < 16:  # In the lull, the service returns.
                name, code = f"{seed}-{(number := number + 1)}", pick.choice((0, 0, pick.randint(1, 120)))
                command = ["sh", "-c", JOB, "sh", name, f"{pick.expovariate(5):.3f}", str(code)]
                gpus = pick.choice(("1", "1", "1", "1", "2", "2,", "all"))
                self.sent.append(Sent(name, code, self.submit(name, command, gpus=gpus)))


def trial(kills: int, seed: int, folder: Path) -> tuple[Counter[str], list[str]]:
    (folder / "rigd.toml").write_text(
        "[power]\nlimit = 240\n[bench]\nauto = false\n[jobs]\nkeep_ended = 1000000\n"
    )
    options = ["--sim", "demo", "--config", "rigd.toml", "--state-dir", "state", "--socket", "sock"]
    pick, stream = random.Random(seed), Stream(folder)
    daemon = forked.Daemon(options, folder, os.environ, folder / "rigd.log")
    try:
        service = stream.submit("service", ["sh", "-c", SERVICE], kind="service", preemptible=True)
        with ThreadPoolExecutor() as pool:
            feeds = [pool.submit(stream.feed, seed * SUBMITTERS + each) for each in range(SUBMITTERS)]
            feeds.append(pool.submit(stream.use_shells))
            try:
                for _ in range(kills):
                    # Otherwise the kill most often comes while it starts and adopts jobs.
                    if pick.random() < 0.8:
                        stream.call("GET", "status")
                        if pick.random() < FAULT_SHARE:
                            stream.counts[
                                pick.choice((_delete_database, _delete_package))(folder / "state")
                            ] += 1
                    time.sleep(pick.uniform(0, 0.6))
                    daemon.kill()
                    if daemon.wait(30) != -9:
                        raise RuntimeError(
                            f"rigd ended by itself: {(folder / 'rigd.log').read_text()[-2000:]}"
                        )
                    stream.counts["jobs running at a kill"] += _running(folder)
                    daemon = forked.Daemon(options, folder, os.environ, folder / "rigd.log")
            finally:
                stream.stop.set()
        for feed in feeds:
            feed.result()
        served = stream.call("POST", f"jobs/{service}/cancel")
        stream.counts["starts of the service"] = served["attempt"]
        for job in stream.call("GET", "jobs", ended=0)["jobs"]:
            stream.call("GET", f"jobs/{job['id']}/wait", timeout_s=50)
        jobs = stream.call("GET", "jobs")["jobs"]
    finally:
        daemon.terminate()
        daemon.wait(30)
    log = (folder / "rigd.log").read_text()
    stream.counts["launches cut short, and queued again"] = log.count("cut short")
    stream.counts.update(f"jobs {job['state']}" for job in jobs)
    faults = audit(stream.sent, jobs, (folder / "ledger").read_text())
    if not (served["cancelling"] or served["reason"].startswith("cancelled before")):
        faults.append(f"lost: the service had ended, as {served['state']}: {served['reason']}")
    if "Traceback" in log:
        faults.append("the daemon logged a traceback")
    return stream.counts, faults


def _delete_database(state: Path) -> str:
    """Waits until it is back, since a kill before rigd has noticed would leave no copy at all."""
    (state / "rigd.db").unlink()
    deadline = time.monotonic() + 30
    while not (state / "rigd.db").exists():
        assert time.monotonic() < deadline, "the database was not written again"
        time.sleep(0.02)
    return "databases deleted"


def _delete_package(state: Path) -> str:
    shutil.rmtree(state / "lib", ignore_errors=True)
    return "copies of the package deleted"


def _running(folder: Path) -> int:
    """Counts the running jobs. It only reads, so that recovering the database is left to the next daemon."""
    query = "SELECT count(*) FROM jobs WHERE NOT ended AND json_extract(job, '$.state') = 'running'"
    with (
        suppress(sqlite3.Error),
        closing(sqlite3.connect(f"file:{folder}/state/rigd.db?mode=ro", uri=True)) as db,
    ):
        return int(db.execute(query).fetchone()[0])
    return 0
