from typing import TYPE_CHECKING

from rigd.base import text
from rigd.base.options import Parser
from rigd.cli.common import ending, note
from rigd.cli.jobs import several
from rigd.cli.jobs.attach import has_ended, until_ended, wait_for
from rigd.client import Client

if TYPE_CHECKING:
    from rigd.client import records

DESCRIPTION = "Sends jobs SIGTERM, and SIGKILL after the grace period. Returns when their cards are free."
EXAMPLES = """examples:
  rigctl cancel 12
  rigctl cancel 12-15,20"""


def build_parser() -> Parser:
    return several.parser("cancel", DESCRIPTION, EXAMPLES)


def main(arguments: list[str]) -> int:
    options = build_parser().parse_args(arguments)
    return cancel(Client(options.socket), several.ids(options.ids), options.json)


def cancel(client: Client, job_ids: list[int], as_json: bool, ctrl_c: bool = False) -> int:
    jobs, code = several.post(client, job_ids, "cancel", {"ctrl_c": ctrl_c})
    stopping = [job["id"] for job in jobs if not has_ended(job)]
    if stopping and not has_ended(wait_for(client, stopping[0], "ended", timeout_s=2)):
        note(f"stopping {text.numbered('job', stopping)}. Ctrl-C ends the wait, not the cancelling.")
    several.report([until_ended(client, job) for job in jobs], len(job_ids), as_json, _line)
    return code


def _line(job: "records.Job") -> str:
    return ending(job) + (" before it could be cancelled" if job["state"] == "succeeded" else "")
