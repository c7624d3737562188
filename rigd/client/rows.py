"""The API's records as cells of text, for rigctl and the dashboard alike."""

import time
from typing import TYPE_CHECKING

from rigd.base import source, text

if TYPE_CHECKING:
    from rigd.client import records


CARD_HEADER = ("GPU", "CARD", "MODEL", "STATE", "LOAD", "MEMORY", "TEMP", "POWER", "LINK", "EXPECTED", "JOB")
JOB_HEADER = (
    "ID",
    "NAME",
    "USER",
    "STATE",
    "GPUS",
    "STARTED",
    "ENDED",
    "TIME",
    "K",
    "STEP",
    "LOSS",
    "LEFT",
    "REASON",
)
# A table has each of these columns only if some job has a value in the column that it goes with.
_OPTIONAL_COLUMNS = {"ENDED": "ENDED", "STEP": "STEP", "LOSS": "STEP", "LEFT": "STEP"}
PROCESS_HEADER = ("PID", "GPUS", "USER", "MEMORY", "JOB OR CONTAINER", "AGE", "COMMAND")
_TOTAL_SOURCES = {
    "tqdm": "its progress bar",
    "epoch": "its first epoch, since Loop was given neither total_steps nor epochs",
}


def title(status: "records.Status") -> str:
    kind = "SIMULATED rig" if status["simulated"] else "Rig"
    return (
        f"{kind}: {text.counted(len(status['gpus']), 'card')}, driver {status['driver_version'] or 'unknown'}"
    )


def _gib(count_bytes: int | None) -> str:
    return text.UNKNOWN if count_bytes is None else f"{count_bytes / 2**30:.1f}"


def card_name(card: "records.Card | records.Placed") -> tuple[str, str]:
    return text.figure(card["index"]), card["name"] or card["bus_id"]


def expected_link(card: "records.Card") -> str:
    return text.link(card["link"]["expected_gen"], card["link"]["expected_width"])


def card_row(card: "records.Card") -> tuple[str, ...]:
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


def whose_entry(past: "records.CardPast", entry: "records.LogbookEntry") -> str:
    if entry["uuid"] == past["uuid"]:
        return "this card"
    return f"{text.model(entry['model'])} {entry['uuid'][:12]}" if entry["uuid"] else "an unknown card"


def cap_missed(card: "records.Card") -> bool:
    if card["uuid"] is None:  # rigd has never reached it
        return card["state"] != "unmanaged"
    return card["cap"]["state"] not in ("held", "none")


def remarks(status: "records.Status") -> list[str]:
    """Returns a line for each card that is out of use, and the rig's warnings."""
    lines = []
    for card in status["gpus"]:
        if card["reason"] or not card["schedulable"]:
            line = (
                f"{card_name(card)[1]} is {card['state']}: {card['reason'] or 'it has schedulable = false'}"
            )
            if card["state"] == "unresponsive" and card["age_s"] is not None:
                line += f"; its figures are {text.duration(card['age_s'])} old"
            lines.append(f"{line}.")
    if status["health"] != "ok":
        lines.append(f"Health: {status['health']}. `rigctl health` has the findings.")
    return [*lines, *status["warnings"]]


def slower_way_gb_per_s(result: "records.LinkResult") -> float:
    return min(result["h2d_gb_per_s"], result["d2h_gb_per_s"])


def sharing(group: "records.Sharing", cards: str) -> str:
    what = f"the uplink to {group['uplink']}" if group["uplink"] else "a bottleneck that sysfs does not show"
    return (
        f"{cards.capitalize()} share {what}: {group['gb_per_s']:.1f} GB/s together, of "
        f"{group['alone_gb_per_s']:.1f} one at a time."
    )


def job_state(job: "records.Job") -> str:
    if job["state"] == "running" and (job["fault"] or job["stepping_aside_for"]):
        return "stopping"
    if job["state"] == "running" and not job["cancelling"] and (job["stall"] or job["measuring"]):
        return "stalled" if job["stall"] else "measuring"
    return "cancelling" if job["cancelling"] else job["state"]


def job_kind(job: "records.Job") -> str | None:
    if job["kind"] == "batch":
        return "interactive" if job["interactive"] else None
    return "preemptible service" if job["preemptible"] else job["kind"]


def job_remark(job: "records.Job") -> str:
    """Returns the job's kind, if it is no plain one, and its reason."""
    reason = job["reason"]
    if job["state"] == "running" and job["stepping_aside_for"]:
        reason = f"stepping aside for job {job['stepping_aside_for']}"
    elif job["state"] == "running" and job["idle_s"]:
        reason = f"its cards have been idle for {text.duration(job['idle_s'])}"
    elif job["state"] == "running" and (stall := job["stall"]):
        reason = stall["summary"] or (
            f"waiting for {text.numbered('rank', stall['culprits'])}" if stall["culprits"] else None
        )
    elif job["state"] == "running" and job["warnings"]:
        reason = job["warnings"][-1].partition(". ")[0].removesuffix(".")
    expected = (
        job["expected_start_unix_s"] if job["expected_start_unix_s"] != job["start_at_unix_s"] else None
    )
    start = f"expected to start {text.moment(expected)}" if expected else None
    return "; ".join(filter(None, (job_kind(job), reason, start)))


def job_step(job: "records.Job") -> str:
    step, total = job["progress"]["step"], job["progress"]["total"]
    return text.UNKNOWN if step is None else f"{step}/{total or '?'}"


def job_loss(job: "records.Job") -> str:
    loss = job["progress"]["loss"]
    return (
        "NaN" if job["progress"]["nan_step"] else text.UNKNOWN if loss is None else f"{loss:#.4g}".rstrip(".")
    )


def job_time_left(job: "records.Job") -> str:
    eta_s = job["progress"]["eta_s"]
    return text.UNKNOWN if eta_s is None else f"{eta_s:.0f} s" if eta_s < 60 else text.duration(eta_s)


def job_progress(job: "records.Job") -> dict[str, str | None]:
    """Returns the progress in words, by label. What does not apply to the job is None."""
    progress, start_unix_s = job["progress"], job["expected_start_unix_s"]
    if progress["step"] is None:
        return {"Starts": f"about {text.moment(start_unix_s)}" if start_unix_s else None}
    source, eta_s = progress["total_source"], progress["eta_s"]
    step = f"{progress['step']:,} of an unknown total"
    if progress["total"] and source:
        step = f"{progress['step']:,} of {progress['total']:,}, going by {_TOTAL_SOURCES.get(source, source)}"
    loss = left = "unknown"
    if (figure := job_loss(job)) != text.UNKNOWN:
        loss = f"{figure} (what the script calls backward on, without accumulation and loss scaling)"
    if eta_s is not None:
        left = f"about {job_time_left(job)}, until {text.moment(time.time() + eta_s)}"
    return {"Step": step, "Loss": loss, "Time left": left if job["state"] == "running" else None}


def job_source(job: "records.Job") -> tuple[str | None, str | None]:
    """Returns the code that the job started with or else was submitted with, and how those two differ."""
    submitted, started = job["source_submitted"], job["source_started"]
    latest = started or submitted
    return source.describe(latest) if latest else None, (
        source.difference(submitted, started) if submitted and started else None
    )


def job_time_s(job: "records.Job") -> float | None:
    if job["run_s"] is not None:
        return job["run_s"]
    started_unix_s = job["started_unix_s"]
    return started_unix_s and max(0, (job["ended_unix_s"] or time.time()) - started_unix_s)


def job_time(job: "records.Job") -> str:
    return text.UNKNOWN if (time_s := job_time_s(job)) is None else text.duration(time_s)


def job_energy(job: "records.Job") -> str | None:
    if job["energy_j"] is None:
        return None
    amount = text.energy(job["energy_j"])
    if not job["energy_complete"]:
        amount = f"at least {amount}"
    return (
        amount if job["cost"] is None else f"{amount}, which costs {text.money(job['cost'], job['currency'])}"
    )


def moment(unix_s: float | None) -> str:
    return text.UNKNOWN if unix_s is None else text.past_moment(unix_s)


def job_row(job: "records.Job") -> tuple[str, ...]:
    accum = job["plan"]["accum"]
    return (
        str(job["id"]),
        job["name"],
        job["user"],
        job_state(job),
        text.ranges(job["gpu_indices"]) if job["gpu_indices"] else text.UNKNOWN,
        moment(job["started_unix_s"]),
        moment(job["ended_unix_s"]),
        job_time(job),
        text.UNKNOWN if accum is None else f"{accum:.4g}",
        job_step(job),
        job_loss(job),
        job_time_left(job),
        job_remark(job),
    )


def without_empty_columns(cells: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Returns the header and the rows of a table of jobs."""
    columns = dict(zip(JOB_HEADER, zip(JOB_HEADER, *cells, strict=True), strict=True))
    empty = [
        name for name, key in _OPTIONAL_COLUMNS.items() if columns[key].count(text.UNKNOWN) == len(cells)
    ]
    return list(zip(*(column for name, column in columns.items() if name not in empty), strict=True))


def job_table(cells: list[tuple[str, ...]], priorities: list[int], simulated: bool) -> list[str]:
    if not cells:
        return ["No jobs yet. Start one with `rigctl run train.py --gpus all`."]
    table = without_empty_columns(cells)
    if any(priorities):
        column = ("PRIORITY", *map(str, priorities))
        table = [(*row[:-1], cell, row[-1]) for row, cell in zip(table, column, strict=True)]
    lines = text.table(table[0], table[1:])
    return ["SIMULATED rig", *lines] if simulated else lines


def process_owner(process: "records.GpuProcess") -> str:
    job = process["job"] and f"job {process['job']} ({process['job_name']})"
    return job or process["container"] or ("graphics" if process["is_graphics"] else text.UNKNOWN)


def process_command(process: "records.GpuProcess") -> str:
    return process["command"] or f"[{process['name'] or 'not visible to rigd'}]"


def process_row(process: "records.GpuProcess") -> tuple[str, ...]:
    used_bytes, age_s = process["memory_used_bytes"], process["age_s"]
    return (
        str(process["pid"]),
        text.ranges(process["gpu_indices"]) or text.UNKNOWN,
        process["user"] or text.UNKNOWN,
        text.UNKNOWN if used_bytes is None else text.gib(used_bytes),
        process_owner(process),
        text.UNKNOWN if age_s is None else text.period(age_s),
        process_command(process),
    )


def host_buffer(run: "records.Allreduce") -> list[str]:
    """Describes the all-reduce through shared host memory, if it was tried."""
    if rate := run["host_busbw_gb_per_s"]:
        ratio = rate / run["busbw_gb_per_s"]
        return [
            f"Through shared host memory: {rate:.2f} GB/s, {ratio:.1f} x NCCL's. --fast takes the faster."
        ]
    return [f"Shared host memory cannot be used, since {run['host_problem']}."] if run["host_problem"] else []
