"""Starts probes and the owner's commands without the daemon's privileges."""

import asyncio
import grp
import os
import pwd
import secrets
import signal
import stat
import tempfile
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT
from typing import Any

from rigd.base import prctl
from rigd.errors import RigError
from rigd.host import systemd

CARD_GROUPS = ("video", "render")  # some distributions keep /dev/nvidia* for these
EXIT_WAIT_S = 5
CHILDREN_FOLDER = "/run/rigd-children"  # It is the RuntimeDirectory of rigd.service.


def account(name: str) -> pwd.struct_passwd:
    try:
        return pwd.getpwnam(name)
    except KeyError:
        raise RigError(f"there is no user {name}.", "Name another in the configuration.") from None


def can_reach(uid: int, paths: Iterable[str]) -> bool:
    """Returns True if the folders above these paths let the user through.

    Their modes are what keeps others out of /root and out of homes.
    """
    for path in paths:
        for folder in {*Path(path).absolute().parents, *Path(path).resolve().parents}:
            with suppress(OSError):
                status = folder.stat()
                if status.st_uid != uid and not status.st_mode & stat.S_IXOTH:
                    return False
    return True


def kill(process: asyncio.subprocess.Process) -> None:
    """Sends SIGKILL. asyncio's own `kill` may reap a process that has just ended, and log it as unknown."""
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGKILL)


@dataclass(frozen=True)
class Child:
    process: asyncio.subprocess.Process
    output: asyncio.StreamReader  # It has both standard output and standard error.


@asynccontextmanager
async def running(
    command: Sequence[str],
    env: Mapping[str, str],
    user: pwd.struct_passwd | None,
    given: bytes,
    with_cards: bool = False,
    minors: Sequence[int] | None = None,
) -> AsyncIterator[Child]:
    """Runs a child with `given` on its standard input, until the block ends.

    Under root, a child without a user stays uid 0 and loses every capability. Under systemd, `minors` are the
    only cards that it can open.
    """
    card_gids = []
    if with_cards:
        for name in CARD_GROUPS:
            with suppress(KeyError):
                card_gids.append(grp.getgrnam(name).gr_gid)
    unit = f"rigd-child-{secrets.token_hex(4)}.service" if systemd.is_manager() else None
    with ExitStack() as stack:
        if unit:
            properties = [*_properties(user, card_gids), *systemd.confinement(minors)]
            child = await _start_service(unit, properties, command, env, user, given, stack)
        else:
            child = await _start_process(command, env, user, card_gids, given)
        try:
            yield child
        finally:
            if child.process.returncode is None:
                # One that is stuck in the driver may not die; it is abandoned.
                with suppress(asyncio.TimeoutError, OSError):
                    await asyncio.wait_for(_stop(child.process, unit), EXIT_WAIT_S)


async def _start_process(
    command: Sequence[str],
    env: Mapping[str, str],
    user: pwd.struct_passwd | None,
    gids: Sequence[int],
    given: bytes,
) -> Child:
    options: dict[str, Any] = {"env": env, "preexec_fn": _prepare}
    if user and os.geteuid() == 0:
        groups = [*os.getgrouplist(user.pw_name, user.pw_gid), *gids]
        options |= {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": groups}
    process = await asyncio.create_subprocess_exec(
        *command, cwd="/", stdin=PIPE, stdout=PIPE, stderr=STDOUT, start_new_session=True, **options
    )
    assert process.stdin and process.stdout
    process.stdin.write(given)
    process.stdin.close()
    return Child(process, process.stdout)


async def _start_service(
    unit: str,
    properties: Sequence[str],
    command: Sequence[str],
    env: Mapping[str, str],
    user: pwd.struct_passwd | None,
    given: bytes,
    stack: ExitStack,
) -> Child:
    """The service opens its input and output by name, since SELinux may deny a pipe on the system bus."""
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=CHILDREN_FOLDER)))
    (folder / "in").touch(0o600)
    (folder / "in").write_bytes(given)
    os.mkfifo(folder / "out", 0o600)
    output = asyncio.StreamReader()
    transport, _ = await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(output),
        os.fdopen(os.open(folder / "out", os.O_RDONLY | os.O_NONBLOCK), "rb", 0),
    )
    stack.callback(transport.close)
    # systemd-run holds the FIFO open too, so the output ends when it does, and has its errors.
    with open(folder / "out", "wb") as writing:
        for name in ("in", "out"):
            os.chown(folder / name, user.pw_uid if user else 0, -1)
        folder.chmod(0o711)
        redirected = ["/bin/sh", "-c", 'exec "$@" <"$0/in" >"$0/out" 2>&1', str(folder), *command]
        process = await asyncio.create_subprocess_exec(
            *systemd.run(unit, properties, env, redirected, "--wait"),
            env=systemd.ENV,
            stdin=DEVNULL,
            stdout=writing,
            stderr=writing,
            start_new_session=True,
        )
    return Child(process, output)


def _prepare() -> None:
    prctl.renounce_privileges()
    prctl.die_with_parent()


def _properties(user: pwd.struct_passwd | None, gids: Sequence[int]) -> list[str]:
    return [
        "Description=rigd's probe or notification",
        "BindsTo=rigd.service",
        "KillSignal=SIGKILL",
        f"User={user.pw_name if user else 'root'}",
        *(f"SupplementaryGroups={gid}" for gid in gids),
        "CapabilityBoundingSet=",
        "NoNewPrivileges=yes",
        "LimitMEMLOCK=infinity",
        "LimitNOFILE=65536",
    ]


async def _stop(process: asyncio.subprocess.Process, unit: str | None) -> None:
    while unit and process.returncode is None:  # It repeats in case the unit was not there yet.
        stop = await asyncio.create_subprocess_exec(
            "systemctl", "stop", unit, env=systemd.ENV, stderr=DEVNULL
        )
        await stop.wait()
        await asyncio.sleep(0.1)
    if not unit:
        os.killpg(process.pid, signal.SIGKILL)
    await process.wait()
