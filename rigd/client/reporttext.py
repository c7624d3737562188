"""A report as lines of text, for `rigctl report` and for the daily notification."""

import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING

from rigd.base import text
from rigd.client import rows

if TYPE_CHECKING:
    from rigd.client import records

WIDTH = 80
LISTED = 8  # The most jobs, faults or reboots that get a line each.
LEAST_GAP_S = 60
MOST_CHARACTERS = 160  # Of one job's outcome or one fault.
_SEVERITIES = (("fail", "failure"), ("warn", "warning"), ("info", "note"))
_OUTCOMES = ("succeeded", "failed", "timed_out", "lost", "cancelled")


def lines(report: "records.ReportAnswer") -> list[str]:
    span_s = report["until_unix_s"] - report["since_unix_s"]
    ends = " to ".join(
        text.past_moment(report[key], with_day=True) for key in ("since_unix_s", "until_unix_s")
    )
    found = [f"{'SIMULATED rig' if report['simulated'] else 'Rig'}, {ends} ({text.period(span_s)})"]
    if (missing_s := span_s - report["recorded_s"]) > report["resolution_s"] + LEAST_GAP_S:
        found.append(
            f"No readings for {text.period(missing_s)} of it, when rigd or the machine was off or asleep."
        )
    parts = _jobs(report), _troubles(report), _cards(report["gpus"]), _budgets(report), _energy(report)
    return [text.printable(line) for part in (found, *parts) for line in part]


def _shorten(words: str) -> str:
    return words if len(words) <= MOST_CHARACTERS else f"{words[: MOST_CHARACTERS - 3]}..."


def _count(counts: dict[str, int], order: Sequence[str]) -> str:
    return ", ".join(f"{counts[state]:,} {state.replace('_', ' ')}" for state in order if counts.get(state))


def _more(count: int, command: str) -> list[str]:
    return [f"  and {count:,} more; see `rigctl {command}`"] if count > 0 else []


def _jobs(report: "records.ReportAnswer") -> Iterator[str]:
    now = _count(report["open_jobs"], ("running", "queued", "held"))
    yield f"Jobs: {_count(report['ended_jobs'], _OUTCOMES) or 'none ended'}.{f' Now {now}.' if now else ''}"
    failures_last = sorted(report["jobs"], key=lambda job: job["state"] in ("failed", "timed_out", "lost"))
    cells = [
        (
            text.past_moment(job["ended_unix_s"] or 0),
            f"job {job['id']}",
            job["name"],
            job["user"],
            _shorten(_outcome(job)),
        )
        for job in sorted(failures_last[-LISTED:], key=lambda job: job["ended_unix_s"] or 0)
    ]
    if cells:
        yield from (f"  {line}" for line in text.table(list(map(text.printable, cells[0])), cells[1:]))
    yield from _more(sum(report["ended_jobs"].values()) - len(cells), "jobs --all")


def _outcome(job: "records.Job") -> str:
    ran = f" after {rows.job_time(job)}" if job["started_unix_s"] else ""
    reason = f": {job['reason']}" if job["reason"] not in (None, job["state"]) else ""
    return f"{job['state'].replace('_', ' ')}{ran}{reason}"


def _troubles(report: "records.ReportAnswer") -> Iterator[str]:
    faults, reboots = report["faults"], report["reboots"]
    count = f"{report['fault_count']:,}" if faults else "none"
    yield f"Faults: {count}. Reboots: {len(reboots) or 'none'}."
    timed = [(each["at_unix_s"], _describe_reboot(each)) for each in reboots[-LISTED:]]
    gravest_last = sorted(faults, key=_gravity)
    timed += [(event["at_unix_s"], event["message"]) for event in gravest_last[-LISTED:]]
    whens = [text.past_moment(at_unix_s) for at_unix_s, _ in sorted(timed)]
    for when, (_, words) in zip(whens, sorted(timed), strict=True):
        yield f"  {when:{max(map(len, whens))}}  {_shorten(words)}"
    since = time.strftime("%FT%H:%M", time.localtime(report["since_unix_s"]))
    yield from _more(report["fault_count"] + len(reboots) - len(timed), f"events --since {since}")
    yield from _findings(report["findings"], {words for _, words in timed})


def _findings(findings: Sequence["records.Finding"], said: Collection[str]) -> Iterator[str]:
    """Counts the findings that still stand, and lists those that the report has not had as faults."""
    if findings:
        severities = Counter[str](each["severity"] for each in findings)
        counts = (text.counted(severities[key], noun) for key, noun in _SEVERITIES if severities[key])
        yield f"Health now: {', '.join(counts)}. `rigctl health` has the advice."
        others = [each["message"] for each in findings if each["message"] not in said]
        yield from (f"  {_shorten(message)}" for message in others[:LISTED])


def _gravity(event: "records.Event") -> bool:
    return event["kind"] == "outage" or bool(event["finding"] and event["finding"]["severity"] == "fail")


def _describe_reboot(reboot: "records.Reboot") -> str:
    how = "a power cut or a crash" if reboot["was_outage"] else "a clean shutdown"
    down = f", {text.period(reboot['down_s'])} after the last reading" if reboot["down_s"] else ""
    return f"Rebooted after {how}{down}."


def _name(card: "records.CardSummary") -> str:
    return card["name"] or card["bus_id"] if card["index"] is None else str(card["index"])


def _cards(cards: Sequence["records.CardSummary"]) -> Iterator[str]:
    if not any(card["throttled_s"] is not None for card in cards):
        return
    name_width = max(len(_name(card)) for card in cards)
    cells = [
        f"{_name(card):>{name_width}}: {text.figure(card['peak_temperature_c'], ' C'):5}" for card in cards
    ]
    title = "Peak temperature by card:"
    if len(line := f"{title} {'  '.join(cells)}".rstrip()) <= WIDTH:
        yield line
    else:
        across = (WIDTH - 1) // (len(cells[0]) + 1)
        yield title
        yield from (f"  {' '.join(cells[at : at + across])}".rstrip() for at in range(0, len(cells), across))
    throttled = [f"card {_name(c)} for {text.period(c['throttled_s'])}" for c in cards if c["throttled_s"]]
    yield f"Throttled: {', '.join(throttled) or 'no card'}."
    if errors := [f"{card['link_errors']:,} on card {_name(card)}" for card in cards if card["link_errors"]]:
        yield f"Link errors: {', '.join(errors)}."


def _budgets(report: "records.ReportAnswer") -> Iterator[str]:
    for kind, budgets in (("Circuit", report["circuits"]), ("Supply", report["psus"])):
        for each in budgets:
            peak_w, budget_w = each["peak_draw_w"], each["budget_w"]
            share = ""
            if peak_w is not None and budget_w > 0:
                share = f" ({peak_w / budget_w:.0%}{', over its budget' if peak_w > budget_w else ''})"
            yield f"{kind} {each['name']}: peak {text.figure(peak_w)} of {budget_w:,.0f} W{share}."


def _energy(report: "records.ReportAnswer") -> Iterator[str]:
    if report["energy_j"] is None or report["wall_energy_j"] is None:
        yield "Energy: not measured."
        return
    cards, wall = (
        f"{each_j / 3.6e6:,.{2 if each_j >= 36e4 else 4}f} kWh"
        for each_j in (report["energy_j"], report["wall_energy_j"])
    )
    cost = (
        ""
        if report["wall_cost"] is None
        else f", costing {text.money(report['wall_cost'], report['currency'])}"
    )
    yield f"Energy: {cards} at the cards; about {wall} at the wall{cost}."
