import argparse
import io
import re
import signal
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from rigd.base import text
from rigd.base.options import Parser
from rigd.cli.common import ending, note, print_json
from rigd.cli.jobs import attach, jobargs, submit
from rigd.cli.progress import progress
from rigd.cli.verbs._tuning import print_tuning
from rigd.client import Client
from rigd.errors import EXIT_CANCELLED, BadInput

if TYPE_CHECKING:
    from rigd.client import records

DESCRIPTION = """Runs your script, unedited, while stepping its cards' cap, then stops it with SIGTERM and
recommends a cap. The script really trains and writes its files, so point it away from a run that you
want to keep. Ctrl-C cancels it and restores the caps."""
EXAMPLES = """examples:
  rigctl power tune train.py
  rigctl power tune train.py --gpus 4 --max-slowdown 10% -- --steps 100000
  rigctl run train.py --gpus all --power auto"""
INTERRUPTS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
LAST_LINES = 20


def _percent(value: str) -> float:
    match = re.fullmatch(r"([0-9]{0,3}\.?[0-9]{1,6})\s*(%?)", value.strip())
    if match and not match[2] and 0 < float(match[1]) < 1:
        raise argparse.ArgumentTypeError(
            f"write {float(match[1]) * 100:g}% or {match[1]}%, whichever you mean"
        )
    if not match or float(match[1]) > 1000:
        raise argparse.ArgumentTypeError(f"{value!r} is no percentage; write it like 5%")
    return float(match[1]) / 100


def _seconds(value: str) -> float:
    match = re.fullmatch(r"([0-9]{1,4}(?:\.[0-9]+)?)\s*s?", value.strip())
    if not match or not 1 <= float(match[1]) <= 3600:
        raise argparse.ArgumentTypeError(f"{value!r} is no time from 1 to 3600 seconds")
    return float(match[1])


def build_parser() -> Parser:
    parser = jobargs.parser_for(
        "power tune", DESCRIPTION, EXAMPLES, "the highest cap to try (default: 100%%)"
    )
    parser.add_argument("--max-slowdown", metavar="PERCENT", type=_percent, default=0.05, help="default: 5%%")
    parser.add_argument(
        "--seconds", metavar="S", type=_seconds, default=5, help="measured at each cap (default: 5)"
    )
    return parser


def main(arguments: list[str]) -> int:
    asked = jobargs.parse(build_parser(), arguments)
    options, client = asked.options, Client(asked.options.socket)
    if options.hosts:
        raise BadInput("a cap is tuned on one rig.", "Use `rigctl -H HOST power tune` for each.")
    asked.request["tune"] = {"window_s": options.seconds, "max_slowdown": options.max_slowdown}
    job: records.JobAnswer
    job = submitted = submit.submit(client, asked, INTERRUPTS)
    if options.detach:
        return submit.detach(job, submitted["ids"], options.json)
    try:
        job = _watch(client, submit.until_started(client, job, INTERRUPTS))
    except (KeyboardInterrupt, OSError):  # a terminal that has closed may fail a write before it sends SIGHUP
        try:
            job = client.call("POST", f"jobs/{job['id']}/cancel")
            with suppress(OSError):
                note(
                    f"stopping job {job['id']} and restoring the caps. Ctrl-C again stops watching, not that."
                )
            job = attach.until_ended(client, job)
        except KeyboardInterrupt:
            return EXIT_CANCELLED
    if options.json:
        print_json(job)
    elif job["state"] == "succeeded":
        print_tuning(job)
    if job["state"] == "failed" and job["ranks"]:
        _show_last_lines(client, job)
    if job["state"] != "succeeded":
        note(ending(job))
    return attach.exit_code(job)


def _watch(client: Client, job: "records.JobAnswer") -> "records.JobAnswer":
    if job["state"] == "running":
        note(f"`rigctl logs {job['id']} -f` shows the script's output.")
    with progress() as show:
        while job["state"] == "running":
            tuning = job["tuning"]
            assert tuning
            show(_doing(tuning), len(tuning["points"]), tuning["points_expected"])
            job = attach.wait_for(client, job["id"], "ended", timeout_s=0.5)
    return job


def _doing(tuning: "records.Tuning") -> str:
    if tuning["complete"]:
        return "stopping the script"
    if tuning["trying_w"] is None:
        return "waiting for the script's optimizer steps"
    return f"measuring at {text.figure(tuning['trying_w'], ' W')}"


def _show_last_lines(client: Client, job: "records.JobAnswer") -> None:
    output = io.StringIO()
    relay = attach.Relay(client, job["id"], output, job["attempt"])
    attach.retry_if_cut_off(relay.copy)
    relay.finish()
    for line in output.getvalue().splitlines()[-LAST_LINES:]:
        print(line, file=sys.stderr)
