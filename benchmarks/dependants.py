"""What N jobs that all follow N others cost the daemon, on 28 simulated cards, and how long a cap waits.

.venv/bin/python benchmarks/dependants.py
"""

import threading
import time
from collections.abc import Callable
from pathlib import Path

from racks import Rack, rack
from rigd.sim.hardware import Hardware

SIZES = (100, 1000)
IDLE_S = 10
MANY = 20_000


def cpu_s(rig: Rack, work: Callable[[], object]) -> float:
    def so_far_s() -> float:
        return int(Path(f"/proc/{rig.pid}/schedstat").read_text().split()[0]) / 1e9

    before_s = so_far_s()
    work()
    return so_far_s() - before_s


def costs_s(count: int) -> dict[str, float]:
    with rack() as rig:
        first = rig.submit(["echo", "{n}"], count, hold=True)
        followed, following = (list(range(start, start + count)) for start in (first, first + count))

        def post(action: str, job_ids: list[int]) -> None:
            rig.client.call("POST", f"jobs/{action}", {"ids": job_ids})

        def cancel() -> None:
            post("cancel", followed)
            rig.client.call("GET", f"jobs/{following[-1]}/wait")

        return {
            "submit": cpu_s(rig, lambda: rig.submit(["echo", "{n}"], count, after=followed, hold=True)),
            "release": cpu_s(rig, lambda: post("release", following)),
            f"idle for {IDLE_S} s": cpu_s(rig, lambda: time.sleep(IDLE_S)),
            "cancel": cpu_s(rig, cancel),
        }


def drift_during_a_cancel_s() -> tuple[float, float]:
    with rack() as rig:
        for _ in range(MANY // 1000):
            rig.submit(["echo", "{n}"], 1000, hold=True)
        hardware = Hardware(rig.folder / "state" / "sim")
        body, began, longest_s = {"ids": list(range(1, MANY + 1))}, time.monotonic(), 0.0
        cancelling = threading.Thread(target=rig.client.call, args=("POST", "jobs/cancel", body))
        cancelling.start()
        while cancelling.is_alive():
            hardware.change(hardware.boards[0], limit_w=450)
            raised_at = time.monotonic()
            while hardware.state(hardware.boards[0]).limit_w == 450:
                time.sleep(0.01)
            longest_s = max(longest_s, time.monotonic() - raised_at)
        return time.monotonic() - began, longest_s


def main() -> None:
    few, many = map(costs_s, SIZES)
    for name in few:
        ratio = many[name] / few[name]
        print(f"{name}: {few[name]:.3f} s and {many[name]:.3f} s of the daemon's CPU, {ratio:.1f} x")
    print(
        "Cancelling {:,} jobs took {:.1f} s, and a raised limit stood for {:.1f} s.".format(
            MANY, *drift_during_a_cancel_s()
        )
    )


if __name__ == "__main__":
    main()
