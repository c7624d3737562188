"""Turns the command line of `run` and `plan` into a request for the daemon."""

import argparse
import os
import re
import shlex
import shutil
import zlib
from typing import TYPE_CHECKING, NamedTuple

from rigd.base.commandline import CONTAINER_ENGINES
from rigd.base.options import Parser, split_at_dashes
from rigd.base.paths import find_socket
from rigd.cli import amounts
from rigd.cli.common import add_power_options, verb_parser, whole_number
from rigd.cli.jobs import commands, hints, queueargs
from rigd.costmodel.accum import DEFAULT_MAX_ACCUM, parse_accum
from rigd.costmodel.methods import CHOICES, is_fast_by_default
from rigd.errors import BadInput

if TYPE_CHECKING:
    from rigd.client import records

_IMPORTS_RIGD_TRAIN = re.compile(rb"^[ \t]*(import|from)\b[^#\n]*\brigd\b[^#\n]*\btrain\b", re.MULTILINE)
_PARAM_SCALES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}


class JobArguments(NamedTuple):
    options: argparse.Namespace
    request: "records.Request"
    python: str | None  # This interpreter runs the job. It is None where the command does not show it.


def _parameter_count(value: str) -> int:
    match = re.fullmatch(r"([0-9.]+(?:e[0-9]{1,2})?)\s*([kmbgt]?)", value.strip().lower().replace("_", ""))
    try:
        count = round(float(match[1]) * _PARAM_SCALES[match[2]]) if match else 0
    except (ValueError, OverflowError):
        count = 0
    if not 1 <= count <= 10**15:
        raise argparse.ArgumentTypeError(f"{value!r} is no number of parameters; write it like 350M or 1.3B")
    return count


def _milliseconds(value: str) -> float:
    match = re.fullmatch(r"([0-9]{0,9}\.?[0-9]+)\s*(ms)?", value.strip().lower())
    if not match or not 0.001 <= float(match[1]) <= 1e9:
        raise argparse.ArgumentTypeError(f"{value!r} is no time in milliseconds; write it like 120")
    return float(match[1])


def _spare_bytes(value: str) -> int | None:
    word = value.strip().lower()
    if re.fullmatch(r"auto|0+\s*([mgt]i?b?)?", word):
        return None if word == "auto" else 0
    return amounts.size_bytes(value)


def _words(value: str) -> list[str]:
    try:
        words = shlex.split(value)
    except ValueError:
        words = []
    if not (words and shutil.which(words[0])):
        raise argparse.ArgumentTypeError(
            f"{value!r} is no command; write it like 'nsys profile -o rank{{rank}}'"
        )
    return words


def add_gpus(parser: Parser) -> None:
    meaning = "all, free, none, a count, or a list such as 0-3,6 or `2,` (default: 1)"
    parser.add_argument("--gpus", metavar="CARDS", default="1", help=meaning)


def parser_for(verb: str, description: str, examples: str, *power_help: str) -> Parser:
    """Returns a parser with the options of a job that goes to the daemon."""
    parser = launch_parser(verb, description, examples)
    add = parser.add_argument
    add_gpus(parser)
    add("-d", "--detach", action="store_true", help="print the job's id and return")
    add("-i", "--interactive", action="store_true", help="give rank 0 this terminal, or this standard input")
    add("--service", action="store_true", help="start it once, and again whenever it ends, until `cancel`")
    add("--preemptible", action="store_true", help="a service that steps aside for jobs that need its cards")
    add_power_options(parser, *power_help)
    queueargs.add(parser)
    add = parser.add_argument_group("several rigs").add_argument
    add(
        "--hosts", metavar="A,B[:N]", help="run across these, by ssh; --gpus holds for each, unless it has :N"
    )
    add("--interface", metavar="NAME,...", help="the network between them (default: the fastest)")
    add = parser.add_argument_group("record the plan, power, energy and all-reduce share").add_argument
    add("--tensorboard", metavar="DIR", help="as TensorBoard events in this folder")
    add("--mlflow", action="store_true", help="in MLflow, as MLFLOW_TRACKING_URI and its like say")
    return parser


def launch_parser(verb: str, description: str, examples: str) -> Parser:
    """Returns a parser with the options that apply under any scheduler."""
    usage = f"rigctl {verb} SCRIPT [OPTIONS] [-- ITS ARGUMENTS]\n       rigctl {verb} [OPTIONS] -- COMMAND"
    parser = verb_parser(verb, description, examples, usage)
    add = parser.add_argument
    add(
        "--launcher",
        choices=("ddp", "none"),
        help="one rank for each card, or the command once (default: ddp for a Python script or module)",
    )
    add("--python", metavar="PATH", help="the interpreter (default: python on your PATH)")
    add(
        "--fast",
        action="store_true",
        default=None,
        help="the same batch and steps, sooner: fewer and smaller syncs, under DDP or FSDP2",
    )
    add("--no-fast", dest="fast", action="store_false", help="overrule RIGD_FAST=1, which stands for --fast")
    add(
        "--accum",
        metavar="auto|off|K",
        help="micro-batches a card in each step (default: RIGD_ACCUM, or what the script asks)",
    )
    add("--global-batch", metavar="N", type=whole_number, help="samples in each step, over all cards")
    add("--micro-batch", metavar="N", type=whole_number, help="samples in one micro-batch")
    add(
        "--max-accum",
        metavar="K",
        type=whole_number,
        help=f"the bound on auto (default: {DEFAULT_MAX_ACCUM})",
    )
    add(
        "--efficiency",
        metavar="SHARE",
        type=float,
        help="have auto aim at this share of the speed with no syncs, not at the least time to a loss",
    )
    add("--params", metavar="N", type=_parameter_count, help="the model's trainable parameters, such as 350M")
    add("--step-ms", metavar="MS", type=_milliseconds, help="the time of one micro-batch")
    add("--fix-sync", action="store_true", help="drop the all-reduces that a missing no_sync causes")
    add("--compress", choices=CHOICES, help="send gradients in fewer bits; off keeps --fast exact")
    add(
        "--keep-gathered",
        metavar="auto|0|SIZE",
        type=_spare_bytes,
        help="the most spare memory of each card that --fast uses for a sharded model (default: auto)",
    )
    add("--no-observe", action="store_true", help="do not measure the script")
    add("--profile", action="store_true", help="record a torch.profiler trace of a few steps")
    add(
        "--wrap",
        metavar="COMMAND",
        type=_words,
        default=[],
        help="run each rank under this; {rank} is filled in",
    )
    return parser


def own_options(parser: Parser, arguments: list[str]) -> argparse.Namespace:
    """Parses the options without a look at the script, which need only be on the rigs that run it."""
    return parser.parse_known_args(split_at_dashes(arguments)[0])[0]


def parse(parser: Parser, arguments: list[str]) -> JobArguments:
    own, passed = split_at_dashes(arguments)
    options, rest = parser.parse_known_args(own)
    script = hints.script_among(rest)
    if rest != ([] if script is None else [script]):
        raise hints.misplaced(parser, own, rest, passed, script)
    if script is None and passed and passed[0].endswith(".py"):
        script, passed = passed[0], passed[1:]
    if script is None:
        command = commands.for_words(passed, options.python)
    else:
        command = commands.for_script(
            script, passed, options.python, hints.as_command(parser, own, rest, passed)
        )
    python = commands.find_python(options.python) if options.python else None
    program = commands.program_of(command, script, python)
    runs_python = bool(program and program.runs_python)
    for_each_card = program.starts_for_each_card if program else not command  # `plan` may have none.
    if "detach" in options and (
        options.service or options.gpus.strip().lower() == "none"
    ):  # RIGD_ACCUM and RIGD_FAST are meant for training.
        options.launcher, options.fast = options.launcher or "none", bool(options.fast)
    elif options.accum is None:
        options.accum = os.environ.get("RIGD_ACCUM") if options.global_batch is None else None
    if options.fast is None:
        options.fast = is_fast_by_default()
    sizing = _sizing(options)
    source_file = script or commands.source_file(command, program)
    source = commands.read(source_file) if source_file else b""
    if program and program.code and runs_python:
        source = os.fsencode(program.code)
    request: records.Request = {
        "gpus": options.gpus,
        "launcher": options.launcher or ("ddp" if for_each_card else "none"),
        "command": command,
        "script": script and os.path.realpath(script),
        "script_digest": f"{zlib.crc32(source):x}" if script or source else None,
        "uses_helper": runs_python and bool(_IMPORTS_RIGD_TRAIN.search(source)),
        "accumulate": bool(options.global_batch or (options.accum and sizing["accum"] != 1)),
        "observe": not options.no_observe,
        "fix_sync": options.fix_sync,
        "compress": options.compress,
        "profile": options.profile,
        "wrap": options.wrap,
        "sizing": sizing,
        "params": options.params,
        "micro_ms": options.step_ms,
    }
    if options.fast:
        request["fast"] = True
    if options.keep_gathered is not None:
        if options.keep_gathered and not options.fast:
            raise BadInput("--keep-gathered bounds what --fast keeps.", "Add --fast, or leave it out.")
        request["keep_gathered_bytes"] = options.keep_gathered
    if "detach" in options:
        request |= _for_daemon(options)
        names_engine = any(os.path.basename(word) in CONTAINER_ENGINES for word in command)
        request["may_start_containers"] = options.service or names_engine or not runs_python
        request["source_file"] = source_file and os.path.abspath(source_file)
    interpreter = python if python in command else commands.interpreter(command)
    if interpreter and "detach" in options:
        request.setdefault("python", interpreter)
    return JobArguments(options, request, interpreter)


def _sizing(options: argparse.Namespace) -> "records.Sizing":
    sizing: records.Sizing = {
        "global_batch": options.global_batch,
        "micro_batch": options.micro_batch,
        "max_accum": options.max_accum,
        "efficiency": options.efficiency,
        "accum": parse_accum(options.accum or "auto"),
    }
    if set(sizing.values()) != {None}:
        from rigd.costmodel.batchplan import Sizing

        Sizing(**sizing)  # it refuses what is impossible
    return sizing


def _for_daemon(options: argparse.Namespace) -> "records.Request":
    request: records.Request = {
        "power": options.power,
        "clock_mhz": options.clock,
        **queueargs.request(options),
    }
    if options.interactive and (options.detach or options.json):
        raise BadInput(
            f"-i needs this terminal, so it cannot go with {'-d' if options.detach else '--json'}.",
            "Leave one out.",
        )
    request["kind"] = "service" if options.service else "batch"
    request["preemptible"], request["interactive"] = options.preemptible, options.interactive
    if options.interface and not options.hosts:
        raise BadInput("--interface is for a job on several rigs.", "Add --hosts, or leave it out.")
    if options.tensorboard or options.mlflow:
        request["trackers"] = {
            "socket": os.path.abspath(find_socket(options.socket)),
            "tensorboard": options.tensorboard and os.path.abspath(options.tensorboard),
            "mlflow": options.mlflow,
        }
    if options.hosts or "trackers" in request:
        request["python"] = commands.find_python(options.python)
    return request
