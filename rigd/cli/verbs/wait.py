import sys

from rigd.base import text
from rigd.base.options import Parser
from rigd.cli.common import ending, note, say
from rigd.cli.jobs import several
from rigd.cli.jobs.attach import retry_if_cut_off, until_ended
from rigd.client import Client, rows

DESCRIPTION = "Waits for a job to end, and exits with its code. Of several, with the first that is not 0."
EXAMPLES = """examples:
  rigctl wait 12 && echo done
  rigctl wait 12-15"""


def build_parser() -> Parser:
    return several.parser("wait", DESCRIPTION, EXAMPLES)


def main(arguments: list[str]) -> int:
    options = build_parser().parse_args(arguments)
    return wait(Client(options.socket), several.ids(options.ids), options.json)


def wait(client: Client, job_ids: list[int], as_json: bool) -> int:
    jobs, code = several.each(
        job_ids, lambda job_id: retry_if_cut_off(lambda: client.call("GET", f"jobs/{job_id}"))
    )
    for job in jobs:
        if job["state"] == "held":
            note(ending(job))
        job |= until_ended(client, job)
        if not as_json:
            loss = rows.job_loss(job)
            say(ending(job) if loss == text.UNKNOWN else f"{ending(job)} (last loss {loss})")
            sys.stdout.flush()
    if as_json:
        several.report(jobs, len(job_ids), as_json)
    return code or next((job["exit_code"] for job in jobs if job["exit_code"]), 0)
