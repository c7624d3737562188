from typing import TYPE_CHECKING

from rigd.base import text
from rigd.base.options import Parser
from rigd.cli.common import print_budgets, print_json, print_table, say, verb_parser
from rigd.client import Client, rows

if TYPE_CHECKING:
    from rigd.client import records

EXAMPLES = """examples:
  rigctl status
  rigctl status --json | jq '.gpus[].power_w'"""


def build_parser() -> Parser:
    description = "One row for each card, then circuits and running jobs. An idle link at Gen1 is normal."
    return verb_parser("status", description, EXAMPLES)


def main(arguments: list[str]) -> int:
    options = build_parser().parse_args(arguments)
    status: records.Status = Client(options.socket).call("GET", "status")
    if options.json:
        print_json(status)
        return 0
    say(rows.title(status))
    print_table(rows.CARD_HEADER, map(rows.card_row, status["gpus"]))
    print_budgets(status)
    if status["running_jobs"]:
        print()
        header, *cells = rows.without_empty_columns(list(map(rows.job_row, status["running_jobs"])))
        end = None if any(row[-1] for row in cells) else -1
        print_table(header[:end], (row[:end] for row in cells))
    if status["queued_jobs"]:
        say("", f"{text.counted(status['queued_jobs'], 'job')} queued; `rigctl jobs` says why.")
    if status["held_jobs"]:
        say(
            "",
            f"{text.counted(status['held_jobs'], 'job')} held; `rigctl jobs` says why.",
        )
    if status["schedule"]:
        say("", status["schedule"]["summary"])
    if remarks := rows.remarks(status):
        say("", *remarks)
    return 0
