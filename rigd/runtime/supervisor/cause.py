"""Says why a job has failed, in terms of its first failed rank, whatever launcher stands above that."""

import json
import signal
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from rigd.base import text
from rigd.runtime import errortext, jobfiles
from rigd.runtime.supervisor.rank import RankProcess

RECENT_S = 90  # torchrun gives the other ranks 30 s to end, and a script may upload its logs after that.
READ_BYTES = 2**18


class Cause(NamedTuple):
    exit_code: int
    reason: str
    error: str | None  # from the job's output
    rank: int | None  # the rank that has failed, if that is known


def of_rank(first: RankProcess, ranks: Sequence[RankProcess], limit_bytes: int | None) -> Cause:
    """Describes the failure of a rank that rigd has started itself."""
    code, printed = first.process.returncode, first.output.tail
    who = f"rank {first.number}" if first.output.has_peers else "the command"
    reason = f"{who} {_how_it_ended(code, limit_bytes)}"
    quitter = next((rank for rank in ranks if rank.process.returncode == 0), None)
    if quitter and first.output.lost_peer():
        return Cause(
            _exit_code(code), f"{reason} after rank {quitter.number} had ended early", None, first.number
        )
    raised = errortext.exceptions(printed) if code > 0 else []
    error = raised[-1].error if raised else _last_words(printed, code)
    return Cause(_exit_code(code), reason, error, first.number)


def of_command(command: RankProcess, now: float, limit_bytes: int | None) -> Cause:
    """Describes the failure of a command that was started once, and may have started ranks of its own.

    It tries the evidence from the best to the worst: a rank's record of its own exception, a fatal signal, a
    traceback in the output, a last error line, and a rank's complaint that it has lost a peer.
    """
    printed, uncaught = command.output.tail, _first_uncaught(now)
    code, rank = command.process.returncode, None
    raised = errortext.exceptions(printed) if code > 0 else []
    if raised and errortext.is_second_hand(raised[-1].error) and (seen := errortext.torchrun_cause(printed)):
        rank, code = seen
    how = f"{'the command' if rank is None else f'rank {rank}'} {_how_it_ended(code, limit_bytes)}"

    def cause(error: str | None, its_rank: int | None = None) -> Cause:
        exit_code = _exit_code(command.process.returncode)
        if its_rank is None:
            return Cause(exit_code, how, error, rank)
        return Cause(exit_code, f"rank {its_rank} failed", error, its_rank)

    if uncaught and not errortext.LOST_PEER.search(uncaught.error):
        return cause(*uncaught)
    if code < 0 and code != -signal.SIGABRT:  # A rank also aborts when its peer has gone.
        return cause(None)
    first_hand = [each for each in (uncaught, *raised) if each and not errortext.is_second_hand(each.error)]
    if own := [each for each in first_hand if not errortext.LOST_PEER.search(each.error)]:
        return cause(*own[-1])
    has_quit = rank is not None and code > 0 and all(each.rank != rank for each in first_hand)  # sys.exit(1)
    if (last_words := _last_words(printed, code)) or has_quit:
        return cause(last_words)
    if first_hand:
        return cause(*first_hand[0])
    return cause(raised[-1].error if raised and rank is None else None)  # It at least names what has failed.


def _exit_code(return_code: int) -> int:
    return return_code if return_code > 0 else 128 - return_code


def _last_words(printed: str, return_code: int) -> str | None:
    """A process that another signal has ended has had no say."""
    return errortext.last_words(printed) if return_code > 0 or return_code == -signal.SIGABRT else None


def _first_uncaught(now: float) -> errortext.Raised | None:
    """Returns the earliest exception of a rank that ran beside the process that failed last."""
    records = [each for each in _read_uncaught() if now - each["failed_monotonic_s"] < RECENT_S]
    beside = (
        errortext.Raised(each["error"], each["rank"])
        for each in records
        if each["rank"] is not None
        and each["failed_monotonic_s"] >= records[-1]["started_monotonic_s"]
        and not errortext.is_second_hand(each["error"])
    )
    return min(beside, key=lambda each: bool(errortext.LOST_PEER.search(each.error)), default=None)


def _read_uncaught() -> list[jobfiles.Uncaught]:
    records = []
    with suppress(OSError), open(jobfiles.UNCAUGHT, "rb") as file:
        for line in file.read()[-READ_BYTES:].splitlines():
            with suppress(ValueError, TypeError, KeyError):  # The first line may be cut, or the last one.
                given = json.loads(line)
                records.append(
                    jobfiles.Uncaught(
                        rank=None if given["rank"] is None else int(given["rank"]),
                        started_monotonic_s=float(given["started_monotonic_s"]),
                        failed_monotonic_s=float(given["failed_monotonic_s"]),
                        error=str(given["error"])[: errortext.LONGEST_ERROR],
                    )
                )
    return records


def _how_it_ended(code: int, limit_bytes: int | None) -> str:
    if code >= 0:
        return f"exited with code {code}"
    if code == -signal.SIGKILL:
        guess = f"for its --mem of {text.gib(limit_bytes)}" if limit_bytes else "the host ran out of memory"
        return f"was killed by SIGKILL (perhaps {guess})"
    with suppress(ValueError):
        return f"was killed by {signal.Signals(-code).name}"
    return f"was killed by signal {-code}"
