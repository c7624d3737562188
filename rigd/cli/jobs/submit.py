"""Checks and queues a job, for the verbs that start one."""

import os
import re
import shutil
import signal
from collections.abc import Callable

from rigd.base import text
from rigd.cli.common import current_folder, ending, not_run, note, print_json
from rigd.cli.jobs import attach, commands, jobargs
from rigd.client import Client
from rigd.client.rows import Record
from rigd.errors import EXIT_NOT_RUN, BadInput, HungUp, RigError

_KNOWS_RANKS = re.compile(rb"(?i)distributed|ddp|rank|accelerate|lightning|trainer|deepspeed|horovod|rigd")


def submit(client: Client, asked: jobargs.JobArguments, interrupts: set[signal.Signals]) -> Record:
    """These signals become KeyboardInterrupt, and wait until `until_started` has an id to cancel."""
    warnings = check(asked, lambda: client.call("GET", "status"))
    for number in interrupts:
        signal.signal(number, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_BLOCK, interrupts)
    job = _send(client, in_context(asked), interrupts)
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


def check(asked: jobargs.JobArguments, read_status: Callable[[], Record]) -> list[str]:
    """Refuses a job that could not train, and returns warnings for one that may not train as is meant."""
    request, options, survey = asked.request, asked.options, asked.survey
    command = request["command"]
    if not command:
        raise BadInput("there is nothing to run.", "Give a script, as in: rigctl run train.py --gpus all")
    if not shutil.which(command[0], path=_environment(asked).get("PATH")):
        raise BadInput(f"there is no command {command[0]}.", "Check its spelling and your PATH.")
    warnings = [_lost_hooks(asked), options.python and commands.unheeded_python(command, options.python)]
    several = request["gpus"].strip() != "1" and not request["gpus"].endswith(",")
    if asked.python:
        from rigd.cli.jobs import preflight  # other commands start sooner without it

        trains, folder = options.launcher != "none", os.path.dirname(request["script"] or "")
        if request["script"] and trains:
            preflight.require_torch(asked.python, folder)
        warnings.append(preflight.check_cuda(asked.python, folder, trains, several, read_status))
        if (
            request["script"]
            and request["launcher"] == "ddp"
            and several
            and not _KNOWS_RANKS.search(survey.python_source)
        ):
            warnings.append(
                "the script shows no sign of DDP. Unless it imports that from elsewhere, "
                "each card will run a separate copy of it."
            )
    return [warning for warning in warnings if warning]


def _lost_hooks(asked: jobargs.JobArguments) -> str | None:
    request, script = asked.request, asked.survey.loses_hooks_in
    if script is None:
        return None
    cause = f"{script} replaces PYTHONPATH, through which rigd enters the ranks"
    mend = "Keep what is on it, as in PYTHONPATH=.:$PYTHONPATH."
    if request["accumulate"] or request["fix_sync"] or request["compress"]:
        raise BadInput(f"{cause}, so --accum, --fix-sync and --compress cannot apply.", mend)
    return f"{cause}, so they are not observed. {mend}" if request["observe"] else None


def _environment(asked: jobargs.JobArguments) -> dict[str, str]:
    """Puts the folder of --python first on the PATH, for the programs that the command starts by name."""
    env = dict(os.environ)
    if asked.options.python and asked.python not in asked.request["command"]:
        folder = os.path.dirname(commands.find_python(asked.options.python))
        env["PATH"] = os.pathsep.join((folder, env.get("PATH", os.defpath)))
    return env


def in_context(asked: jobargs.JobArguments) -> Record:
    """Returns the request with the caller's folder, environment and umask."""
    umask = os.umask(0)
    os.umask(umask)
    return {**asked.request, "cwd": current_folder(), "env": _environment(asked), "umask": umask}


def _send(client: Client, request: Record, interrupts: set[signal.Signals]) -> Record:
    body = {**request, "token": os.urandom(16).hex()}
    try:
        try:
            job: Record = client.call("POST", "jobs", body)
        except HungUp:  # by its token, the next daemon knows whether the job was taken
            signal.pthread_sigmask(signal.SIG_UNBLOCK, interrupts)
            note("the job may have been taken. If you interrupt this, look in `rigctl jobs`.")
            job = attach.retry_until_back(lambda: client.call("POST", "jobs", body))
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
