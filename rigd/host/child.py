"""Starts probes and the owner's commands without the daemon's privileges."""

import asyncio
import grp
import os
import pwd
import secrets
import signal
import stat
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT
from typing import Any

from rigd.base import prctl
from rigd.errors import RigError
from rigd.host import systemd

CARD_GROUPS = ("video", "render")  # some distributions keep /dev/nvidia* for these
EXIT_WAIT_S = 5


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


@asynccontextmanager
async def running(
    command: Sequence[str], env: Mapping[str, str], user: pwd.struct_passwd | None, with_cards: bool = False
) -> AsyncIterator[asyncio.subprocess.Process]:
    """Runs a child until the block ends.

    Under root, a child without a user stays uid 0 and loses every capability.
    """
    card_gids = []
    if with_cards:
        for name in CARD_GROUPS:
            with suppress(KeyError):
                card_gids.append(grp.getgrnam(name).gr_gid)
    unit = f"rigd-child-{secrets.token_hex(4)}.service" if systemd.is_manager() else None
    options: dict[str, Any] = {"env": env, "preexec_fn": _prepare}
    if unit:
        command = systemd.run(unit, _properties(user, card_gids), env, command, "--pipe", "--wait")
        options = {"env": systemd.ENV}
    elif user and os.geteuid() == 0:
        groups = [*os.getgrouplist(user.pw_name, user.pw_gid), *card_gids]
        options |= {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": groups}
    process = await asyncio.create_subprocess_exec(
        *command, cwd="/", stdin=PIPE, stdout=PIPE, stderr=STDOUT, start_new_session=True, **options
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            # One that is stuck in the driver may not die; it is abandoned.
            with suppress(asyncio.TimeoutError, OSError):
                await asyncio.wait_for(_kill(process, unit), EXIT_WAIT_S)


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


async def _kill(process: asyncio.subprocess.Process, unit: str | None) -> None:
    while unit and process.returncode is None:  # It repeats in case the unit was not there yet.
        stop = await asyncio.create_subprocess_exec(
            "systemctl", "stop", unit, env=systemd.ENV, stderr=DEVNULL
        )
        await stop.wait()
        await asyncio.sleep(0.1)
    if not unit:
        os.killpg(process.pid, signal.SIGKILL)
    await process.wait()
