import os
import shutil
import signal
import sys

from rigd import text
from rigd.cli import attach, jobargs
from rigd.cli.common import ending, note, print_json
from rigd.cli.preflight import check_torch
from rigd.client import Client
from rigd.errors import EXIT_CANCELLED, EXIT_NOT_RUN, BadInput, NoDaemon, RigError
from rigd.rows import Record

DESCRIPTION = """Queues a job and shows its output until it ends; the exit code is the job's.
Ctrl-C cancels the job. Closing the terminal leaves it running."""
EXAMPLES = """examples:
  rigctl run train.py --gpus all
  rigctl run train.py --gpus 4 --accum 8 -- --lr 3e-4
  rigctl run finetune.py --gpus 0-7 --params 350M --step-ms 120 -- --accumulation {accum}
  rigctl run -d --gpus 1 --launcher none -- sh -c 'make eval'"""


def main(arguments: list[str]) -> int:
    asked = jobargs.parse("run", DESCRIPTION, EXAMPLES, arguments)
    warnings = _check(asked)
    client = Client(asked.options.socket)
    # A Ctrl-C during the submission waits until there is an id to cancel.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    job = _submit(client, asked.request)
    for warning in warnings:
        note(f"warning: {warning}")
    if not asked.options.detach:
        return _attend(client, job, asked.options.json)
    _announce(job, None)
    if asked.options.json:
        print_json(job)
    else:
        print(job["id"])
    return EXIT_NOT_RUN if job["exit_code"] == EXIT_NOT_RUN else 0


def _check(asked: jobargs.JobArguments) -> list[str]:
    request, options = asked.request, asked.options
    command = request["command"]
    if not command:
        raise BadInput("there is nothing to run.", "Give a script, as in: rigctl run train.py --gpus all")
    if not shutil.which(command[0]):
        raise BadInput(f"there is no command {command[0]}.", "Check its spelling and your PATH.")
    warnings = []
    if asked.python and options.launcher == "ddp":
        warnings.append(check_torch(asked.python, os.path.dirname(request["script"])))
    wants_accum = options.accum is not None and request["sizing"]["accum"] != 1
    sized = request["uses_helper"] or any("{accum}" in word for word in command)
    if (wants_accum or options.global_batch) and not sized:
        warnings.append(
            "accumulation is applied through rigd.train or {accum}, and this job shows neither. "
            "Unless it imports rigd.train elsewhere, it keeps its own batch."
        )
    return [warning for warning in warnings if warning]


def _submit(client: Client, request: Record) -> Record:
    umask = os.umask(0)
    os.umask(umask)
    try:
        cwd = os.getcwd()
    except FileNotFoundError:
        raise BadInput("the current folder no longer exists.", "Change to one that does.") from None
    try:
        job: Record = client.call(
            "POST", "jobs", {**request, "cwd": cwd, "env": dict(os.environ), "umask": umask}
        )
    except RigError as error:
        if not isinstance(error, BadInput | NoDaemon):
            error.exit_code = EXIT_NOT_RUN
        raise
    return job


def _announce(job: Record, before: Record | None) -> None:
    if job["state"] == "queued":
        if before is None or before["reason"] != job["reason"]:
            note(f"job {job['id']} is {job['reason']}")
    elif job["gpus"]:
        kind = "simulated card" if job["simulated"] else "card"
        plural = "s" * (len(job["gpus"]) > 1)
        note(f"job {job['id']} started on {kind}{plural} {text.ranges(job['gpu_indices'])}")
        for line in job["notes"]:
            note(line)


def _attend(client: Client, job: Record, as_json: bool) -> int:
    job_id = job["id"]
    relay = attach.Relay(client, job_id, sys.stderr if as_json else sys.stdout)
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        _announce(job, None)
        while job["state"] == "queued":
            before, job = job, attach.wait_for(client, job_id, "started", timeout_s=2)
            _announce(job, before)
        job = relay.follow()
    except KeyboardInterrupt:
        try:
            client.call("POST", f"jobs/{job_id}/cancel")
            note(f"cancelling job {job_id}, which may save a checkpoint first. Ctrl-C again stops watching.")
            job = relay.follow()
        except KeyboardInterrupt:
            note(f"no longer watching; `rigctl show {job_id}` says how the job stands.")
            return EXIT_CANCELLED
    if job["state"] != "succeeded":
        note(ending(job))
    if job["state"] == "failed" and (job["ranks"] or 0) > 1:
        note(f"`rigctl logs {job_id} --rank N` shows all that one rank wrote.")
    if as_json:
        print_json(job)
    return int(job["exit_code"])
