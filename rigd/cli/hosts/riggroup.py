"""Connects to a job's rigs, and finds out before anything is queued whether they can work together."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rigd.base import text
from rigd.cli.common import not_run, note
from rigd.cli.hosts import network, ssh
from rigd.cli.hosts.network import Interface, host_of
from rigd.cli.hosts.remote import Remote
from rigd.errors import BadInput, RigError
from rigd.version import VERSION

if TYPE_CHECKING:
    from rigd.client import records


@dataclass(frozen=True)
class RigGroup:
    """The rigs of one job, and the network that joins them."""

    rigs: list[Remote]
    interfaces: list[Interface]  # There is one for each rig.
    gb_per_s: float | None

    def seat(self, position: int, offers: "Sequence[records.Offer]") -> "records.Seat":
        """Returns what the daemon at this position has to know of the other parts."""
        names = ", ".join(dict.fromkeys(each["fabric"] or each["name"] for each in self.interfaces))
        speed = f"{text.size(self.gb_per_s * 1e9)}/s measured over TCP" if self.gb_per_s else "not measured"
        return {
            "names": [rig.name for rig in self.rigs],
            "offers": list(offers),
            "position": position,
            "address": host_of(self.interfaces[0]),
            "interface": self.interfaces[position]["name"],
            "network": f"Network: {names}, {speed}.",
            "network_gb_per_s": self.gb_per_s,
        }


def parse_hosts(value: str) -> dict[str, str | None]:
    """Returns each rig, with its own number of cards if it is given one."""
    items = [item.strip() for item in value.split(",") if item.strip()]
    counted = (re.fullmatch(r"([^:]+|.*\]):([0-9]{1,9}|all)", item) for item in items)
    hosts = {m[1] if m else item: m[2] if m else None for item, m in zip(items, counted, strict=True)}
    if len(hosts) < max(len(items), 2):
        raise BadInput(
            "--hosts needs two rigs or more, each once.", "For one other rig, use `rigctl -H HOST run ...`."
        )
    return {ssh.check_name(host): gpus for host, gpus in hosts.items()}


@contextmanager
def assemble(hosts: str, interface: str | None, arguments: list[str]) -> Iterator[RigGroup]:
    rigs = [Remote(name, gpus, arguments) for name, gpus in parse_hosts(hosts).items()]
    try:
        for rig in rigs:  # one at a time, since each may ask for a password
            rig.connect()
        _compare(rigs)
        group = _join(rigs, interface.split(",") if interface else [])
        _warn(rigs)
        yield group
    finally:
        for rig in rigs:
            rig.close()


def _compare(rigs: list[Remote]) -> None:
    first = rigs[0]
    seen: dict[str, Remote] = {}
    for rig in rigs:
        if (twin := seen.setdefault(rig.facts["identity"], rig)) is not rig:
            raise BadInput(f"{twin.name} and {rig.name} are the same rig.", "Name it once.")
        if rig.facts["rigd"] != VERSION:
            raise BadInput(
                f"{rig.name} has rigd {rig.facts['rigd']}, and this is {VERSION}.",
                "Install the same version on both.",
            )
        if rig.facts["torch"] != first.facts["torch"]:
            raise BadInput(
                f"{rig.name} has torch {rig.facts['torch']}, and {first.name} has {first.facts['torch']}.",
                "Install the same on each rig, or give a --python that has it.",
            )
        if rig.facts["script_digest"] != first.facts["script_digest"]:
            raise BadInput(
                f"the script on {rig.name} is not the same as on {first.name}.", "Copy it to each rig first."
            )


def _warn(rigs: list[Remote]) -> None:
    for warning in dict.fromkeys(line for rig in rigs for line in rig.facts["warnings"]):
        names = ", ".join(rig.name for rig in rigs if warning in rig.facts["warnings"])
        note(f"warning, on {names}: {warning}")


def _join(rigs: list[Remote], wanted: list[str]) -> RigGroup:
    for rig in rigs:
        names = list(dict.fromkeys(each["name"] for each in rig.facts["interfaces"]))
        if wanted and not set(wanted) & set(names):
            raise BadInput(
                f"{rig.name} has no interface {' or '.join(wanted)}.", f"It has {', '.join(names)}."
            )
    why = "they have no network in common"
    for way in network.candidates([rig.facts["interfaces"] for rig in rigs], wanted):
        address, rates = host_of(way[0]), []
        for rig, own in zip(rigs[1:], way[1:], strict=True):
            token = os.urandom(8).hex()
            port = rigs[0].ask("send_test_data", address=address, token=token)
            rates.append(
                rig.ask("measure_rate", own_address=host_of(own), address=address, port=port, token=token)
            )
            if rates[-1] is None:
                why = f"{rig.name} cannot reach {rigs[0].name} at {address}:{port}"
                break
        else:
            return RigGroup(rigs, way, min(rates))
    advice = "Let the rigs reach each other on every TCP port, or give --interface."
    raise not_run(RigError(f"{why}.", advice))
