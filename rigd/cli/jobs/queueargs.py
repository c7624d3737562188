"""The options of `run`, `plan` and `shell` that concern the queue."""

import argparse
import csv
import re
from typing import TYPE_CHECKING

from rigd.base.options import Parser
from rigd.cli import amounts
from rigd.errors import BadInput

if TYPE_CHECKING:
    from rigd.client import records


def add(parser: Parser, for_batches: bool = True) -> None:
    add = parser.add_argument_group("the queue").add_argument
    add("--name", type=_name, help="what `jobs` calls it (default: the script's name)")
    add("--priority", metavar="N", type=amounts.priority, default=0, help="higher starts sooner (default: 0)")
    add("--now", action="store_true", help="start although the schedule starts no job")
    if for_batches:
        add(
            "--after",
            metavar="ID",
            type=amounts.job_ids,
            action="extend",
            help="start once these have succeeded",
        )
        add(
            "--at",
            metavar="TIME",
            type=_start_time,
            help="start no sooner than this, such as 22:00 or 'sat 8:00'",
        )
        add(
            "--on-stall",
            choices=("keep", "fail"),
            default="keep",
            help="fail ends a stalled job, so that --retries can run it again (default: keep)",
        )
        add("--hold", action="store_true", help="do not start until `rigctl release`")
        add(
            "--retries", metavar="N", type=_retries, default=0, help="run it again if it fails, up to N times"
        )
        add(
            "--sweep",
            metavar="NAME=A,B",
            type=_values,
            action="append",
            help="a job for each value of {NAME}",
        )
    add("--min-vram", metavar="SIZE", type=amounts.size_bytes, help="only cards with this much, such as 24G")
    add("--share", metavar="SIZE", type=amounts.size_bytes, help="reserve this much of a card, and share it")
    add("--card-ids", choices=("uuid", "index"), default="uuid", help="what CUDA_VISIBLE_DEVICES holds")
    add_limits(parser)


def add_limits(parser: Parser) -> None:
    add = parser.add_argument_group("limits").add_argument
    add("--time-limit", metavar="TIME", type=amounts.duration_s, help="stop it after this long, such as 2h")
    add("--mem", metavar="SIZE", type=amounts.size_bytes, help="host memory for all its ranks, such as 64G")


def request(options: argparse.Namespace) -> "records.Request":
    sweep = dict(options.sweep or ())
    if len(sweep) < len(options.sweep or ()):
        raise BadInput("--sweep has the same name twice.", "Give all its values in one list.")
    return {
        "name": options.name,
        "priority": options.priority,
        "after": sorted(set(options.after or ())),
        "hold": options.hold,
        "start_at_unix_s": options.at,
        "on_stall": options.on_stall,
        "now": options.now,
        "retries": options.retries,
        "sweep": sweep,
        "min_vram_bytes": options.min_vram,
        "share_bytes": options.share,
        "card_ids": options.card_ids,
        "time_limit_s": options.time_limit,
        "memory_bytes": options.mem,
    }


def _name(value: str) -> str:
    if not 1 <= len(value.strip()) <= 200:
        raise argparse.ArgumentTypeError("a name has 1 to 200 characters")
    return value.strip()


def _start_time(value: str) -> float:
    from rigd.cli import moments  # Other jobs start sooner without datetime.

    return moments.start_unix_s(value)


def _retries(value: str) -> int:
    if not (re.fullmatch("[0-9]{1,3}", value) and int(value) <= 100):
        raise argparse.ArgumentTypeError(f"{value!r} is no number from 0 to 100")
    return int(value)


def _values(value: str) -> tuple[str, list[str]]:
    """Reads NAME=A,B. A value with a comma in it goes in double quotes."""
    name, _, listed = value.partition("=")
    try:
        values = next(csv.reader([listed], skipinitialspace=True, strict=True), [])
    except csv.Error:
        values = []
    if not (re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]*", name) and values and all(values)):
        raise argparse.ArgumentTypeError(f"{value!r} is no list of values; write it like lr=1e-3,3e-4")
    return name, values
