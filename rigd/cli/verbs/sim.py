from typing import TYPE_CHECKING

from rigd.base.options import Parser
from rigd.cli.common import print_json, say, verb_parser
from rigd.client import Client
from rigd.model import faultnames

if TYPE_CHECKING:
    from rigd.client import records

USAGE = """rigctl sim FAULT [CARDS] [VALUE]
       rigctl sim clear [CARDS]
       rigctl sim history [DAYS]"""


def _listing() -> str:
    lines = []
    for heading, faults in (("of cards", faultnames.OF_CARDS), ("of the rig", faultnames.OF_HOST)):
        lines.append(f"faults {heading}:")
        lines += (
            f"  {name:13}{what}" + (f" (default: {value})" if value else "")
            for name, (what, value) in faults.items()
        )
    lines += ["moves:", *(f"  {name:13}{what}" for name, (what, _) in faultnames.MOVES.items())]
    examples = ("link 2 gen3 x1", "xid 1 79", "swap 0,3", "add RTX 4090", "history 31", "clear")
    return "\n".join([*lines, "examples:", *(f"  rigctl sim {example}" for example in examples)])


def build_parser() -> Parser:
    description = "Injects or clears faults on a simulated rig, moves its cards, or makes up its past."
    parser = verb_parser("sim", description, _listing(), USAGE)
    parser.add_argument("fault", metavar="FAULT")
    parser.add_argument("words", metavar="CARDS VALUE", nargs="*")
    return parser


def main(arguments: list[str]) -> int:
    options = build_parser().parse_intermixed_args(arguments)
    words = options.words
    gpus = words.pop(0) if words and faultnames.takes_cards(options.fault) else None
    answer: records.Messages = Client(options.socket).call(
        "POST", "sim", {"fault": options.fault, "gpus": gpus, "value": " ".join(words) or None}
    )
    if options.json:
        print_json(answer)
    else:
        say(*(f"SIMULATED: {line}" for line in answer["messages"]))
    return 0
