from typing import TYPE_CHECKING

from rigd.base import text
from rigd.base.options import Parser
from rigd.cli.common import label_simulated, print_json, print_table, say, verb_parser
from rigd.client import Client
from rigd.client.topotree import Tree, TreeRow

if TYPE_CHECKING:
    from rigd.client import records

DESCRIPTION = """The PCIe tree from the root ports to the cards. An idle link rests at Gen1, so TRAINED is the
link as last seen under load, with a ? where it has not been."""
HEADER = ("PORT AND DEVICE", "EXPECTED", "TRAINED", "GB/S", "MEASURED", "NOTES")
EXAMPLES = """examples:
  rigctl topo
  rigctl topo --json"""


def build_parser() -> Parser:
    return verb_parser("topo", DESCRIPTION, EXAMPLES)


def main(arguments: list[str]) -> int:
    options = build_parser().parse_args(arguments)
    topo: records.Topology = Client(options.socket).call("GET", "topo")
    if options.json:
        print_json(topo)
        return 0
    label_simulated(topo)
    tree = Tree(topo)
    print_table(HEADER, map(_row, tree.rows()))
    say("", *tree.remarks())
    return 0


def _row(row: TreeRow) -> tuple[str, ...]:
    if not row["port"]:
        return row["device"], *[""] * 5
    place = f"{row['branch']}{row['port']} - {row['device']}"
    return (
        place,
        row["expected"],
        row["trained"],
        _rate(row["gb_per_s"]),
        _rate(row["measured_gb_per_s"]),
        row["notes"],
    )


def _rate(gb_per_s: float | None) -> str:
    return text.UNKNOWN if gb_per_s is None else f"{gb_per_s:.1f}"
