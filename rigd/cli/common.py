"""The options and the output that the verbs share. All text goes through `printable` here."""

import argparse
import json
import os
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rigd.base import text
from rigd.base.options import Parser
from rigd.errors import EXIT_NOT_RUN, BadInput, NoDaemon, RigError

if TYPE_CHECKING:
    from rigd.client import records


def socket_parser(
    verb: str, description: str, examples: str | None = None, usage: str | None = None
) -> Parser:
    parser = Parser(f"rigctl {verb}", description, examples, usage)
    parser.add_argument(
        "--socket", metavar="PATH", help="the daemon's socket (default: RIGD_SOCKET, or the usual)"
    )
    return parser


def verb_parser(verb: str, description: str, examples: str | None = None, usage: str | None = None) -> Parser:
    parser = socket_parser(verb, description, examples, usage)
    parser.add_argument("--json", action="store_true", help="print JSON")
    return parser


def job_parser(verb: str, description: str, examples: str) -> Parser:
    parser = verb_parser(verb, description, examples)
    parser.add_argument("id", metavar="ID", type=whole_number)
    return parser


def actions_of(parser: Parser) -> list[argparse.Action]:
    return parser._actions  # argparse has no public way to list them.


def long_options(parser: Parser) -> list[str]:
    return [name for action in actions_of(parser) for name in action.option_strings if name.startswith("--")]


def whole_number(value: str) -> int:
    if not (value.isdecimal() and len(value) < 18):
        raise ValueError(value)
    return int(value)


whole_number.__name__ = "whole-number"  # argparse names the type in its errors


def add_power_options(
    parser: Parser, power_help: str = "this job's cap: 200, 55%%, or auto after `power tune`"
) -> None:
    parser.add_argument("--power", metavar="WATTS", help=power_help)
    parser.add_argument("--clock", metavar="MHZ", type=megahertz, help="lock the cards' clocks while it runs")


def megahertz(value: str) -> int:
    digits = value.strip().lower().removesuffix("mhz").strip()
    if not (digits.isdecimal() and len(digits) < 9 and 300 <= int(digits) <= 4000):
        raise argparse.ArgumentTypeError(f"{value!r} is no clock speed; give 300 to 4000 MHz, such as 1500")
    return int(digits)


def not_run(error: RigError) -> RigError:
    """Gives the error the exit code of a job that rigd could not run, unless a more telling one applies."""
    if not isinstance(error, BadInput | NoDaemon):
        error.exit_code = EXIT_NOT_RUN
    return error


def current_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise BadInput("the current folder no longer exists.", "Change to one that does.") from None


def note_advice(job: "records.JobAnswer") -> None:
    for line in job["advice"]:
        note(f"(simulated) {line}" if job["simulated"] else line)
    for line in job["warnings"]:
        note(f"warning: {line}")


def note_missing_output(job: "records.Job") -> None:
    if job["unlogged_bytes"]:
        note(f"{text.size(job['unlogged_bytes'])} of the job's output could not be written, and is missing.")


def print_json(record: object) -> None:
    print(json.dumps(record, indent=2))


def say(*lines: str) -> None:
    for line in lines:
        print(text.printable(line))


def label_simulated(answer: "records.Answer") -> None:
    if answer["simulated"]:
        say("SIMULATED rig")


def note(line: str) -> None:
    """Prints a remark of rigctl's own on standard error, which leaves standard output to the job."""
    print(f"rigctl: {text.printable(line)}", file=sys.stderr, flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(*text.table(header, rows), sep="\n")


def print_budgets(answer: "records.Status | records.Power") -> None:
    for budgets, heading in ((answer["circuits"], "CIRCUIT (AT THE WALL)"), (answer["psus"], "SUPPLY")):
        if budgets:
            print()
            print_table((heading, "CARDS", "DRAW", "LIMITS", "BUDGET", "IN USE"), map(_budget_row, budgets))


def _budget_row(budget: "records.Budget") -> tuple[str, ...]:
    draw_w, budget_w = budget["draw_w"], budget["budget_w"]
    watts = (text.figure(each_w, " W") for each_w in (draw_w, budget["allocated_w"], budget_w))
    share = f"{draw_w / budget_w:.0%}" if draw_w is not None and budget_w > 0 else text.UNKNOWN
    draw, limits, whole = watts
    draw = f"at least {draw}" if budget["draw_is_partial"] else draw
    return budget["name"], str(len(budget["gpus"])), draw, limits, whole, share


def ending(job: "records.Job") -> str:
    """Returns one line on how a job stands."""
    verb = {"cancelled": "was ", "lost": "was ", "held": "is ", "queued": "is ", "running": "is "}.get(
        job["state"], ""
    )
    reason = f": {job['reason']}" if job["reason"] not in (None, job["state"]) else ""
    return f"job {job['id']} {verb}{job['state'].replace('_', ' ')}{reason}"
