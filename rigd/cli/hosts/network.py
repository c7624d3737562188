"""The network between rigs: which interfaces a job should use, and how fast they are."""

import ipaddress
import random
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

import psutil

PORTS = range(28_000, 29_000)  # These lie above the ports of jobs on one rig, and below torchrun's.
WARM_UP_S, TIMED_S = 0.2, 0.6
CONNECT_S = 3
_ARPHRD_INFINIBAND = "32"  # Omni-Path has this type too.


class Interface(TypedDict):
    name: str
    address: str  # It has its prefix length, as in 10.0.0.2/24.
    fabric: str | None
    mbit_per_s: int | None


def _fabric(name: str) -> str | None:
    folder = Path("/sys/class/net", name)
    with suppress(OSError):
        if (folder / "type").read_text().strip() == _ARPHRD_INFINIBAND:
            return "Omni-Path" if (folder / "device/driver").resolve().name == "hfi1" else "InfiniBand"
    return None


def interfaces() -> list[Interface]:
    states = psutil.net_if_stats()
    return [
        Interface(
            name=name,
            address=str(ipaddress.ip_interface(f"{each.address}/{each.netmask or 32}")),
            fabric=_fabric(name),
            mbit_per_s=states[name].speed or None,
        )
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == socket.AF_INET and name in states and states[name].isup
    ]


def host_of(interface: Interface) -> str:
    return interface["address"].partition("/")[0]


def candidates(rigs: Sequence[Sequence[Interface]], wanted: Sequence[str] = ()) -> list[list[Interface]]:
    """Returns the ways to join the rigs, best first. Each has an interface for each rig."""
    if wanted:
        rigs = [[each for each in rig if each["name"] in wanted] for rig in rigs]
    if all(rig == rigs[0] for rig in rigs):  # they are on one machine
        return [[each] * len(rigs) for each in rigs[0] if wanted or each["name"] == "lo"]

    def is_own(each: Interface) -> bool:
        """Returns False for an address that several rigs have, as on lo and often on docker0."""
        return sum(host_of(each) in map(host_of, rig) for rig in rigs) == 1

    def merit(each: Interface) -> tuple[bool, int]:
        return bool(each["fabric"]), each["mbit_per_s"] or 0

    first, *others = (sorted(filter(is_own, rig), key=merit, reverse=True) for rig in rigs)
    ways = []
    for lead in first if all(others) else ():
        subnet = ipaddress.ip_interface(lead["address"]).network
        near = [[each for each in rig if ipaddress.ip_address(host_of(each)) in subnet] for rig in others]
        way = [lead, *((beside or rig)[0] for beside, rig in zip(near, others, strict=True))]
        ways.append(((all(near), min(map(merit, way))), way))
    return [way for _, way in sorted(ways, key=lambda pair: pair[0], reverse=True)]


def _listen(address: str) -> socket.socket:
    *tries, last = random.sample(PORTS, 50)
    for port in tries:
        with suppress(OSError):
            return socket.create_server((address, port))
    return socket.create_server((address, last))


def free_port(address: str) -> int:
    with _listen(address) as server:
        return int(server.getsockname()[1])


def send_test_data(address: str, token: str) -> int:
    """Sends zeros to one caller that knows the token. Returns the port."""
    server = _listen(address)
    server.settimeout(2 * CONNECT_S)

    def serve() -> None:
        with suppress(OSError), server, server.accept()[0] as connection:
            connection.settimeout(CONNECT_S)
            zeros, until = bytes(2**18), time.monotonic() + CONNECT_S
            if connection.recv(len(token)) == token.encode():
                while time.monotonic() < until:
                    connection.sendall(zeros)

    port: int = server.getsockname()[1]
    threading.Thread(target=serve, daemon=True).start()
    return port


def measure_rate_gb_per_s(own_address: str, address: str, port: int, token: str) -> float | None:
    """Times what `send_test_data` sends. Returns None if it cannot be reached from `own_address`."""
    buffer = bytearray(2**20)

    def read_for(seconds: float) -> float:
        count_bytes, began = 0, time.monotonic()
        while (elapsed_s := time.monotonic() - began) < seconds:
            if not (more := connection.recv_into(buffer)):
                raise ConnectionError
            count_bytes += more
        return count_bytes / elapsed_s / 1e9

    with (
        suppress(OSError),
        socket.create_connection((address, port), CONNECT_S, (own_address, 0)) as connection,
    ):
        connection.sendall(token.encode())
        read_for(WARM_UP_S)
        return read_for(TIMED_S)
    return None
