"""`rigctl plan --measure`: an ordinary job that stops after a few steps, so that later runs can be sized."""

import argparse
import signal
import sys
from typing import TYPE_CHECKING, NamedTuple, TextIO

from rigd.cli.common import note
from rigd.cli.jobs import attach, jobargs, submit
from rigd.client import Client
from rigd.errors import EXIT_CANCELLED, BadInput, RigError

if TYPE_CHECKING:
    from rigd.cli.hosts.riggroup import RigGroup
    from rigd.client import records

_CHANGES: "records.Request" = {"measure": True, "observe": True}
_WHAT_HAPPENS = (
    "the script runs for a few optimizer steps, as an ordinary job. "
    "Nothing is undone afterwards: files that it writes, such as checkpoints and logs, stay."
)


class Result(NamedTuple):
    exit_code: int  # 0 only if the script has been measured.
    job: "records.JobAnswer"


def check(asked: jobargs.JobArguments) -> None:
    options = asked.options
    if not asked.request["command"]:
        raise BadInput(
            "--measure needs a script to run.", "Give one, as in: rigctl plan train.py --gpus all --measure"
        )
    given = {
        "-d": options.detach,
        "-i": options.interactive,
        "--service": options.service,
        "--sweep": options.sweep,
        "--hold": options.hold,
        "--at": options.at,
        "--layouts": options.layouts,
    }
    if clash := next((option for option, value in given.items() if value), None):
        raise BadInput(f"--measure cannot be combined with {clash}.", f"Leave out {clash}.")


def on_this_rig(client: Client, asked: jobargs.JobArguments, arguments: list[str]) -> Result:
    request: records.Request = {**asked.request, **_CHANGES, "attached": True}
    submitted = submit.submit(client, asked._replace(request=request), {signal.SIGINT})
    note(_WHAT_HAPPENS)
    if not (watched := submit.watch(client, submitted, _output(asked.options))):
        return Result(EXIT_CANCELLED, submitted)
    job = watched[0]
    submit.note_ending(job, "plan", arguments)
    return _result(attach.exit_code(job), job)


def on_several_rigs(group: "RigGroup", options: argparse.Namespace) -> Result:
    from rigd.cli.hosts.leader import Leader

    leader = Leader(group, _output(options))
    leader.submit(_CHANGES)
    note(_WHAT_HAPPENS)
    code = leader.lead()
    return _result(code, group.rigs[0].job)


def _output(options: argparse.Namespace) -> TextIO:
    return sys.stderr if options.json else sys.stdout


def _result(exit_code: int, job: "records.JobAnswer") -> Result:
    if exit_code or job["measured"] or job["observed"]:
        return Result(exit_code, job)
    note(
        f"job {job['id']} has measured nothing, since rigd saw too few steps of a torch optimizer. "
        "Let the script make ten or more, or describe its model with --params and --step-ms."
    )
    return Result(RigError.exit_code, job)
