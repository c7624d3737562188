"""The daemon's socket, who is calling on it, and ports for jobs."""

import grp
import os
import pwd
import random
import socket
import struct
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import Any

from rigd.errors import BadInput, RigError
from rigd.model.jobs import Caller

GROUP = "rigd"
# Below the kernel's ephemeral range and torchrun's defaults, so that nothing takes a port in the
# seconds between its choice and rank 0 binding it.
JOB_PORTS = range(20_000, 28_000)
_PATH_LIMIT_BYTES = 107


def listen(path: Path) -> socket.socket:
    """The socket is open to its owner, and under root also to the group `rigd`."""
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
        server.listen(128)
        if os.geteuid() == 0:
            with suppress(KeyError):
                os.chown(path, -1, grp.getgrnam(GROUP).gr_gid)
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
            path.unlink()  # left by a daemon that was killed
            return
        except BlockingIOError:
            pass  # someone listens, with a full backlog
    raise RigError(
        f"the socket {path} is in use.", "Stop the rigd that is running, or give another --socket."
    )


def caller_on(connection: Any) -> Caller:
    layout = struct.Struct("iII")
    _, uid, gid = layout.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size))
    try:
        return Caller(uid, gid, pwd.getpwuid(uid).pw_name)
    except KeyError:
        return Caller(uid, gid, str(uid))


def free_port(taken: Container[int]) -> int:
    for port in random.sample(JOB_PORTS, 100):
        with socket.socket() as probe, suppress(OSError):
            if port not in taken:
                probe.bind(("", port))
                return port
    raise RigError(f"no free TCP port was found from {JOB_PORTS.start} to {JOB_PORTS.stop}.")
