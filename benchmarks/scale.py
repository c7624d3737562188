"""Start-up, a scheduling pass and `status`, with a long queue and a long history, on 28 simulated cards.

.venv/bin/python benchmarks/scale.py
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from racks import rack
from rigd.daemon.store.store import Store
from rigd.model.jobs import Caller, Order, Request, Want
from rigd.policy.jobs import records

OWNER = Caller(os.geteuid(), os.getegid(), "owner")
ENV = {f"VARIABLE_{number}": "x" * 50 for number in range(40)}


def fill(state_dir: Path, queued: int, finished: int) -> None:
    """Stores a history and a queue. The first waiting job takes every card, and the rest want 1 to 8."""
    state_dir.mkdir()
    jobs = []
    for job_id in range(1, finished + queued + 2):
        want = Want(count=1 + job_id % 8) if job_id > finished + 1 else Want()
        order = Order(OWNER, Request(launcher="none", command=("/bin/sleep", "9999"), env=ENV), want)
        jobs.append((records.new(job_id, order, time.time()), order))
    with closing(Store(state_dir / "rigd.db")) as store:
        store.add_jobs(jobs)
        ended = [
            replace(job, state="succeeded", exit_code=0, ended_unix_s=time.time())
            for job, _ in jobs[:finished]
        ]
        store.save_jobs((job, None) for job in ended)


def times_ms(call: Callable[[], object], count: int) -> list[float]:
    found = []
    for _ in range(count):
        began = time.perf_counter()
        call()
        found.append((time.perf_counter() - began) * 1000)
        time.sleep(0.037)
    return found


def measure(queued: int, finished: int) -> None:
    with tempfile.TemporaryDirectory(prefix="rigd-scale-") as folder:
        fill(Path(folder, "state"), queued, finished)
        began = time.perf_counter()
        with rack("[jobs]\nkeep_ended = 1000000\n", Path(folder, "state")) as rig:
            start_s = time.perf_counter() - began
            time.sleep(2)
            # A change of priority is answered after one whole pass over the queue.
            last = f"jobs/{finished + queued + 1}/priority"
            pass_ms = times_ms(lambda: rig.client.call("POST", last, {"priority": 0}), 21)
            status_ms = times_ms(lambda: rig.client.call("GET", "status"), 200)
            print(
                f"{queued:,} queued and {finished:,} finished: start-up {start_s:.2f} s, a pass "
                f"{statistics.median(pass_ms):.0f} ms, status {statistics.median(status_ms):.1f} ms "
                f"(slowest {max(status_ms):.0f})",
                flush=True,
            )


if __name__ == "__main__":
    for size in (1, 1_000, 10_000):
        measure(size, 10 * size)
