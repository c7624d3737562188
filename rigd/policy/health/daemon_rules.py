"""Findings on rigd itself: its configuration, its state and its loop."""

from collections.abc import Mapping, Sequence

from rigd.base import text
from rigd.errors import RigError
from rigd.model.health import Finding

CHECKS = ("config", "state", "rigd", "notify")
MOST_ROWS_NAMED = 5


def _caps(known: bool) -> str:
    return "The last good caps and budgets hold" if known else "Every card is held at its lowest limit"


def bad_config(error: RigError, at_start: bool, caps_known: bool) -> Finding:
    if at_start:
        advice = f"{error.advice} rigd reads the file again once it is saved."
        return Finding("config", "fail", (), error.cause, advice, f"{_caps(caps_known)}, and no job starts.")
    advice = f"{error.advice} Then run `sudo rigctl reload`."
    cost = "The earlier configuration stays in force. After a restart, no job would start."
    return Finding("config", "warn", (), error.cause, advice, cost)


def unusable_state(error: RigError, caps_known: bool) -> Finding:
    cost = f"{_caps(caps_known)}. No job starts or is listed, and those that run go on."
    return Finding("state", "fail", (), error.cause, f"{error.advice} rigd then goes on by itself.", cost)


def failed_writes(troubles: Mapping[str, str]) -> Finding:
    """Returns the finding for state that could not be stored. `troubles` maps each item to the cause."""
    why = next(iter(troubles.values()))
    advice = (
        "Free space in its state folder, or end the program that has its database locked. If it is neither, "
        "restart rigd."
    )
    if "malformed" in why:
        advice = "Its database is damaged. Stop rigd, and copy a backup over rigd.db or move rigd.db* aside."
    return Finding(
        "state",
        "fail",
        (),
        f"rigd cannot store {', '.join(troubles)}: {why}.",
        advice,
        "The caps hold and running jobs go on. A job starts only if its start can be stored.",
    )


def unreadable_rows(rows: Sequence[str]) -> Finding:
    more = f" and {len(rows) - MOST_ROWS_NAMED} more" if len(rows) > MOST_ROWS_NAMED else ""
    return Finding(
        "state",
        "warn",
        (),
        f"rigd cannot read {', '.join(rows[:MOST_ROWS_NAMED])}{more} in its database.",
        "Submit such a job anew. A record starts afresh, so check which cards should be drained.",
        "Such a job counts as lost. All else goes on.",
    )


def failed_delivery(program: str, waiting: int, why: str) -> Finding:
    return Finding(
        "notify",
        "warn",
        (),
        f"{text.counted(waiting or 1, 'notification')} through {program} failed: {why.removesuffix('.')}.",
        "Fix the [[notify]] command or the network, and run `rigctl notify test`.",
        "rigd keeps its alerts, and tries each again until it is delivered.",
    )


def failed_phase(doing: str, error: str) -> Finding:
    advice = "This is a fault in rigd. Please report it, with the traceback in its log."
    return Finding("rigd", "fail", (), f"rigd fails at {doing}: {error}.", advice, "All else goes on.")
