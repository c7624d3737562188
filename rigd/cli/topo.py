import time
from collections.abc import Iterator, Sequence

from rigd import rows, text
from rigd.cli.common import label_simulated, print_json, print_table, say, verb_parser
from rigd.client import Client
from rigd.rows import Record

DESCRIPTION = """The PCIe tree from the root ports to the cards. An idle link rests at Gen1, so TRAINED is the
link as last seen under load, with a ? where it has not been."""
HEADER = ("PORT AND DEVICE", "EXPECTED", "TRAINED", "GB/S", "MEASURED", "NOTES")
_SOURCES = {"configuration": " (set)", "accepted": " (accepted)", "capability": ""}


def main(arguments: list[str]) -> int:
    options = verb_parser("topo", DESCRIPTION).parse_args(arguments)
    topo = Client(options.socket).call("GET", "topo")
    if options.json:
        print_json(topo)
        return 0
    label_simulated(topo)
    tree = _Tree(topo)
    print_table(HEADER, tree.rows())
    say("", *tree.remarks())
    return 0


class _Tree:
    def __init__(self, topo: Record) -> None:
        self._topo = topo
        self._cards = {card["bus_id"]: card for card in topo["gpus"]}
        self._uplinks = {uplink["bus_id"]: uplink for uplink in topo["uplinks"]}
        self._placed = [card for card in topo["gpus"] if card["links"] and card["state"] != "missing"]

    def rows(self) -> Iterator[tuple[str, ...]]:
        for node in dict.fromkeys(card["numa_node"] for card in self._placed):
            yield ("host" if node is None else f"NUMA node {node}", *[""] * 5)
            yield from self._branch([card for card in self._placed if card["numa_node"] == node], 0, "")

    def _branch(self, cards: Sequence[Record], depth: int, indent: str) -> Iterator[tuple[str, ...]]:
        groups: dict[str, list[Record]] = {}
        for each in cards:
            groups.setdefault(each["links"][depth]["bus_id"], []).append(each)
        for number, (bus_id, below) in enumerate(groups.items(), 1):
            last, link = number == len(groups), below[0]["links"][depth]
            lead = f"{indent}{'`-' if last else '|-'} {link['port'] or 'no port in sight'} - "
            card = self._cards.get(bus_id)
            yield (
                lead + (_card_name(card) if card else f"switch {bus_id}"),
                text.link(link["expected_gen"], link["expected_width"]) + _SOURCES[link["expected_from"]],
                text.link(link["loaded_gen"], link["working_width"]),
                _rate(link["gb_per_s"]),
                _rate(self._measured(bus_id)),
                ", ".join(self._notes(link, card, below)),
            )
            if not card:
                yield from self._branch(below, depth + 1, indent + ("   " if last else "|  "))

    def _measured(self, bus_id: str) -> float | None:
        if result := self._cards.get(bus_id, {}).get("measured"):
            return float(min(result["h2d_gb_per_s"], result["d2h_gb_per_s"]))
        return next((group["gb_per_s"] for group in self._topo["shared"] if group["uplink"] == bus_id), None)

    def _notes(self, link: Record, card: Record | None, below: Sequence[Record]) -> Iterator[str]:
        pairs = (link["loaded_gen"], link["expected_gen"]), (link["working_width"], link["expected_width"])
        if any(has and expected and has < expected for has, expected in pairs):
            yield "BELOW EXPECTED"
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
            yield from [card["state"]] * (card["state"] not in ("idle", "busy", "foreign"))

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
        else:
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
            index for bus_id in bus_ids if (index := self._cards.get(bus_id, {}).get("index")) is not None
        ]
        return f"card{'s' * (len(indices) > 1)} {text.ranges(indices)}" if indices else ", ".join(bus_ids)


def _card_name(card: Record) -> str:
    index, name = rows.card_name(card)
    return f"card {index} {name} {text.model(card['model'])}" + (
        f", slot {card['slot']}" if card["slot"] else ""
    )


def _rate(gb_per_s: float | None) -> str:
    return text.UNKNOWN if gb_per_s is None else f"{gb_per_s:.1f}"
