import shlex
from typing import TYPE_CHECKING

from rigd.base import text
from rigd.base.options import Parser
from rigd.cli.common import job_parser, print_json, say
from rigd.cli.verbs._tuning import print_tuning
from rigd.client import Client, rows
from rigd.costmodel import batchplan

if TYPE_CHECKING:
    from rigd.client import records

EXAMPLES = """examples:
  rigctl show 12
  rigctl show 12 --json"""


def build_parser() -> Parser:
    return job_parser("show", "One job in full, with its plan and what it measured.", EXAMPLES)


def main(arguments: list[str]) -> int:
    options = build_parser().parse_args(arguments)
    job: records.JobAnswer = Client(options.socket).call("GET", f"jobs/{options.id}")
    if options.json:
        print_json(job)
        return 0
    cards = (f"{index} ({bus_id})" for index, bus_id in zip(job["gpu_indices"], job["gpus"], strict=True))
    code, change = rows.job_source(job)
    fields = {
        "State": rows.job_state(job),
        "Kind": rows.job_kind(job),
        "Idle for": job["idle_s"] and text.duration(job["idle_s"]),
        "Exit code": job["exit_code"],
        "Reason": job["reason"],
        "Stall": rows.job_remark(job) if rows.job_state(job) == "stalled" else None,
        **rows.job_progress(job),
        "User": job["user"],
        "Command": job["command"] and shlex.join(job["command"]),
        "Folder": job["cwd"],
        "Code": code,
        "Cards": ", ".join(cards) or None,
        "Rigs": ", ".join(job["hosts"]) or None,
        "Compress": job["plan"]["compress"],
        "Transport": "shared host memory" if job["plan"]["host_buffer"] else None,
        "Weights": "gathered in 8 bits" if job["plan"]["rounds_weights"] else None,
        "Gathered": f"{text.size(kept)} on each card" if (kept := job["plan"]["kept_bytes"]) else None,
        "Power": job["power"],
        "Clock": job["clock_mhz"] and f"{job['clock_mhz']} MHz",
        "Share": job["share_bytes"] and f"{text.gib(job['share_bytes'])} of each card",
        "Memory": job["memory_bytes"] and f"{text.gib(job['memory_bytes'])} of the host's",
        "Priority": job["priority"] or None,
        "After": text.numbered("job", job["after"]) if job["after"] else None,
        "At": job["start_at_unix_s"] and text.moment(job["start_at_unix_s"]),
        "On stall": "fail" if job["on_stall"] == "fail" else None,
        "Limit": job["time_limit_s"] and text.duration(job["time_limit_s"]),
        "Attempt": job["attempt"] if job["attempt"] > 1 else None,
        "Retries": f"{job['retries_left']} left" if job["retries_left"] else None,
        "Unit": job["unit"] if job["state"] == "running" else None,
        "Submitted": text.timestamp(job["submitted_unix_s"]),
        "Started": job["started_unix_s"] and text.timestamp(job["started_unix_s"]),
        "Ended": job["ended_unix_s"] and text.timestamp(job["ended_unix_s"]),
        "Run time": rows.job_time(job) if job["started_unix_s"] else None,
        "Energy": rows.job_energy(job),
    }
    say(f"Job {job['id']}: {job['name']}{', on a SIMULATED rig' if job['simulated'] else ''}")
    say(*(f"{label + ':':11}{value}" for label, value in fields.items() if value is not None))
    earlier = (f"Attempt {run['attempt']}: {run['reason'] or 'it succeeded'}." for run in job["earlier"])
    lines = [*filter(None, [change]), *earlier, *job["notes"], *job["plan"]["reasons"]]
    if job["measured"]:
        predicted = batchplan.Plan(efficiency=job["plan"]["efficiency"], step_s=job["plan"]["step_s"])
        lines.append(batchplan.compare(batchplan.Measured(**job["measured"]), predicted))
    if lines := [*lines, *job["advice"], *(f"Warning: {line}" for line in job["warnings"])]:
        say("", *lines)
    if job["stall"]:
        _print_stall(job["stall"])
    if job["tuning"] and job["tuning"]["points"]:
        print()
        print_tuning(job)
    return 0


def _print_stall(stall: "records.Stall") -> None:
    say("", f"It has made no step since {text.timestamp(stall['since_unix_s'])}.")
    alike: dict[str, list[int]] = {}
    for rank, stack in stall["stacks"].items():
        alike.setdefault(stack or "  no stack yet: it is working, or cannot run Python at all", []).append(
            int(rank)
        )
    for stack, ranks in alike.items():
        say(f"{text.numbered('rank', ranks).capitalize()}:", *stack.splitlines())
