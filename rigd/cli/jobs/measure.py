"""`rigctl plan --measure`: a job that stops after a few steps, so that later runs can be sized."""

import argparse
from typing import TYPE_CHECKING

from rigd.cli.common import note
from rigd.errors import BadInput, RigError

if TYPE_CHECKING:
    from rigd.client import records


def check(options: argparse.Namespace, request: "records.Request") -> None:
    if not request["command"]:
        raise BadInput(
            "--measure needs a script to run.", "Give one, as in: rigctl plan train.py --gpus all --measure"
        )
    given = {"-i": options.interactive, "--service": options.service, "--sweep": options.sweep}
    if clash := next((option for option, value in given.items() if value), None):
        raise BadInput(f"--measure cannot be combined with {clash}.", f"Leave out {clash}.")


def announce() -> None:
    note(
        "running the script for a few optimizer steps, as an ordinary job. "
        "Nothing is undone afterwards: files that it writes, such as checkpoints and logs, stay."
    )


def require_figures(job: "records.Job") -> None:
    if not (job["measured"] or job["observed"]):
        raise RigError(
            f"job {job['id']} ended before it had made enough steps of a torch optimizer to be measured.",
            "Let the script make at least ten, or describe it with --params and --step-ms.",
        )
