"""Kills the daemon at random moments, among users and faults of its host, and audits every job.

The cards are simulated; the daemon, its database, the supervisors and the jobs are real.
"""

import os
import random
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from support import forked
from support.kill_faults import Faults, running
from support.kill_users import SERVICE, SWEPT, Sent, Users

SUBMITTERS = 3
FAULT_SHARE = 0.2
STUCK_AFTER_KILLS = 60  # A stuck job would block the queue, and leave the later kills nothing to harm.
WRONG_DATES_S = (-3600, 5 * 365 * 86_400, -20 * 365 * 86_400)
CONFIG = """
[power]
limit = 240
[bench]
auto = false
[jobs]
keep_ended = {keep_ended}
keep_days = 1
log_limit_mib = 1
"""


def audit(sent: Sequence[Sent], jobs: Sequence[dict[str, Any]], ledger: str) -> list[str]:
    marks, by_id = Counter(ledger.splitlines()), {job["id"]: job for job in jobs}
    names = Counter(job["name"] for job in jobs)
    faults = [f"doubled: {each.name} is {names[each.name]} jobs" for each in sent if names[each.name] > 1]
    faults += (
        f"doubled: {mark}"
        for mark, count in marks.items()
        if mark.startswith("service") and (count > 1 or "clash" in mark)
    )
    for each in sent:
        job = by_id.get(each.job_id)
        starts, ends = marks[f"{each.name} start"], marks[f"{each.name} end"]
        if job is None and each.cancel_answer and not starts:
            continue  # It never ran, and the sweeps have pushed it out.
        if job is None or job["name"] != each.name or job["state"] == "lost":
            faults.append(f"lost: {each}")
        elif starts > 1 or marks[f"{each.name} clash"]:
            faults.append(f"doubled: {each} started {starts} times, or shared a card")
        elif job["state"] == "cancelled":
            if not each.cancel_answer or job["exit_code"] != 130 or (starts and not job["started_unix_s"]):
                faults.append(f"misreported: {each} is cancelled, and started {starts} times")
        else:
            state = "failed" if each.exit_code else "succeeded"
            as_told = (job["state"], job["exit_code"], starts, ends) == (state, each.exit_code, 1, 1)
            if not as_told or each.cancel_answer == "cancelled":
                faults.append(f"misreported: {each} is {job['state']}: {job['reason']}, with {ends} ends")
    return faults


def trial(kills: int, seed: int, folder: Path) -> tuple[Counter[str], list[str]]:
    # That is room for all the jobs that run, but not for the sweeps that are cancelled.
    (folder / "rigd.toml").write_text(CONFIG.format(keep_ended=4 * kills + 2 * SWEPT))
    options = ["--sim", "demo", "--config", "rigd.toml", "--state-dir", "state", "--socket", "sock"]
    pick, host = random.Random(seed), Faults(folder)
    users, outlived = Users(folder, host), Counter[int]()
    counts, daemon = users.counts, forked.Daemon(options, folder, os.environ, folder / "rigd.log")
    mishaps = (*host.all(), users.interrupt_a_submission)
    others = (
        users.use_shells,
        users.read_attached,
        users.come_through_other_shells,
        users.retry_chains,
        users.cancel_sweeps,
        users.stop_supervisors,
        users.start_at_times,
        users.stall_once,
    )
    try:
        service = users.submit("service", ["sh", "-c", SERVICE], kind="service", preemptible=True)["id"]
        with ThreadPoolExecutor(SUBMITTERS + len(others)) as pool:
            busy = [pool.submit(users.feed, seed * SUBMITTERS + each) for each in range(SUBMITTERS)]
            busy += map(pool.submit, others)
            try:
                for _ in range(kills):
                    with host.undo:
                        if pick.random() < 0.8:  # Otherwise the kill most often comes while it starts.
                            users.call("GET", "status")
                            if pick.random() < FAULT_SHARE:
                                (fault := pick.choice(mishaps))(psutil.Process(daemon.pid))
                                counts[f"times: {fault.__name__.replace('_', ' ')}"] += 1
                        time.sleep(pick.uniform(0, 0.5))
                        daemon.kill()
                        if daemon.wait(30) != -9:
                            raise RuntimeError(
                                f"rigd ended by itself: {(folder / 'rigd.log').read_text()[-2000:]}"
                            )
                    outlived.update(job_ids := running(folder))
                    counts["jobs running at a kill"] += len(job_ids)
                    date_moved_s = pick.choice(WRONG_DATES_S) if pick.random() < 0.05 else 0
                    counts["times: set a wrong date"] += bool(date_moved_s)
                    users.has_later_date = date_moved_s > 0
                    counts["daemons with a later date"] += users.has_later_date
                    daemon = forked.Daemon(options, folder, os.environ, folder / "rigd.log", date_moved_s)
                    for each in busy:
                        if each.done():
                            each.result()
            finally:
                users.stop.set()
        for each in busy:
            each.result()
        served = users.call("POST", f"jobs/{service}/cancel")
        counts["starts of the service"] = served["attempt"]
        for job in users.call("GET", "jobs", ended=0)["jobs"]:
            users.ended(job["id"])
        jobs = users.call("GET", "jobs")["jobs"]
    finally:
        daemon.kill()
        daemon.wait(30)
    log = (folder / "rigd.log").read_text()
    counts["launches cut short, and queued again"] = log.count("cut short")
    counts.update(f"jobs {job['state']}" for job in jobs)
    counts["jobs pruned"] = max(job["id"] for job in jobs) - len(jobs)
    faults = audit(users.sent, jobs, (folder / "ledger").read_text()) + users.faults
    faults += (
        f"misreported: job {job['id']} was interrupted, and is {job['state']}"
        for job in jobs
        if job["name"] in users.interrupted and job["state"] != "cancelled"
    )
    if not (served["cancelling"] or served["reason"].startswith("cancelled before")):
        faults.append(f"lost: the service had ended, as {served['state']}: {served['reason']}")
    del outlived[service]
    faults += (
        f"stuck: job {each} ran through {n} kills" for each, n in outlived.items() if n > STUCK_AFTER_KILLS
    )
    if "Traceback" in log:
        faults.append("the daemon logged a traceback")
    return counts, faults
