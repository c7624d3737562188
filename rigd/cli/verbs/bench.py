import time
from typing import TYPE_CHECKING

from rigd.base import text
from rigd.base.options import Parser
from rigd.cli.common import label_simulated, print_json, print_table, say, verb_parser
from rigd.client import Client, rows

if TYPE_CHECKING:
    from rigd.client import records

DESCRIPTION = """Measures each card's link, the cards together, and all-reduce over them, through NCCL and
through shared host memory. It takes its cards like a job, and waits until those on their uplinks are idle
too."""
EXAMPLES = """examples:
  rigctl bench
  rigctl bench --gpus 0-3
  rigctl bench --stored"""
HEADER = (
    "GPU",
    "CARD",
    "LINK",
    "THEORY",
    "TO CARD",
    "FROM CARD",
    "BOTH",
    "TOGETHER",
    "ERRORS",
    "DATA",
    "MEASURED",
)


def build_parser() -> Parser:
    parser = verb_parser("bench", DESCRIPTION, EXAMPLES)
    parser.add_argument(
        "--gpus", metavar="CARDS", default="all", help="indices, ranges, names, addresses or UUIDs"
    )
    parser.add_argument("--stored", action="store_true", help="show the stored results, and measure nothing")
    return parser


def main(arguments: list[str]) -> int:
    options = build_parser().parse_args(arguments)
    client = Client(options.socket)
    answer: records.Bench | records.Probe
    if options.stored:
        answer = client.call("GET", "bench")
    else:
        from rigd.cli.probing import follow_probe  # rich is slow to import

        answer = follow_probe(client, client.call("POST", "probes", {"kind": "bench", "gpus": options.gpus}))
    if options.json:
        print_json(answer)
    elif answer["links"]:
        status: records.Status = client.call("GET", "status")
        label_simulated(status)
        _print(answer, {card["bus_id"]: card for card in status["gpus"]})
    elif options.stored:
        say("Nothing has been measured yet. Run `rigctl bench`.")
    return int(answer.get("state", "done") != "done")


def _print(answer: "records.Bench | records.Probe", cards: "dict[str, records.Card]") -> None:
    def named(bus_ids: list[str]) -> str:
        indices = (card["index"] for card in map(cards.get, bus_ids) if card and card["index"] is not None)
        return f"cards {text.ranges(indices)}"

    print_table(
        HEADER, (_row(link, cards[link["bus_id"]]) for link in answer["links"] if link["bus_id"] in cards)
    )
    say("", "In GB/s. THEORY is the narrowest link on the card's path; a sound one reaches about 80% of it.")
    for group in answer["shared"]:
        say(rows.sharing(group, named(group["gpus"])))
    if run := answer["allreduce"]:
        needs = f", with {text.variables(run['env'])}" if run["env"] else ""
        say(
            f"All-reduce on {named(run['gpus'])}: {run['busbw_gb_per_s']:.2f} GB/s of bus bandwidth{needs}.",
            *rows.host_buffer(run),
        )


def _row(link: "records.LinkResult", card: "records.Card") -> tuple[str, ...]:
    rates = (
        link["theoretical_gb_per_s"],
        link["h2d_gb_per_s"],
        link["d2h_gb_per_s"],
        link["both_gb_per_s"],
        link["together_gb_per_s"],
    )
    counts = [count for count in (link["aer_errors"], link["replays"]) if count is not None]
    return (
        *rows.card_name(card),
        text.link(link["gen"], link["width"]),
        *(text.UNKNOWN if rate is None else f"{rate:.1f}" for rate in rates),
        text.figure(max(counts, default=None)),
        "CORRUPT" if link["bad_bytes"] else "ok",
        time.strftime("%F %H:%M", time.localtime(link["measured_unix_s"])),
    )
