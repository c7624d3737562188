"""A real daemon on a simulated rig, and real commands typed at it."""

import json
import os
import subprocess
import sys
import textwrap
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from rigd.client import Client
from rigd.errors import NoDaemon
from rigd.sim.hardware import Hardware
from support import forked

ROOT = Path(__file__).resolve().parents[2]
SCRIPTS = ROOT / "tests" / "scripts"
EXAMPLE = ROOT / "examples" / "train.py"
SHARED = ROOT.parent / "shared"
BIN = Path(sys.executable).parent
TOOLS = Path(sys.prefix, "tools")
needs_tools = pytest.mark.skipif(
    not TOOLS.exists() or os.geteuid() != 0, reason="needs root and `make tools`"
)


def environment(**extra):
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("RIGD_")}
    # aiohttp would load the system's certificates at each of several hundred starts, and use none.
    inherited["SSL_CERT_FILE"] = os.devnull
    inherited["DBUS_SYSTEM_BUS_ADDRESS"] = (
        f"unix:path={os.devnull}"  # No test may reach this machine's logind.
    )
    return {**inherited, "PATH": f"{BIN}:{os.environ['PATH']}", **extra}


def run(*command, env=None, **options):
    words = [word if isinstance(word, bytes) else str(word) for word in command]
    env = env or environment()
    starts_torch = words[0] in ("python", "torchrun") or words[:2] == [str(BIN / "rigctl"), "exec"]
    if forked.preload and starts_torch and options.keys() <= {"cwd"}:
        return forked.run(words, options.get("cwd", os.getcwd()), env, timeout_s=500)
    return subprocess.run(words, env=env, capture_output=True, text=True, timeout=500, **options)


def eventually(probe, timeout_s=30):
    """Calls `probe` until it returns a true value, and returns that."""
    deadline = time.monotonic() + timeout_s
    while not (value := probe()):
        assert time.monotonic() < deadline, f"still {value!r} after {timeout_s} s"
        time.sleep(0.05)
    return value


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_refused(result, code, *words):
    """Checks for this exit code and one or two lines with the cause, and so no traceback."""
    assert (result.returncode, result.stdout) == (code, ""), result.stderr
    assert 1 <= len(result.stderr.splitlines()) <= 2, result.stderr
    for word in words:
        assert word in result.stderr


def until(name):
    """Returns a shell command that lasts until a file of this name appears."""
    return f"while [ ! -e {name} ]; do sleep 0.05; done"


def cards_toml(count, model="RTX 3090", extra=""):
    card = '[[card]]\nbus_id = "0{}:00.0"\nmodel = "{}"\nlink = "gen4 x4"\n{}\n'
    return "".join(card.format(index + 1, model, extra) for index in range(count))


def pair_toml(link, trained=None):
    riser = f', trained = "{trained}"' if trained else ""
    return f"""card = [
        {{ bus_id = "01:00.0", model = "RTX 3090", link = "{link}" }},
        {{ bus_id = "02:00.0", model = "RTX 3090", link = "{link}"{riser} }},
    ]"""


class Rig:
    def __init__(self, folder, sim, config):
        self.folder = folder
        self.socket = folder / "rigd.sock"
        self.state = folder / "state"
        self.client = Client(str(self.socket))
        self.process = None
        self.options = []
        self._sim = self.write("rig.toml", sim) if "\n" in sim else sim
        self.configure(config)

    def configure(self, config):
        """Writes the configuration. Automatic probes are off unless it has a [bench] table."""
        self.write("rigd.toml", config if "[bench]" in config else f"{config}\n[bench]\nauto = false\n")

    def start(self):
        options = [
            "--sim",
            self._sim,
            "--config",
            "rigd.toml",
            "--state-dir",
            self.state,
            "--socket",
            self.socket,
            *self.options,
        ]
        self.process = self._launch(options)
        eventually(self._answers)
        return self

    def _launch(self, options):
        return forked.Daemon(options, self.folder, environment(), self.folder / "rigd.log")

    def _answers(self):
        assert self.process.poll() is None, self.log
        try:
            return self.status()
        except NoDaemon:
            return None

    def stop(self, kill=False):
        if kill:
            self.process.kill()
        else:
            self.process.terminate()
        return self.process.wait(30)

    def close(self):
        if self.process.poll() is not None:
            self.start()
        try:
            for job in reversed(self.client.call("GET", "jobs", ended=0)["jobs"]):
                self.client.call("POST", f"jobs/{job['id']}/cancel")
                self.client.call("GET", f"jobs/{job['id']}/wait")
        finally:
            self.stop()

    @property
    def log(self):
        return (self.folder / "rigd.log").read_text()

    def write(self, name, content):
        path = self.folder / name
        path.write_text(textwrap.dedent(content))
        return path

    def env(self, **extra):
        return environment(RIGD_SOCKET=str(self.socket), **extra)

    def ctl(self, *words, env=None, **options):
        return run(BIN / "rigctl", *words, env=self.env(**env or {}), **{"cwd": self.folder, **options})

    def spawn(self, *words, **env):
        """Starts rigctl in the background, with all its output in one pipe."""
        command = [BIN / "rigctl", *map(str, words)]
        return subprocess.Popen(
            command,
            cwd=self.folder,
            env=self.env(**env),
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )

    def json(self, verb, *words, **options):
        result = self.ctl(verb, "--json", *words, **options)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def shell(self, script, gpus=1, *options):
        """Submits a shell command, and returns the job's id."""
        return self.json(
            "run", "-d", "--gpus", gpus, *options, "--launcher", "none", "--", "sh", "-c", script
        )["id"]

    def hold(self, name, gpus=1, *options):
        """Submits a job that lasts until a file of this name appears, and returns its id."""
        return self.shell(f"echo waiting; {until(name)}; echo released", gpus, *options)

    def status(self):
        return self.client.call("GET", "status")

    def column(self, key):
        return [card[key] for card in self.status()["gpus"]]

    def job(self, job_id):
        return self.client.call("GET", f"jobs/{job_id}")

    def events(self, kind):
        return [event for event in self.client.call("GET", "events")["events"] if event["kind"] == kind]

    def sim(self, *words):
        result = self.ctl("sim", *words)
        assert result.returncode == 0, result.stderr

    def findings(self, *severities):
        found = self.client.call("GET", "health")["findings"]
        return [finding for finding in found if finding["severity"] in (severities or ("warn", "fail"))]

    def blamed(self, check, within_s=30):
        """Waits for the one finding of that check to be a warning or worse, and returns it."""
        (finding,) = eventually(lambda: [f for f in self.findings() if f["check"] == check], within_s)
        return finding

    def await_passes(self, count):
        """Waits until the daemon has made this many whole passes. Each begins by reading the cards."""
        for _ in range(count + 1):
            began = time.monotonic()
            eventually(lambda: time.monotonic() - began > min(self.column("age_s")) + 0.1)  # noqa: B023

    def reboot(self):
        self.stop()
        self.hardware.power_cycle()
        return self.start()

    def cut_power(self):
        self.client.call(
            "POST", "reload"
        )  # It returns after a pass, which stores the load of the running jobs.
        supervisors = self.supervisors()
        doomed = [process for supervisor in supervisors for process in (supervisor, *supervisor.children())]
        self.stop(kill=True)
        for supervisor in supervisors:
            supervisor.kill()
        eventually(lambda: not any(alive(process.pid) for process in doomed))
        self.hardware.power_cycle()

    def fill_disk(self):
        """Makes the daemon's own writes fail as on a full disk, until the returned context ends."""
        daemon, undo = psutil.Process(self.process.pid), ExitStack()
        limits = daemon.rlimit(psutil.RLIMIT_FSIZE)
        daemon.rlimit(psutil.RLIMIT_FSIZE, (0, limits[1]))
        undo.callback(daemon.rlimit, psutil.RLIMIT_FSIZE, limits)
        return undo

    def release(self, name, job_id):
        """Ends a job that `hold` submitted."""
        self.write(name, "")
        assert self.ctl("wait", job_id).returncode == 0

    def submit(self, script, gpus=1, **fields):
        """Submits a shell command as `shell` does, but through the API, which is quicker."""
        request = {
            "command": ["sh", "-c", script],
            "launcher": "none",
            "gpus": str(gpus),
            "cwd": str(self.folder),
        }
        return self.client.call("POST", "jobs", {**request, "env": {"PATH": os.defpath}, **fields})["id"]

    def ended(self, job_id):
        return self.client.call("GET", f"jobs/{job_id}/wait")

    def states(self):
        return [job["state"] for job in self.client.call("GET", "jobs")["jobs"]]

    def output(self, job_id):
        return b"".join(self.client.stream(f"jobs/{job_id}/log")).decode()

    def worker(self):
        return self.children("rigd.host.nvml_worker")[0]

    @property
    def hardware(self):
        return Hardware(self.state / "sim")

    def change(self, index, **changes):
        """Does something to a card behind the daemon's back."""
        self.hardware.change(self.hardware.boards[index], **changes)

    def true_limits_w(self):
        return [self.hardware.state(board).limit_w for board in self.hardware.boards]

    def true_clocks_mhz(self):
        return [self.hardware.state(board).clock_mhz for board in self.hardware.boards]

    def supervisors(self):
        """Waits until each has taken its job, since one that is killed sooner is simply started again."""
        eventually(lambda: not any(self.state.glob("jobs/*/ticket-*")))
        return self.children("rigd.runtime.supervisor")

    def children(self, module):
        found = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.NoSuchProcess):
                found += [child] if module in child.cmdline() else []
        return found

    def occupy(self, index, pid, memory_mib=8000):
        self.hardware.attach(self.hardware.boards[index], pid, memory_mib)
