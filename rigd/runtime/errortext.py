"""Finds the errors in what a job has printed."""

import re
from typing import NamedTuple

TRACEBACK = "Traceback (most recent call last):"
LONGEST_ERROR = 300
LOST_PEER = re.compile(r"gloo/transport/|Connection closed by peer|DistNetworkError|ncclRemoteError")
CUDA_START = re.compile(
    r"CUDA unknown error|CUDA_ERROR_(UNKNOWN|NOT_INITIALIZED|NO_DEVICE|SYSTEM_)|cudaErrorUnknown|cuInit"
    r"|(CUDA|runtime) error.{0,20}unknown error|cudaGetDeviceCount|CUDA (driver )?initiali[sz]ation"
    r"|initiali[sz]e CUDA|No CUDA GPUs|no CUDA-capable|no GPUs found|CUDA is (not |un)available",
    re.IGNORECASE,
)
# These say only that another process has failed, or that a launcher has ended this one.
_SECOND_HAND = re.compile(r"[\w.]*(ChildFailedError|CalledProcessError|SignalException)\b")
# What a program prints as it ends without a Python exception: C++, NCCL's watchdog, argparse and the shells.
_LAST_WORDS = re.compile(
    r"^.*(Watchdog caught collective operation timeout.*)"
    r"|^ *what\(\): +(.+)"
    r"|^([^\s:]+: error: .+|\S+: (?:line )?\d+: .+ not found)$",
    re.MULTILINE,
)
_EXCEPTION = re.compile(r"[A-Za-z_][\w.<>]*(:|$)")
MIXED_LINES = 100  # A traceback's next line comes within this many.
LAST_LINES = 100  # NCCL prints a C++ stack or two after its error.
_TORCHRUN_CAUSE = re.compile(r"Root Cause.*?rank *: (\d+).*?exitcode *: (-?\d+)", re.DOTALL)
_RANK_PREFIX = re.compile(r"^(?:\[\w+\d\]:)?\[rank\d+\]: ?", re.MULTILINE)


class Raised(NamedTuple):
    error: str  # the line that names the exception
    rank: int | None  # None if it is not known


def exceptions(output: str) -> list[Raised]:
    """Finds each traceback's exception. The lines of several ranks may be mixed, each behind a prefix."""
    found = []
    open_prefixes: set[str] = set()
    lines = output.splitlines()
    for place, line in enumerate(lines):
        before, starts, _ = line.partition(TRACEBACK)
        if starts:  # What stands before it may also be a progress bar's last frame, or "Original ".
            is_prefix = any(each.startswith(before) for each in lines[place + 1 : place + MIXED_LINES])
            open_prefixes.add(before if is_prefix else "".join(_RANK_PREFIX.findall(before)))
            continue
        prefix = max((each for each in open_prefixes if line.startswith(each)), key=len, default=None)
        if prefix is not None and _EXCEPTION.match(named := line[len(prefix) :]):
            open_prefixes.remove(prefix)
            following = [each.removeprefix(prefix) for each in lines[place + 1 : place + 6]]
            rank = re.search(r"rank(\d{1,9})", prefix)
            found.append(Raised(_with_message(named, following), int(rank[1]) if rank else None))
    return found


def _with_message(line: str, following: list[str]) -> str:
    """A message that begins with a line break has its words further down."""
    if line.rstrip().endswith(":") and " " not in line.strip():
        line = f"{line.rstrip()} {next((each.strip() for each in following if re.search('[a-z]', each)), '')}"
    return line.strip()[:LONGEST_ERROR]


def is_second_hand(error: str) -> bool:
    return bool(_SECOND_HAND.match(error))


def last_words(output: str) -> str | None:
    lines = _RANK_PREFIX.sub("", "\n".join(output.splitlines()[-LAST_LINES:]))
    found = [match[match.lastindex or 0] for match in _LAST_WORDS.finditer(lines)]
    return found[-1].strip()[:LONGEST_ERROR] if found else None


def torchrun_cause(output: str) -> tuple[int, int] | None:
    """Returns the rank that torchrun has seen fail first, and its return code."""
    found = _TORCHRUN_CAUSE.findall(output)
    return (int(found[-1][0]), int(found[-1][1])) if found else None
