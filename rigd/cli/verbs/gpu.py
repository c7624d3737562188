import signal
import sys
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from rigd.base import text
from rigd.base.options import Parser
from rigd.cli.common import print_json, say, verb_parser, whole_number
from rigd.client import Client
from rigd.errors import BadInput

if TYPE_CHECKING:
    from rigd.client import records

DESCRIPTION = """drain     takes cards out of use; a running job goes on
undrain   returns drained or quarantined cards, and forgets their past errors
accept    treats what `health` reports as intended, and asks first if that is a failure
unaccept  undoes that
history   shows the faults, links and bandwidth of a card and of its slot, across reboots and moves
identify  makes one card findable on the frame: by its fans, or else by a pulsed load"""
EXAMPLES = """examples:
  sudo rigctl gpu drain 3 --reason 'new riser on order'
  sudo rigctl gpu accept 3 --link
  rigctl gpu history 3
  sudo rigctl gpu identify shelf1-left"""


_SUBJECTS = {
    "link": "the card's present link and bandwidth are normal",
    "cables": "a card that was moved draws from the circuit and supply that list it",
    "removed": "a missing card was taken out",
    "unused": "a card that rigd cannot reach is not meant for jobs",
}


def build_parser() -> Parser:
    parser = verb_parser("gpu", DESCRIPTION, EXAMPLES)
    parser.add_argument("action", choices=("drain", "undrain", "accept", "unaccept", "history", "identify"))
    parser.add_argument(
        "cards", metavar="CARDS", nargs="*", help="all, or indices, ranges, names, addresses or UUIDs"
    )
    parser.add_argument("--gpus", metavar="CARDS", help="the same")
    parser.add_argument("--reason", help="for drain")
    parser.add_argument("--seconds", type=whole_number, help="for identify (default: 30)")
    parser.add_argument("-y", "--yes", action="store_true", default=None, help="for accept: do not ask")
    subjects = parser.add_argument_group("what accept and unaccept settle (default: whichever applies)")
    only = subjects.add_mutually_exclusive_group()
    for name, words in _SUBJECTS.items():
        only.add_argument(f"--{name}", dest="only", action="store_const", const=name, help=words)
    return parser


def _confirm(client: Client, body: Mapping[str, object], gpus: str) -> None:
    """Asks before it silences a failure. For several cards at once, it also asks about warnings."""
    is_list = "," in gpus.strip(", ") or gpus.replace("-", "", 1).isdecimal() != gpus.isdecimal()
    is_wholesale = gpus.strip().lower() == "all" or (is_list and sys.stdin.isatty())
    preview: records.AcceptPreview = client.call("POST", "gpus/accept", {**body, "preview": True})
    if not (preview["has_failure"] or (is_wholesale and preview["messages"])):
        return
    lines = (f"  {text.printable(line)}" for line in preview["messages"])
    print(
        "This would count as normal from now on:",
        *lines,
        "Accept it? [y/N] ",
        sep="\n",
        end="",
        file=sys.stderr,
        flush=True,
    )
    answer = sys.stdin.readline()
    if not (answer and sys.stdin.isatty()):
        print(file=sys.stderr)
    if answer.strip().lower() not in ("y", "yes"):
        raise BadInput("nothing was accepted.", "If it is meant to be so, answer y or add --yes.")


def main(arguments: list[str]) -> int:
    parser = build_parser()
    options = parser.parse_intermixed_args(arguments)
    if not (gpus := ",".join(filter(None, (*options.cards, options.gpus)))):
        parser.error(f"name the cards, as in `rigctl gpu {options.action} 3`")
    for option, action in (("reason", "drain"), ("seconds", "identify"), ("yes", "accept")):
        if getattr(options, option) is not None and options.action != action:
            parser.error(f"--{option} goes with {action}")
    if options.only and options.action not in ("accept", "unaccept"):
        parser.error(f"--{options.only} goes with accept or unaccept")
    seconds = 30 if options.seconds is None else options.seconds
    extra = {"drain": {"reason": options.reason}, "identify": {"seconds": seconds}}.get(options.action, {})
    body = {"gpus": gpus, **extra, **({"only": options.only} if options.only else {})}
    client = Client(options.socket)
    if options.action == "history":
        from rigd.cli.verbs._pasts import print_pasts

        (print_json if options.json else print_pasts)(client.call("GET", "gpus/history", gpus=gpus))
        return 0
    if options.action == "accept" and not options.yes:
        _confirm(client, body, gpus)
    answer: records.Identified = client.call("POST", f"gpus/{options.action}", body)
    if options.json:
        print_json(answer)
    else:
        say(*answer["messages"])
    sys.stdout.flush()
    if options.action == "identify" and answer["probe"]:  # The other actions answer with messages alone.
        from rigd.cli.probing import follow_probe  # rich is slow to import

        return int(follow_probe(client, answer["probe"])["state"] != "done")
    if options.action == "identify":
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            time.sleep(seconds)
        finally:
            client.call("POST", "gpus/identify", {"gpus": gpus, "seconds": 0})
    return 0
