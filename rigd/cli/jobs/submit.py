"""Checks and queues a job, for the verbs that start one."""

import os
import shutil
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING, TextIO

from rigd.base import source, text
from rigd.cli.common import (
    current_folder,
    ending,
    not_run,
    note,
    note_advice,
    note_missing_output,
    print_json,
)
from rigd.cli.jobs import attach, commands, hints, jobargs
from rigd.client import Client
from rigd.errors import EXIT_NOT_RUN, BadInput, RigError

if TYPE_CHECKING:
    from rigd.cli.jobs import preflight
    from rigd.client import records


def submit(
    client: Client, asked: jobargs.JobArguments, interrupts: set[signal.Signals]
) -> "records.Submitted":
    """Checks and queues a job.

    The signals become KeyboardInterrupt, and are blocked from the answer until `until_started` can cancel.
    """
    warnings = check(asked, lambda: hardware_of(client.call("GET", "status")))
    for number in interrupts:
        signal.signal(number, signal.default_int_handler)
    job = _send(client, in_context(asked), interrupts)
    for warning in warnings:
        note(f"warning: {warning}")
    return job


def hardware_of(status: "records.Status") -> "preflight.Hardware":
    return status["driver_version"], [card["model"] or "" for card in status["gpus"]]


def detach(job: "records.JobAnswer", job_ids: list[int], as_json: bool) -> int:
    """Prints the ids, of which a sweep has several, and returns the exit code."""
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


def until_started(
    client: Client, job: "records.JobAnswer", interrupts: set[signal.Signals]
) -> "records.JobAnswer":
    signal.pthread_sigmask(signal.SIG_UNBLOCK, interrupts)
    announce(job, None)
    while job["state"] == "queued" or (job["state"] == "held" and not job["started_unix_s"]):
        before, job = job, attach.wait_for(client, job["id"], "started", timeout_s=2)
        announce(job, before)
    return job


def watch(
    client: Client, job: "records.JobAnswer", out: TextIO, ctrl_c_reaches_job: bool = True
) -> "tuple[records.JobAnswer, bool] | None":
    """Relays a submitted job's output until it ends. Ctrl-C cancels the job, and a second stops watching.

    Returns the job and whether any of its output was dropped, or None after the second Ctrl-C.
    """
    job_id = job["id"]
    relay = attach.Relay(client, job_id, out, attempt=1, is_attached=True)
    try:
        until_started(client, job, {signal.SIGINT})
        job = relay.follow()
    except KeyboardInterrupt:
        try:
            note(f"cancelling job {job_id}, which may save a checkpoint first. Ctrl-C again stops watching.")
            attach.retry_if_cut_off(
                lambda: client.call("POST", f"jobs/{job_id}/cancel", {"ctrl_c": ctrl_c_reaches_job})
            )
            job = relay.follow()
        except KeyboardInterrupt:
            note(f"no longer watching; `rigctl show {job_id}` says how the job stands.")
            return None
    return job, relay.has_gap


def note_next_command(job: "records.Job", verb: str, arguments: list[str]) -> None:
    if launcher := job["suggested_launcher"]:
        note(f"Run: {hints.with_launcher(f'rigctl {verb}', arguments, launcher)}")


def note_ending(job: "records.JobAnswer", verb: str, arguments: list[str]) -> None:
    note_advice(job)
    note_missing_output(job)
    if job["state"] != "succeeded" or job["reason"]:
        note(ending(job))
    note_next_command(job, verb, arguments)
    if job["state"] == "failed" and (job["ranks"] or 0) > 1 and not job["suggested_launcher"]:
        note(f"`rigctl logs {job['id']} --rank N` shows all that one rank wrote.")


def check(asked: jobargs.JobArguments, read_hardware: "Callable[[], preflight.Hardware]") -> list[str]:
    """Refuses a job that could not train, and returns warnings for one that may not train as is meant."""
    request, options = asked.request, asked.options
    command = request["command"]
    if not command:
        raise BadInput("there is nothing to run.", "Give a script, as in: rigctl run train.py --gpus all")
    if not shutil.which(command[0], path=_environment(asked).get("PATH")):
        raise BadInput(f"there is no command {command[0]}.", "Check its spelling and your PATH.")
    warnings = [
        options.python and commands.unheeded_python(command, options.python),
    ]
    several = request["gpus"].strip() != "1" and not request["gpus"].endswith(",")
    if asked.python and request["gpus"].strip().lower() != "none":
        from rigd.cli.jobs import preflight  # other commands start sooner without it

        trains, folder = options.launcher != "none", os.path.dirname(request["script"] or "")
        if request["script"] and trains:
            preflight.require_torch(asked.python, folder)
        warnings.append(preflight.check_cuda(asked.python, folder, trains, several, read_hardware))
    return [warning for warning in warnings if warning]


def _environment(asked: jobargs.JobArguments) -> dict[str, str]:
    """Puts the folder of --python first on the PATH, for the programs that the command starts by name."""
    env = dict(os.environ)
    if asked.options.python and asked.python not in asked.request["command"]:
        folder = os.path.dirname(commands.find_python(asked.options.python))
        env["PATH"] = os.pathsep.join((folder, env.get("PATH", os.defpath)))
    return env


def in_context(asked: jobargs.JobArguments) -> "records.Request":
    """Returns the request with the caller's folder, environment and umask, and its code as it is now."""
    umask = os.umask(0)
    os.umask(umask)
    cwd, env = current_folder(), _environment(asked)
    request: records.Request = {**asked.request, "cwd": cwd, "env": env, "umask": umask}
    if "source_file" in request and any((code := source.take(request["source_file"], cwd, env)).values()):
        request["source"] = code
    return request


def _send(client: Client, request: "records.Request", interrupts: set[signal.Signals]) -> "records.Submitted":
    token = os.urandom(16).hex()
    try:
        job: records.Submitted = attach.retry_if_cut_off(  # By its token, a daemon knows the job again.
            lambda: client.call("POST", "jobs", {**request, "token": token})
        )
        signal.pthread_sigmask(signal.SIG_BLOCK, interrupts)
    except RigError as error:
        raise not_run(error) from None
    except KeyboardInterrupt:
        from rigd.cli.jobs.withdrawal import withdraw

        withdraw(client, token)
        raise
    return job


def announce(job: "records.JobAnswer", before: "records.JobAnswer | None") -> None:
    if job["state"] in ("queued", "held"):
        if before is None or before["reason"] != job["reason"]:
            note(f"job {job['id']} is {job['reason']}")
        for line in job["notes"] if before is None else ():
            note(line)
    elif job["gpus"]:
        kind = "simulated card" if job["simulated"] else "card"
        note(f"job {job['id']} started on {text.numbered(kind, job['gpu_indices'])}")
        for line in job["notes"]:
            note(line)
    elif job["started_unix_s"]:
        note(f"job {job['id']} started without a card")
