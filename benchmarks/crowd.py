"""50 clients at once, beside a job that prints 1 GB and a tool that keeps changing a cap.

The 28 cards are simulated.

.venv/bin/python benchmarks/crowd.py
"""

import itertools
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from racks import CARDS, Rack, rack
from rigd.sim.hardware import Hardware

CLIENTS = 50
LINES, LINE_BYTES = 10_000_000, 100
PRINTER = f"""import sys
for start in range(0, {LINES}, 1000):
    sys.stdout.write("".join(f"{{n:>{LINE_BYTES - 1}}}\\n" for n in range(start, start + 1000)))"""
AT_LEAST_S = 30


def client(rig: Rack, number: int, until: "list[float]") -> tuple[list[float], int]:
    """Asks for the status twice a second, and now and then runs a job. Returns its times and job count."""
    times_s, jobs = [], 0
    time.sleep(number / CLIENTS / 2)
    for turn in itertools.count(number):
        began = time.perf_counter()
        cards = rig.client.call("GET", "status")["gpus"]
        times_s.append(time.perf_counter() - began)
        assert [card["index"] for card in cards] == list(range(CARDS))
        if turn % CLIENTS == 0:
            word = f"client {number}, turn {turn}"
            job_id = rig.submit(["echo", word])
            assert rig.client.call("GET", f"jobs/{job_id}/wait")["state"] == "succeeded"
            assert b"".join(rig.client.stream(f"jobs/{job_id}/log")).decode() == f"{word}\n"
            jobs += 1
        if time.monotonic() > until[0]:
            break
        time.sleep(0.5)
    return times_s, jobs


def undo_s(hardware: Hardware) -> float:
    board, began = hardware.boards[-1], time.monotonic()
    hardware.change(board, limit_w=450)
    while hardware.state(board).limit_w > 240:
        time.sleep(0.02)
    return time.monotonic() - began


def main() -> None:
    with rack() as rig, ThreadPoolExecutor(CLIENTS) as pool:
        daemon, hardware, until = (
            psutil.Process(rig.pid),
            Hardware(rig.folder / "state" / "sim"),
            [float("inf")],
        )
        before, began = (daemon.num_fds(), len(daemon.children(recursive=True))), time.monotonic()
        printer = rig.submit([sys.executable, "-c", PRINTER])
        clients = [pool.submit(client, rig, number, until) for number in range(CLIENTS)]
        undos_s = []
        while (job := rig.client.call("GET", f"jobs/{printer}"))[
            "exit_code"
        ] is None or time.monotonic() < began + AT_LEAST_S:
            undos_s.append(undo_s(hardware))
            time.sleep(1.3)
        until[0] = 0
        results = [each.result() for each in clients]
        log = b"".join(rig.client.stream(f"jobs/{printer}/log"))
        assert job["exit_code"] == 0 and (log.split()[0], log.split()[-1]) == (b"0", b"%d" % (LINES - 1))
        time.sleep(2)
        times_ms = [each * 1000 for times_s, _ in results for each in times_s]
        print(
            f"1 GB took {job['ended_unix_s'] - job['started_unix_s']:.0f} s; "
            f"{len(log) / 1e6:.0f} MB of it is kept"
        )
        print(f"{len(times_ms):,} answers to status and {sum(jobs for _, jobs in results)} jobs, all right")
        print(f"status: median {statistics.median(times_ms):.0f} ms, slowest {max(times_ms):.0f} ms")
        print(f"{len(undos_s)} changed caps were undone, the slowest in {max(undos_s):.1f} s")
        after = daemon.num_fds(), len(daemon.children(recursive=True))
        print(f"The daemon's descriptors and children: {before} before, {after} after")


if __name__ == "__main__":
    main()
