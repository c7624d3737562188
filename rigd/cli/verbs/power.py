import importlib
from typing import TYPE_CHECKING

from rigd.base import text
from rigd.base.options import Parser
from rigd.cli.common import (
    label_simulated,
    megahertz,
    note,
    print_budgets,
    print_json,
    print_table,
    say,
    verb_parser,
)
from rigd.client import Client, rows

if TYPE_CHECKING:
    from rigd.client import records

EXAMPLES = """examples:
  rigctl power set 240
  rigctl power set 55% --gpus 0-3
  rigctl power set --clock 1500
  rigctl power reset
  rigctl power tune train.py    # finds the best cap for a script; it has its own --help
  rigctl power energy           # the same as `rigctl energy`"""
USAGE = """rigctl power [set [WATTS] [--clock MHZ] | reset] [--gpus CARDS] [--json]
       rigctl power tune SCRIPT [OPTIONS] [-- ITS ARGUMENTS]
       rigctl power energy [--days N] [--json]"""


def subverb_place(arguments: list[str]) -> int | None:
    """Returns the place of `tune` or `energy` among the arguments. Each has a module of its own."""
    for place, word in enumerate(arguments):
        if word in ("tune", "energy") and (place == 0 or arguments[place - 1] not in ("--gpus", "--socket")):
            return place
    return None


def build_parser() -> Parser:
    parser = verb_parser(
        "power", "Shows the caps, sets them, or resets them to the configuration.", EXAMPLES, USAGE
    )
    parser.add_argument(
        "words", nargs="*", metavar="set WATTS | reset", help="240, 240W, or 55%% of the default"
    )
    parser.add_argument(
        "--gpus", metavar="CARDS", help="indices, ranges, names, addresses or UUIDs (default: all)"
    )
    parser.add_argument("--clock", metavar="MHZ", type=megahertz, help="with set: a clock lock that lasts")
    return parser


def main(arguments: list[str]) -> int:
    if (place := subverb_place(arguments)) is not None:
        rest = arguments[:place] + arguments[place + 1 :]
        return int(importlib.import_module(f"rigd.cli.verbs.{arguments[place]}").main(rest))
    parser = build_parser()
    options = parser.parse_intermixed_args(arguments)
    client = Client(options.socket)
    gpus = "all" if options.gpus is None else options.gpus
    answer: records.Power
    match options.words:
        case [] if not options.clock:
            answer = client.call("GET", "power", gpus=gpus)
        case ["set", *limit] if limit or options.clock:
            body = {"limit": " ".join(limit) if limit else None, "clock_mhz": options.clock, "gpus": gpus}
            answer = client.call("PUT", "power", body)
        case ["reset"] if not options.clock:
            answer = client.call("DELETE", "power", gpus=gpus)
        case _:
            parser.error(
                "write `power`, `power set WATTS`, `power set --clock MHZ`, `power reset` or `power tune`"
            )

    if options.json:
        print_json(answer)
    else:
        label_simulated(answer)
        print_table(
            ("GPU", "CARD", "RANGE", "DEFAULT", "DRAW", "LIMIT", "CAP", "WHY"), map(_row, answer["gpus"])
        )
        print_budgets(answer)
        if answer["schedule"]:
            say("", answer["schedule"]["summary"])
        if answer["warnings"]:
            say("", *answer["warnings"])
    missed = [card for card in answer["gpus"] if rows.cap_missed(card)]
    if options.words and (missed or not answer["gpus"]):
        where = text.counted(len(missed), "card") if missed else "any card"
        note(f"the change is saved, but not in force on {where}; rigd keeps trying.")
        return 1
    return 0


def _row(card: "records.Card") -> tuple[str, ...]:
    return (
        *rows.card_name(card),
        f"{text.figure(card['min_limit_w'])} to {text.figure(card['max_limit_w'])} W",
        *(text.figure(watts, " W") for watts in (card["default_limit_w"], card["power_w"], card["limit_w"])),
        card["cap"]["state"],
        card["cap"]["reason"],
    )
