"""What users do while the daemon is being killed. Jobs write their starts and ends, and lock their cards."""

import itertools
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil

from rigd.client import Client
from rigd.errors import BadInput, HungUp, NoDaemon, RigError
from rigd.runtime.reports import Observation
from support.kill_faults import Faults

MOST_OPEN = 24
SWEPT, COUNTED = 150, 300_000
LOGIN_SHELLS = list(filter(shutil.which, ("sh", "fish", "tcsh")))
# This stands in for ssh, and hands the command to a login shell here.
SSH = """sh -c 'for last; do :; done; exec "$0" -c "$last"' {}"""
ODD_WORD = "s/\\\\/x/ a!b\n'"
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


# It reports as a stalled rank does, again and again, since the folder may be deleted.
STALLS_ONCE = """
    echo run >> $1
    while [ $(wc -l < $1) = 1 ]; do echo "$2" > $RIGD_JOB_FOLDER/observed0.json; sleep 0.5; done
"""


@dataclass
class Sent:
    name: str
    exit_code: int
    job_id: int
    cancel_answer: str | None = None  # the job's state in the answer to a cancel


class Users:
    def __init__(self, folder: Path, host: Faults) -> None:
        self.sent: list[Sent] = []
        self.faults: list[str] = []
        self.interrupted: set[str] = set()  # Jobs of these names are cancelled, if they were made at all.
        self.counts: Counter[str] = Counter()
        self.has_later_date = False  # True while the daemon's date is ahead
        self.stop = threading.Event()
        self.client = Client(str(folder / "sock"))
        self._folder = folder
        self._host = host

    def call(self, method: str, path: str, body: object = None, **query: object) -> Any:
        """Repeats a request until a daemon answers, as rigctl does, and until the disk has room."""
        deadline = time.monotonic() + 300
        while True:
            try:
                return self.client.call(method, path, body, **query)
            except RigError as error:
                is_passing = isinstance(error, NoDaemon) or "so nothing was changed" in error.cause
                if time.monotonic() > deadline or not is_passing:
                    raise
                self.counts["requests cut off"] += isinstance(error, HungUp) and method == "POST"
                time.sleep(0.02)

    def submit(self, name: str, command: list[str], **fields: object) -> Any:
        request = {
            "command": command,
            "launcher": "none",
            "cwd": str(self._folder),
            "env": {"PATH": os.defpath},
        }
        return self.call("POST", "jobs", {**request, "name": name, "token": name, **fields})

    def ended(self, job_id: int) -> Any:
        while (job := self.call("GET", f"jobs/{job_id}"))["exit_code"] is None:
            time.sleep(0.2)
        return job

    def feed(self, seed: int) -> None:
        pick, number = random.Random(seed), 0
        while not self.stop.wait(pick.uniform(0, 0.1)):
            waiting = self.call("GET", "jobs", ended=0)["jobs"]
            own = [
                each
                for each in self.sent[-60:]
                if each.name.startswith(f"{seed}-") and not each.cancel_answer
            ]
            if own and pick.random() < 0.03:
                victims = {each.job_id: each for each in pick.choices(own, k=pick.choice((1, 1, 3)))}
                for job in self.call("POST", "jobs/cancel", {"ids": list(victims)})["jobs"]:
                    victims[job["id"]].cancel_answer = job["state"]
            elif len(waiting) < MOST_OPEN and time.monotonic() % 20 < 16:  # In the lull, the service returns.
                name, code = f"{seed}-{(number := number + 1)}", pick.choice((0, 0, pick.randint(1, 120)))
                command = ["sh", "-c", JOB, "sh", name, f"{pick.expovariate(5):.3f}", str(code)]
                gpus = pick.choice(("1", "1", "1", "1", "2", "2,", "all", "none"))
                self.sent.append(Sent(name, code, self.submit(name, command, gpus=gpus)["id"]))

    def use_shells(self) -> None:
        """Pipes a job's script into one shell after another."""
        for name in self._turns("shell", 2):
            done, job_id = self._rigctl(name, "shell", stdin=f"set -- {name} 0.3 42\n{JOB}")
            if job_id:
                self.sent.append(Sent(name, 42 if done.returncode == 42 else -1, job_id))
                self.counts["shells"] += 1

    def read_attached(self) -> None:
        """Reads twice as much output as the log may hold."""
        whole = "".join(f"{number}\n" for number in range(1, COUNTED + 1))
        for name in self._turns("reader", 5):
            done, job_id = self._rigctl(name, "run", "--launcher", "none", "--", "seq", str(COUNTED))
            if job_id and job_id not in self._host.logs_deleted:
                self.counts["attached runs"] += 1
                if (done.returncode, done.stdout) != (0, whole):
                    said = f"{len(done.stdout)} of {len(whole)} bytes, and {done.stderr[-300:]!r}"
                    self.faults.append(f"lost: the reader of job {job_id} got {said}")

    def come_through_other_shells(self) -> None:
        """Sweeps a shell command that has odd words and braces of its own, through -H."""
        command = ["sh", "-c", 'lr=own; printf "%s\\n" "{lr} ${lr} $1"', "-", ODD_WORD]
        for name, shell in zip(self._turns("remote", 10), itertools.cycle(LOGIN_SHELLS)):
            words = ["--sweep", "lr=1", "--launcher", "none", "--", *command]
            done, job_id = self._rigctl(name, "run", *words, login_shell=shell)
            if job_id and job_id not in self._host.logs_deleted:
                self.counts["runs through -H"] += 1
                if done.stdout != f"1 own {ODD_WORD}\n":
                    said = f"{done.stdout!r} and {done.stderr[-300:]!r}"
                    self.faults.append(f"misreported: through {shell}, job {job_id} gave {said}")

    def interrupt_a_submission(self, daemon: psutil.Process) -> None:
        """Presses Ctrl-C while the daemon is frozen, which then wakes to the request just before its kill."""
        self.interrupted.add(name := f"interrupted-{len(self.interrupted)}")
        daemon.suspend()
        with self._start_rigctl(name, "run", "--launcher", "none", "--", "sleep", "60") as submitting:
            while not psutil.Process(submitting.pid).net_connections("unix"):
                time.sleep(0.02)
            time.sleep(0.2)
            submitting.send_signal(signal.SIGINT)
            said = submitting.communicate(timeout=30)[1]
        daemon.resume()
        if submitting.returncode != 130 or "the daemon does not answer" not in said:
            self.faults.append(f"misreported: {name} ended with {submitting.returncode}: {said}")

    def retry_chains(self) -> None:
        """Runs a job after another, and then retries both."""
        for name in self._turns("chain", 1):
            first = self.submit(f"{name}-a", ["sh", "-c", f"echo a >> {name}; sleep 0.2; echo A >> {name}"])[
                "id"
            ]
            second = self.submit(f"{name}-b", ["sh", "-c", f"echo b >> {name}"], after=[first])["id"]
            before = self.ended(second)
            # A retry that was cut off may have been made, and must not be sent again then.
            while self.call("GET", f"jobs/{second}")["attempt"] == before["attempt"]:
                with suppress(RigError):
                    self.client.call("POST", "jobs/retry", {"ids": [first, second]})
            self.ended(second)
            with open(self._folder / name, "a+") as file:
                file.seek(0)
                marks = "".join(file.read().split())
            self.counts["chains retried"] += 1
            if marks != "aAbaAb":
                self.faults.append(f"doubled: the chain of jobs {first} and {second} ran {marks}")

    def cancel_sweeps(self) -> None:
        """Submits a held sweep that is named by its values, one of them empty, and cancels it.

        A job that is older than the sweep and ends after it has to be among the latest endings.
        """
        for name in self._turns("sweep", 5):
            sweep = {"tag": [f"{name}-{number}" for number in range(SWEPT)]}
            with suppress(BadInput):
                empty = self.submit("{tag}", ["true", "{tag}"], token=f"{name}-empty", sweep={"tag": [""]})
                self.ended(empty["id"])
            older = self.submit(f"{name}-older", ["true"], hold=True)["id"]
            ids = self.submit("{tag}", ["touch", "{tag}"], token=name, sweep=sweep, hold=True)["ids"]
            self.call("POST", "jobs/cancel", {"ids": ids})
            states = {self.call("GET", f"jobs/{job_id}")["state"] for job_id in (ids[0], ids[-1])}
            self.call("POST", "jobs/cancel", {"ids": [older]})
            if older not in (job["id"] for job in self.call("GET", "jobs", ended=SWEPT // 2)["jobs"]):
                self.faults.append(f"misreported: job {older} is not among the latest endings")
            self.counts["sweeps cancelled"] += 1
            if len(ids) != SWEPT or states != {"cancelled"} or any(self._folder.glob(f"{name}-*")):
                self.faults.append(f"misreported: the sweep from job {ids[0]} is {states}")

    def start_at_times(self) -> None:
        """Submits jobs that are due in two seconds. Only a daemon whose date is ahead may start one early."""
        for name in self._turns("at", 2):
            later_dates = self.counts["daemons with a later date"] - self.has_later_date
            command, at_unix_s = ["sh", "-c", f"date +%s.%N >> {name}"], time.time() + 2
            job_id = self.submit(name, command, start_at_unix_s=at_unix_s)["id"]
            while self.call("GET", f"jobs/{job_id}")["state"] == "queued":
                if self.stop.wait(0.2):  # The last daemon's date may be years behind.
                    self.call("POST", f"jobs/{job_id}/cancel")
                    return
            starts = (self._folder / name).read_text().split() if self.ended(job_id)["exit_code"] == 0 else []
            is_misled = self.counts["daemons with a later date"] > later_dates
            self.counts["jobs with --at"] += 1
            if len(starts) != 1 or (float(starts[0]) < at_unix_s and not is_misled):
                self.faults.append(f"misreported: job {job_id} was due at {at_unix_s}, and ran at {starts}")

    def stall_once(self) -> None:
        """Runs jobs that stall in their first attempt, with --on-stall fail and one retry."""
        overdue = asdict(Observation(1, 1, None, 1, None, time.time(), time.time(), "", is_overdue=True))
        for name in self._turns("stalls", 4):
            command = ["sh", "-c", STALLS_ONCE, "sh", name, json.dumps(overdue)]
            job = self.ended(self.submit(name, command, on_stall="fail", retries=1, gpus="none")["id"])
            reasons = [each["reason"] for each in job["earlier"]]
            marks = (self._folder / name).read_text().split()
            self.counts["stalls ended and retried"] += 1
            if (job["state"], marks, len(reasons)) != (
                "succeeded",
                ["run", "run"],
                1,
            ) or "--on-stall" not in reasons[0]:
                self.faults.append(
                    f"misreported: job {job['id']} is {job['state']} after {reasons}, with {marks}"
                )

    def stop_supervisors(self) -> None:
        """Runs jobs that stop their own supervisors, and so depend on the daemon for their time limit."""
        for name in self._turns("stopped", 8):
            job = self.ended(
                self.submit(name, ["sh", "-c", "kill -STOP $PPID; sleep 999"], time_limit_s=0.5)["id"]
            )
            self.counts["supervisors stopped"] += 1
            if job["state"] != "timed_out":
                self.faults.append(f"misreported: job {job['id']} is {job['state']}: {job['reason']}")

    def _turns(self, kind: str, pause_s: float) -> Iterator[str]:
        for number in itertools.count():
            yield f"{kind}-{number}"
            if self.stop.wait(pause_s):
                return

    def _start_rigctl(
        self, name: str, verb: str, *words: str, login_shell: str = ""
    ) -> "subprocess.Popen[str]":
        env = {
            **os.environ,
            "RIGD_SOCKET": self.client.socket_path,
            "RIGD_SSH": SSH.format(login_shell),
            "SHELL": "/bin/sh",
            "PATH": os.pathsep.join((os.path.dirname(sys.executable), os.defpath)),
        }
        host = ["-H", "here"] if login_shell else []
        command = [sys.executable, "-m", "rigd.cli", *host, verb, "--name", name, *words]
        pipe = subprocess.PIPE
        return subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, env=env, cwd=self._folder, text=True
        )

    def _rigctl(
        self, name: str, *words: str, stdin: str = "", login_shell: str = ""
    ) -> tuple[Any, int | None]:
        """Returns what it printed, and its job. It makes none between two daemons, or on a full disk."""
        with self._start_rigctl(name, *words, login_shell=login_shell) as process:
            printed = process.communicate(stdin)
        done = subprocess.CompletedProcess(process.args, process.returncode, *printed)
        named = re.search(r"\bjob (\d+)", done.stderr)
        if not (named or re.search("no daemon is listening|so nothing was changed", done.stderr)):
            self.faults.append(f"lost: {name} ended with {done.returncode}: {done.stderr}")
        return done, int(named[1]) if named else None
