import shutil
import sys
import textwrap
from collections import Counter
from typing import TYPE_CHECKING

from rigd.base import text
from rigd.base.options import Parser
from rigd.cli.common import label_simulated, print_json, say, verb_parser
from rigd.client import Client

if TYPE_CHECKING:
    from rigd.client import records

DESCRIPTION = """What is wrong, what it costs and what to try, and what rigd cannot see. It exits with 1
if a check fails."""
EXAMPLES = """examples:
  rigctl health
  rigctl health --load --strict
  rigctl health --node-check slurm"""


def build_parser() -> Parser:
    parser = verb_parser("health", DESCRIPTION, EXAMPLES)
    parser.add_argument("--load", action="store_true", help="first copy to and from the idle cards")
    parser.add_argument("--strict", action="store_true", help="exit with 1 on a warning too")
    parser.add_argument(
        "--node-check", choices=("slurm", "htcondor"), help="answer as that scheduler's check"
    )
    return parser


def main(arguments: list[str]) -> int:
    options = build_parser().parse_args(arguments)
    client = Client(options.socket)
    if options.node_check:
        from rigd.cli.verbs import _nodecheck

        return _nodecheck.report(options.node_check, client, options.strict)
    answer: records.Health = client.call("GET", "health")
    if options.load and not any(
        f["check"] in ("driver", "reboot") and not f["gpus"] for f in answer["findings"]
    ):
        from rigd.cli.probing import follow_probe  # rich is slow to import

        follow_probe(client, client.call("POST", "probes", {"kind": "links"}))
        answer = client.call("GET", "health")
    if options.json:
        print_json(answer)
    else:
        label_simulated(answer)
        for finding in answer["findings"]:
            _print(finding)
        counts = Counter[str](finding["severity"] for finding in answer["findings"])
        summary = [
            text.counted(counts[key], noun)
            for key, noun in (("fail", "failure"), ("warn", "warning"))
            if counts[key]
        ]
        say(f"Health: {', '.join(summary) or 'ok'}.")
    return int(answer["status"] == "fail" or (options.strict and answer["status"] == "warn"))


def _print(finding: "records.Finding") -> None:
    def paragraph(lead: str, words: str) -> None:
        width = min(shutil.get_terminal_size().columns, 120) if sys.stdout.isatty() else 10_000
        lines = textwrap.wrap(
            text.printable(words),
            max(width, 40),
            initial_indent=lead,
            subsequent_indent=" " * len(lead),
            break_on_hyphens=False,
        )
        say(*lines)

    paragraph(f"{finding['severity'].upper():6}", finding["message"])
    for line in finding["evidence"]:
        paragraph("      Seen: ", line)
    if finding["cost"]:
        paragraph("      Cost: ", finding["cost"])
    paragraph("      " if finding["severity"] == "info" else "      Try:  ", finding["advice"])
    print()
