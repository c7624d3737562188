"""Tells systemd how a service stands."""

import os
import socket
from contextlib import suppress


def send(*assignments: str) -> None:
    """Sends assignments such as READY=1 to systemd. It does nothing outside a service of Type=notify."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.settimeout(1)
            channel.sendto(
                "\n".join(assignments).encode(), "\0" + address[1:] if address[0] == "@" else address
            )
