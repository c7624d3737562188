"""The API's records as cells of text, for rigctl and the dashboard alike."""

import time
from typing import Any

from rigd.base import text

Record = dict[str, Any]

CARD_HEADER = ("GPU", "CARD", "MODEL", "STATE", "LOAD", "MEMORY", "TEMP", "POWER", "LINK", "EXPECTED", "JOB")
JOB_HEADER = ("ID", "NAME", "USER", "STATE", "GPUS", "TIME", "K", "REASON")


def title(status: Record) -> str:
    kind = "SIMULATED rig" if status["simulated"] else "Rig"
    return (
        f"{kind}: {text.counted(len(status['gpus']), 'card')}, driver {status['driver_version'] or 'unknown'}"
    )


def _gib(count_bytes: int | None) -> str:
    return text.UNKNOWN if count_bytes is None else f"{count_bytes / 2**30:.1f}"


def card_name(card: Record) -> tuple[str, str]:
    return text.figure(card["index"]), card["name"] or card["bus_id"]


def expected_link(card: Record) -> str:
    return text.link(card["link"]["expected_gen"], card["link"]["expected_width"])


def card_row(card: Record) -> tuple[str, ...]:
    link = card["link"]
    return (
        *card_name(card),
        text.model(card["model"]),
        card["state"],
        text.figure(card["utilization_percent"], "%"),
        f"{_gib(card['memory_used_bytes'])}/{_gib(card['memory_total_bytes'])} GiB",
        text.figure(card["temperature_c"], " C"),
        f"{text.figure(card['power_w'])}/{text.figure(card['limit_w'])} W",
        text.link(link["gen"], link["width"]),
        expected_link(card),
        text.ranges(card["job_ids"]) or ("probe" if card["probe"] == "running" else text.UNKNOWN),
    )


def cap_missed(card: Record) -> bool:
    if card["uuid"] is None:  # rigd has never reached it
        return bool(card["state"] != "unmanaged")
    return card["cap"]["state"] not in ("held", "none")


def remarks(status: Record) -> list[str]:
    """Why cards are out of use, and the rig's warnings."""
    lines = []
    for card in status["gpus"]:
        if card["reason"] or not card["schedulable"]:
            line = (
                f"{card_name(card)[1]} is {card['state']}: {card['reason'] or 'it has schedulable = false'}"
            )
            stale = card["state"] == "unresponsive" and card["age_s"] is not None
            lines.append(line + (f"; its figures are {text.duration(card['age_s'])} old." if stale else "."))
    if status["health"] != "ok":
        lines.append(f"Health: {status['health']}. `rigctl health` has the findings.")
    return [*lines, *status["warnings"]]


def sharing(group: Record, cards: str) -> str:
    what = f"the uplink to {group['uplink']}" if group["uplink"] else "a bottleneck that sysfs does not show"
    return (
        f"{cards.capitalize()} share {what}: {group['gb_per_s']:.1f} GB/s together, of "
        f"{group['alone_gb_per_s']:.1f} one at a time."
    )


def job_state(job: Record) -> str:
    if job["state"] == "running" and job["fault"]:
        return "stopping"
    if job["state"] == "running" and not job["cancelling"] and (job["stall"] or job["measuring"]):
        return "stalled" if job["stall"] else "measuring"
    return "cancelling" if job["cancelling"] else str(job["state"])


def job_time_s(job: Record) -> float | None:
    started_unix_s: float | None = job["started_unix_s"]
    return started_unix_s and max(0, (job["ended_unix_s"] or time.time()) - started_unix_s)


def job_time(job: Record) -> str:
    return text.UNKNOWN if (time_s := job_time_s(job)) is None else text.duration(time_s)


def job_energy(job: Record) -> str | None:
    if job["energy_j"] is None:
        return None
    amount = f"{'at least ' * (not job['energy_complete'])}{text.energy(job['energy_j'])}"
    return (
        amount if job["cost"] is None else f"{amount}, which costs {text.money(job['cost'], job['currency'])}"
    )


def job_row(job: Record) -> tuple[str, ...]:
    accum = job["plan"]["accum"]
    return (
        str(job["id"]),
        job["name"],
        job["user"],
        job_state(job),
        text.ranges(job["gpu_indices"]) if job["gpu_indices"] else text.UNKNOWN,
        job_time(job),
        text.UNKNOWN if accum is None else f"{accum:.4g}",
        job["reason"] or "",
    )


def job_table(cells: list[tuple[str, ...]], priorities: list[int], simulated: bool) -> list[str]:
    if not cells:
        return ["No jobs yet. Start one with `rigctl run train.py --gpus all`."]
    table = [JOB_HEADER, *cells]
    if any(priorities):
        column = ("PRIORITY", *map(str, priorities))
        table = [(*row[:-1], cell, row[-1]) for row, cell in zip(table, column, strict=True)]
    return ["SIMULATED rig"] * simulated + text.table(table[0], table[1:])
