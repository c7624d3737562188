"""Acts on one job or several, for the verbs that take a list of ids."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from rigd.base.options import Parser
from rigd.cli import amounts
from rigd.cli.common import ending, note, print_json, say, verb_parser
from rigd.cli.jobs import attach
from rigd.client import Client, error_for
from rigd.errors import NoDaemon, RigError

if TYPE_CHECKING:
    from rigd.client import records


def parser(verb: str, description: str, examples: str) -> Parser:
    parser = verb_parser(verb, description, examples)
    parser.add_argument(
        "ids", metavar="ID", type=amounts.job_ids, nargs="+", help="12, or a list such as 12-15,20"
    )
    return parser


def ids(lists: Sequence[Sequence[int]]) -> list[int]:
    return sorted({job_id for each in lists for job_id in each})


def each(
    job_ids: Sequence[int], act: "Callable[[int], records.JobAnswer]"
) -> "tuple[list[records.JobAnswer], int]":
    """Acts on each job, and returns the records and an exit code. One refusal does not stop the rest."""
    done, code = [], 0
    for job_id in job_ids:
        try:
            done.append(act(job_id))
        except RigError as error:
            if len(job_ids) == 1 or isinstance(error, NoDaemon):
                raise
            note(str(error))
            code = code or error.exit_code
    return done, code


def post(
    client: Client,
    job_ids: Sequence[int],
    action: str,
    body: Mapping[str, object],
    is_repeatable: bool = True,
) -> "tuple[list[records.JobAnswer], int]":
    """Acts on all the jobs in one request, and returns the records and an exit code."""

    def send() -> "records.Changed":
        changed: records.Changed = client.call("POST", f"jobs/{action}", {**body, "ids": list(job_ids)})
        return changed

    answer = attach.retry_if_cut_off(send) if is_repeatable else send()
    errors = [error_for(each["status"], each["error"], each["advice"]) for each in answer["refused"]]
    if errors and len(job_ids) == 1:
        raise errors[0]
    for error in errors:
        note(str(error))
    jobs: list[records.JobAnswer] = [{**job, "simulated": answer["simulated"]} for job in answer["jobs"]]
    return jobs, errors[0].exit_code if errors else 0


def report(
    jobs: "Sequence[records.JobAnswer]",
    asked: int,
    as_json: bool,
    line: "Callable[[records.JobAnswer], str]" = ending,
) -> None:
    jobs = sorted(jobs, key=lambda job: job["id"])
    if not as_json:
        say(*map(line, jobs))
    else:
        print_json(jobs[0] if asked == 1 else {"jobs": jobs})


def change(
    client: Client, job_ids: Sequence[int], action: str, body: Mapping[str, object], as_json: bool
) -> int:
    jobs, code = post(client, job_ids, action, body)
    report(jobs, len(job_ids), as_json)
    return code
