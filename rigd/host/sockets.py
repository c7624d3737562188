"""The daemon's socket, who is calling on it, and ports for jobs."""

import grp
import os
import pwd
import random
import select
import socket
import struct
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from rigd.base import paths
from rigd.errors import BadInput, RigError
from rigd.host import systemd
from rigd.model.jobs import Caller

# Below the kernel's ephemeral range and torchrun's defaults, so that nothing takes a port in the
# seconds between its choice and rank 0 binding it.
JOB_PORTS = range(20_000, 28_000)
_PATH_LIMIT_BYTES = 107
_FIRST_LISTEN_FD = 3
_SO_PEERGROUPS = 59
BACKLOG = 1024


def from_systemd() -> tuple[socket.socket | None, socket.socket | None]:
    """Returns the sockets of rigd.socket and rigd-metrics.socket, each if systemd passed it.

    The first keeps callers waiting in line during a restart.
    """
    ours = os.environ.pop("LISTEN_PID", None) == str(os.getpid())
    count = int(os.environ.pop("LISTEN_FDS", "0")) if ours else 0
    given = [socket.socket(fileno=_FIRST_LISTEN_FD + place) for place in range(count)]
    for each in given:
        each.set_inheritable(False)
    by_kind = {each.family == socket.AF_UNIX: each for each in given}
    return by_kind.get(True), by_kind.get(False)


def listen_tcp(host: str, port: int) -> socket.socket:
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def listen(path: Path) -> socket.socket:
    """Listens on a socket that is open to its owner, and under root also to the group `rigd`."""
    if len(os.fsencode(path)) > _PATH_LIMIT_BYTES:
        raise BadInput(
            f"{path} is too long for a socket.", f"Give --socket at most {_PATH_LIMIT_BYTES} bytes."
        )
    server = socket.socket(socket.AF_UNIX)
    umask = os.umask(0o022)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _clear_stale(path)
        os.umask(0o177)
        server.bind(str(path))
        server.listen(BACKLOG)
        if os.geteuid() == 0:
            with suppress(KeyError):
                os.chown(path, -1, grp.getgrnam(paths.GROUP).gr_gid)
                path.chmod(0o660)
    except OSError as error:
        raise RigError(
            f"cannot listen on {path}: {error.strerror}.", "Choose another with --socket."
        ) from None
    finally:
        os.umask(umask)
    return server


def _clear_stale(path: Path) -> None:
    if not os.path.lexists(path):
        return
    if not path.is_socket():
        raise BadInput(f"{path} exists and is not a socket.", "Choose another path with --socket.")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except ConnectionRefusedError:
            path.unlink()  # A daemon that was killed has left it.
            return
        except BlockingIOError:
            pass  # someone listens, with a full backlog
    raise RigError(
        f"the socket {path} is in use.", "Stop the rigd that is running, or give another --socket."
    )


def peer(connection: Any) -> tuple[int, int]:
    """Returns the caller's uid and gid, as the kernel noted them at the connect."""
    layout = struct.Struct("iII")
    _, uid, gid = layout.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size))
    return uid, gid


def caller_on(connection: Any) -> Caller:
    uid, gid = peer(connection)
    name, groups = str(uid), b""
    with suppress(KeyError):
        name = pwd.getpwuid(uid).pw_name
    with suppress(OSError):  # It fails for a caller with more than 256 groups.
        groups = connection.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, 1024)
    return Caller(uid, gid, name, tuple(memoryview(groups).cast("I")))


def has_hung_up(connection: Any) -> bool:
    watch = select.poll()
    watch.register(connection.fileno(), select.POLLHUP)
    return bool(watch.poll(0))


def is_member(caller: Caller, group: str) -> bool:
    try:
        return grp.getgrnam(group).gr_gid in (caller.gid, *caller.groups)
    except KeyError:
        return False


def free_ports(count: int, taken: Iterable[int]) -> list[int]:
    """Picks TCP ports that are not in use.

    It reads the kernel's tables, since the service has no network of its own to try them on.
    """
    used = set(taken)
    for table in ("tcp", "tcp6"):
        with suppress(OSError), open(f"/proc/{1 if systemd.is_manager() else 'self'}/net/{table}") as file:
            used.update(int(line.split()[1].rpartition(":")[2], 16) for line in islice(file, 1, None))
    if len(free := [port for port in JOB_PORTS if port not in used]) < count:
        raise OSError(f"no TCP port is free from {JOB_PORTS.start} to {JOB_PORTS.stop}")
    return random.sample(free, count)
