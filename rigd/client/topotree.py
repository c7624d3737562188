"""The answer of /v1/topo as the rows of a tree, for rigctl and the dashboard alike."""

import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, TypedDict

from rigd.base import text
from rigd.client import rows

if TYPE_CHECKING:
    from rigd.client import records

_SOURCES = {"configuration": " (set)", "accepted": " (accepted)", "capability": ""}


class TreeRow(TypedDict):
    """A link and the device at its lower end, or with an empty `port`, the heading of a NUMA node."""

    id: str
    gpus: list[str]
    branch: str
    port: str
    device: str
    expected: str
    trained: str
    below_expected: bool
    gb_per_s: float | None
    measured_gb_per_s: float | None
    notes: str


class Tree:
    def __init__(self, topo: "records.Topology") -> None:
        self._topo = topo
        self._cards = {card["bus_id"]: card for card in topo["gpus"]}
        self._uplinks = {uplink["bus_id"]: uplink for uplink in topo["uplinks"]}
        self._placed = [card for card in topo["gpus"] if card["links"] and card["state"] != "missing"]

    def rows(self) -> Iterator[TreeRow]:
        for node in dict.fromkeys(card["numa_node"] for card in self._placed):
            below = [card for card in self._placed if card["numa_node"] == node]
            name = "host" if node is None else f"NUMA node {node}"
            yield {
                "id": name,
                "gpus": [card["bus_id"] for card in below],
                "branch": "",
                "port": "",
                "device": name,
                "expected": "",
                "trained": "",
                "below_expected": False,
                "gb_per_s": None,
                "measured_gb_per_s": None,
                "notes": "",
            }
            yield from self._branch(below, 0, "")

    def _branch(self, cards: "Sequence[records.Placed]", depth: int, indent: str) -> Iterator[TreeRow]:
        groups: dict[str, list[records.Placed]] = {}
        for each in cards:
            groups.setdefault(each["links"][depth]["bus_id"], []).append(each)
        for number, (bus_id, below) in enumerate(groups.items(), 1):
            last, link = number == len(groups), below[0]["links"][depth]
            card = self._cards.get(bus_id)
            is_gone = card is not None and card["state"] == "lost"  # Its last figures would pass for today's.
            yield {
                "id": bus_id,
                "gpus": [each["bus_id"] for each in below],
                "branch": f"{indent}{'`-' if last else '|-'} ",
                "port": link["port"] or "no port in sight",
                "device": _card_name(card) if card else f"switch {bus_id}",
                "expected": text.link(link["expected_gen"], link["expected_width"])
                + _SOURCES[link["expected_from"]],
                "trained": text.UNKNOWN if is_gone else text.link(link["loaded_gen"], link["working_width"]),
                "below_expected": _below_expected(link),
                "gb_per_s": None if is_gone else link["gb_per_s"],
                "measured_gb_per_s": None if is_gone else self._measured(bus_id),
                "notes": ", ".join(self._notes(link, card, below)),
            }
            if not card:
                yield from self._branch(below, depth + 1, indent + ("   " if last else "|  "))

    def _measured(self, bus_id: str) -> float | None:
        if (card := self._cards.get(bus_id)) and card["measured"]:
            return rows.slower_way_gb_per_s(card["measured"])
        return next((group["gb_per_s"] for group in self._topo["shared"] if group["uplink"] == bus_id), None)

    def _notes(
        self, link: "records.Segment", card: "records.Placed | None", below: "Sequence[records.Placed]"
    ) -> Iterator[str]:
        if _below_expected(link):
            yield "BELOW EXPECTED"
        if link["port_kind"] != "slot":
            yield f"{link['port_kind']} port"
        if uplink := self._uplinks.get(link["bus_id"]):
            ratio = f" at {uplink['oversubscription']:g}:1" if uplink["oversubscription"] else ""
            yield f"shared by {len(uplink['gpus'])} cards{ratio}"
        if limited := [
            c["bus_id"] for c in below if c["narrowest"] == link["bus_id"] and len(c["links"]) > 1
        ]:
            yield "narrowest hop" if card else f"narrowest hop of {self._named(limited)}"
        if link["port"] in (below[0]["acs_ports"] or ()):
            yield "ACS redirects"
        if card:
            yield from (f"NV{count} to {self._named([peer])}" for peer, count in card["nvlinks"].items())
            if card["state"] not in ("idle", "busy", "foreign"):
                yield card["state"]

    def remarks(self) -> Iterator[str]:
        cards = self._topo["gpus"]
        yield from (f"{_card_name(card)} is missing." for card in cards if card["state"] == "missing")
        yield from (rows.sharing(group, self._named(group["gpus"])) for group in self._topo["shared"])
        if any(card["p2p_peers"] is None for card in cards):
            yield "P2P: unknown, since NVML has not said."
        elif islands := dict.fromkeys(
            self._named([c["bus_id"], *c["p2p_peers"]]) for c in cards if c["p2p_peers"]
        ):
            yield f"P2P: among {'; '.join(islands)}. All other traffic crosses host memory."
        elif len(cards) > 1:
            yield "P2P: none, so all traffic crosses host memory. That is usual for GeForce cards."
        if any(card["acs_ports"] is None for card in self._placed):
            yield "ACS: unknown for some ports; reading it takes root."
        elif not any(card["acs_ports"] for card in self._placed):
            yield "ACS: no port redirects peer traffic."
        if dates := [card["measured"]["measured_unix_s"] for card in cards if card["measured"]]:
            yield f"Measured from {time.strftime('%F %H:%M', time.localtime(min(dates)))} on."
        else:
            yield "Nothing has been measured yet. Run `rigctl bench`."

    def _named(self, bus_ids: Sequence[str]) -> str:
        indices = [
            card["index"] for card in map(self._cards.get, bus_ids) if card and card["index"] is not None
        ]
        return text.numbered("card", indices) if indices else ", ".join(bus_ids)


def _card_name(card: "records.Placed") -> str:
    index, name = rows.card_name(card)
    return f"card {index} {name} {text.model(card['model'])}" + (
        f", slot {card['slot']}" if card["slot"] else ""
    )


def _below_expected(link: "records.Segment") -> bool:
    pairs = (link["loaded_gen"], link["expected_gen"]), (link["working_width"], link["expected_width"])
    return any(has and expected and has < expected for has, expected in pairs)
