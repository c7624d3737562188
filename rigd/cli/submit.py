"""Checks and queues a job, for the verbs that start one."""

import os
import re
import shutil
import signal

from rigd import text
from rigd.cli import attach, jobargs
from rigd.cli.common import current_folder, ending, not_run, note, print_json
from rigd.client import Client
from rigd.errors import EXIT_NOT_RUN, BadInput, HungUp, RigError
from rigd.rows import Record

_KNOWS_RANKS = re.compile(rb"(?i)distributed|ddp|rank|accelerate|lightning|trainer|deepspeed|horovod|rigd")


def submit(client: Client, asked: jobargs.JobArguments, interrupts: set[signal.Signals]) -> Record:
    """These signals become KeyboardInterrupt, and wait until `until_started` has an id to cancel."""
    warnings = check(asked)
    for number in interrupts:
        signal.signal(number, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_BLOCK, interrupts)
    job = _send(client, asked.request, interrupts)
    for warning in warnings:
        note(f"warning: {warning}")
    return job


def detach(job: Record, as_json: bool) -> int:
    job_ids = job.get("ids", [job["id"]])
    if len(job_ids) > 1:
        note(f"the sweep is {text.numbered('job', job_ids)}")
    announce(job, None)
    if job["exit_code"] == EXIT_NOT_RUN:
        note(ending(job))
    if as_json:
        print_json(job)
    else:
        print(*job_ids, sep="\n")
    return EXIT_NOT_RUN if job["exit_code"] == EXIT_NOT_RUN else 0


def until_started(client: Client, job: Record, interrupts: set[signal.Signals]) -> Record:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, interrupts)
    announce(job, None)
    while job["state"] == "queued" or (job["state"] == "held" and not job["gpus"]):
        before, job = job, attach.wait_for(client, job["id"], "started", timeout_s=2)
        announce(job, before)
    return job


def check(asked: jobargs.JobArguments) -> list[str]:
    request, options = asked.request, asked.options
    command = request["command"]
    if not command:
        raise BadInput("there is nothing to run.", "Give a script, as in: rigctl run train.py --gpus all")
    if not shutil.which(command[0]):
        raise BadInput(f"there is no command {command[0]}.", "Check its spelling and your PATH.")
    warnings = []
    if asked.python and options.launcher == "ddp":
        from rigd.cli.preflight import check_torch  # other commands start sooner without it

        warnings.append(check_torch(asked.python, os.path.dirname(request["script"])))
        if (
            request["gpus"].strip() != "1"
            and "," not in request["gpus"][-1:]
            and not _KNOWS_RANKS.search(asked.source)
        ):
            warnings.append(
                "the script shows no sign of DDP. Unless it imports that from elsewhere, "
                "each card will run a separate copy of it."
            )
    return [warning for warning in warnings if warning]


def in_context(request: Record) -> Record:
    """With the caller's folder, environment and umask."""
    umask = os.umask(0)
    os.umask(umask)
    return {**request, "cwd": current_folder(), "env": dict(os.environ), "umask": umask}


def _send(client: Client, request: Record, interrupts: set[signal.Signals]) -> Record:
    body = {**in_context(request), "token": os.urandom(16).hex()}
    try:
        try:
            job: Record = client.call("POST", "jobs", body)
        except HungUp:  # by its token, the next daemon knows whether the job was taken
            signal.pthread_sigmask(signal.SIG_UNBLOCK, interrupts)
            note("the job may have been taken. If you interrupt this, look in `rigctl jobs`.")
            job = attach.persist(lambda: client.call("POST", "jobs", body))
    except RigError as error:
        raise not_run(error) from None
    return job


def announce(job: Record, before: Record | None) -> None:
    if job["state"] in ("queued", "held"):
        if before is None or before["reason"] != job["reason"]:
            note(f"job {job['id']} is {job['reason']}")
    elif job["gpus"]:
        kind = "simulated card" if job["simulated"] else "card"
        plural = "s" * (len(job["gpus"]) > 1)
        note(f"job {job['id']} started on {kind}{plural} {text.ranges(job['gpu_indices'])}")
        for line in job["notes"]:
            note(line)
