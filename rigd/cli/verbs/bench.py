import time

from rigd.base import text
from rigd.base.options import Parser
from rigd.cli.common import label_simulated, print_json, print_table, say, verb_parser
from rigd.client import Client, rows
from rigd.client.rows import Record

DESCRIPTION = """Measures each card's link, the cards together, and all-reduce over them. It takes its cards
like a job, and waits until those on their uplinks are idle too."""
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
    if options.stored:
        answer = client.call("GET", "bench")
    else:
        from rigd.cli.probing import follow_probe  # rich is slow to import

        answer = follow_probe(client, client.call("POST", "probes", {"kind": "bench", "gpus": options.gpus}))
    if options.json:
        print_json(answer)
    elif answer["links"]:
        _print(answer, {card["bus_id"]: card for card in client.call("GET", "status")["gpus"]})
    elif options.stored:
        say("Nothing has been measured yet. Run `rigctl bench`.")
    return int(answer.get("state", "done") != "done")


def _print(answer: Record, cards: dict[str, Record]) -> None:
    def named(bus_ids: list[str]) -> str:
        return (
            "cards "
            f"{text.ranges(cards[b]['index'] for b in bus_ids if cards.get(b, {}).get('index') is not None)}"
        )

    label_simulated(answer)
    print_table(
        HEADER, (_row(link, cards[link["bus_id"]]) for link in answer["links"] if link["bus_id"] in cards)
    )
    say("", "In GB/s. THEORY is the narrowest link on the card's path; a sound one reaches about 80% of it.")
    for group in answer["shared"]:
        say(rows.sharing(group, named(group["gpus"])))
    if run := answer["allreduce"]:
        needs = f", with {text.variables(run['env'])}" if run["env"] else ""
        say(f"All-reduce on {named(run['gpus'])}: {run['busbw_gb_per_s']:.2f} GB/s of bus bandwidth{needs}.")


def _row(link: Record, card: Record) -> tuple[str, ...]:
    keys = ("theoretical", "h2d", "d2h", "both", "together")
    counts = [link[key] for key in ("aer_errors", "replays") if link[key] is not None]
    return (
        *rows.card_name(card),
        text.link(link["gen"], link["width"]),
        *(text.UNKNOWN if (rate := link[f"{key}_gb_per_s"]) is None else f"{rate:.1f}" for key in keys),
        text.figure(max(counts, default=None)),
        "CORRUPT" if link["bad_bytes"] else "ok",
        time.strftime("%F %H:%M", time.localtime(link["measured_unix_s"])),
    )
