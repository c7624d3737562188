"""Starts a job's supervisor as its user, so that it outlives the daemon: detached, or as a service."""

import asyncio
import grp
import os
import pwd
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import psutil

from rigd.errors import RigError
from rigd.host import child, systemd
from rigd.host.jobfolder import JobFolder
from rigd.host.package import loader_variables
from rigd.model.jobs import Caller
from rigd.runtime import jobfiles

SYSTEM_PYTHON = "/usr/bin/python3"
SUPERVISOR_MODULE = "rigd.runtime.supervisor"
START_DEADLINE_S = 90
# After a boot a job waits for the network, and networkd waits this long for an unplugged port.
NETWORK_WAIT_S = 120
STOP_MARGIN_S = 45  # systemd waits this much longer than the job's grace before it kills the supervisor too.


@dataclass(frozen=True)
class Spawn:
    folder: JobFolder
    ticket: str
    package_dir: str
    caller: Caller
    unit: str | None
    minors: tuple[int, ...] | None  # The minor numbers of the cards that the job is confined to.
    memory_bytes: int | None
    cancel_grace_s: float

    @cached_property
    def _python(self) -> str:
        """Returns the daemon's Python, or the system's if the user cannot reach that.

        Either will do, since the supervisor needs only the standard library.
        """
        reachable = self.caller.uid == os.geteuid() or child.can_reach(self.caller.uid, [sys.executable])
        return sys.executable if reachable else SYSTEM_PYTHON

    @property
    def command(self) -> list[str]:
        return [self._python, "-S", "-m", SUPERVISOR_MODULE, str(self.folder.path), self.ticket]

    @property
    def env(self) -> dict[str, str]:
        for_loader = loader_variables() if self._python == sys.executable else {}
        return {"PYTHONPATH": self.package_dir, "PYTHONUTF8": "1", **for_loader}


class Launcher(Protocol):
    name: str
    confines: bool

    def unit(self, job_id: int, ticket: str) -> str | None: ...

    async def start(self, spawn: Spawn) -> None:
        """Starts the supervisor. Once this has returned, the control FIFO shows whether it lives."""

    def reap(self) -> None: ...


def choose() -> Launcher:
    return Systemd() if systemd.is_manager() else Detached()


class Detached:
    name, confines = "detached", False

    def __init__(self) -> None:
        self._children: list[subprocess.Popen[bytes]] = []

    def unit(self, job_id: int, ticket: str) -> None:
        return None

    async def start(self, spawn: Spawn) -> None:
        caller = spawn.caller
        identity: dict[str, Any] = {}
        if os.geteuid() == 0 and caller.uid != 0:
            identity = {"user": caller.uid, "group": caller.gid, "extra_groups": _groups(caller)}
        with spawn.folder.for_supervisor() as (control, log):
            supervisor = subprocess.Popen(
                spawn.command,
                env=spawn.env,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[control],  # The FIFO then has a reader from the supervisor's first moment.
                start_new_session=True,
                **identity,
            )
        self._children.append(supervisor)

    def reap(self) -> None:
        self._children = [each for each in self._children if each.poll() is None]


class Systemd:
    name, confines = "systemd", True

    def unit(self, job_id: int, ticket: str) -> str:
        return f"rigd-job-{job_id}-{ticket}.service"

    async def start(self, spawn: Spawn) -> None:
        process = await asyncio.create_subprocess_exec(
            *systemd_run(spawn),
            env=systemd.ENV,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        deadline_s = NETWORK_WAIT_S + START_DEADLINE_S
        try:
            said, _ = await asyncio.wait_for(process.communicate(), deadline_s)
        except asyncio.TimeoutError:
            child.kill(process)
            raise RigError(f"systemd did not start it within {deadline_s} s") from None
        if process.returncode:
            first_line = said.decode(errors="replace").partition("\n")[0]
            raise RigError(f"systemd-run says: {first_line}", f"See `journalctl -u {spawn.unit}`.")

    def reap(self) -> None:
        pass


def systemd_run(spawn: Spawn) -> list[str]:
    properties = [
        "Type=notify",  # The supervisor is ready once it has taken the launch.
        f"TimeoutStartSec={START_DEADLINE_S}",
        f"User={spawn.caller.uid}",
        f"Group={spawn.caller.gid}",
        *(f"SupplementaryGroups={gid}" for gid in spawn.caller.groups if _is_group(gid)),
        "KillMode=mixed",  # Only the supervisor gets SIGTERM, and passes it on from the top down.
        f"TimeoutStopSec={spawn.cancel_grace_s + STOP_MARGIN_S:.0f}",
        # At a shutdown, a checkpoint can then still be saved.
        "After=remote-fs.target network-online.target",
        "Before=rigd.service",  # At a shutdown the daemon then stops first, and starts nothing in its place.
        "OOMPolicy=continue",
        "LimitNOFILE=65536:524288",
        "LimitMEMLOCK=infinity",
        "TasksMax=infinity",
    ]
    if spawn.memory_bytes:
        properties += [f"MemoryMax={spawn.memory_bytes}", "MemorySwapMax=0"]
    properties += systemd.confinement(spawn.minors)
    properties.append(f"Description=rigd job {spawn.folder.path.name}")
    return systemd.run(spawn.unit or "", properties, spawn.env, spawn.command)


async def signal_supervisor(folder: Path, uid: int, unit: str | None, number: signal.Signals) -> bool:
    """Returns False if there is none.

    Under systemd the signal goes to the whole job, and through systemd, as the daemon may send none.
    """
    with suppress(OSError):
        if not unit:
            return await asyncio.to_thread(_signal_supervisor, folder, uid, number)
        words = "systemctl", "kill", f"--signal={number.name}", unit
        systemctl = await asyncio.create_subprocess_exec(*words, env=systemd.ENV, stderr=subprocess.DEVNULL)
        return await systemctl.wait() == 0
    return False


def _signal_supervisor(folder: Path, uid: int, number: signal.Signals) -> bool:
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.uids().real == uid and process.cmdline()[-3:-1] == [SUPERVISOR_MODULE, str(folder)]:
                process.send_signal(number)
                return True
    return False


def supervisor_of(pid: int) -> tuple[str, int] | None:
    """Returns the job folder and the uid of the outermost supervisor above a process, if it has one."""
    with suppress(psutil.Error):
        for parent in reversed(psutil.Process(pid).parents()):
            with suppress(psutil.Error):
                if (words := parent.cmdline())[-3:-2] == [SUPERVISOR_MODULE]:
                    return words[-2], parent.uids().real
    return None


async def kill_strays(folder: Path, uid: int, unit: str | None) -> int:
    """Kills what is left of a job whose supervisor has died, and returns how many processes that was."""
    return await asyncio.to_thread(_kill_strays, folder, uid, unit)  # /proc can block on a stuck process


def _kill_strays(folder: Path, uid: int, unit: str | None) -> int:
    found = 0
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if unit:
                own = f"/{unit}" in Path(f"/proc/{process.pid}/cgroup").read_text(errors="replace")
            else:
                own = process.uids().real == uid and process.environ().get(jobfiles.FOLDER_VARIABLE) == str(
                    folder
                )
            if own and process.status() != psutil.STATUS_ZOMBIE:
                found += 1
                process.kill()
    return found


def _groups(caller: Caller) -> list[int]:
    """Returns the groups that the caller had at submission and, as systemd does, those of their account."""
    with suppress(KeyError):
        return sorted({*caller.groups, *os.getgrouplist(pwd.getpwuid(caller.uid).pw_name, caller.gid)})
    return sorted({caller.gid, *caller.groups})


def _is_group(gid: int) -> bool:
    with suppress(KeyError):
        return bool(grp.getgrgid(gid))
    return False
