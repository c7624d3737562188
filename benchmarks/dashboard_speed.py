"""Times `rigctl top` on a pseudo-terminal, with 28 busy simulated cards and 1,000 jobs, beside nvitop.

.venv/bin/pip install -e '.[peers]'
.venv/bin/python benchmarks/dashboard_speed.py [--minutes 5]
"""

import argparse
import statistics
import sys
import time
from collections.abc import Sequence

import psutil

from racks import BIN, CARDS, Rack, rack
from support.terminal import Terminal

JOBS = 1000
STARTS = 5
STEADY_S = 15
DOWN, UP, END, HOME = "\x1b[B", "\x1b[A", "\x1b[F", "\x1b[H"
# Each key with text that is drawn only in answer to it.
PAGES = {
    "Card": ("2", "Throttle"),
    "Topology": ("3", "EXPECTED"),
    "Power": ("4", "Budgets"),
    "Jobs": ("5", "REASON"),
    "Health": ("6", "Events"),
    "Procs": ("7", "COMMAND"),
    "Overview": ("1", "Circuits"),
}
ON_JOBS = ((END, "Job 1000:"), (UP, "Job 999:"), (HOME, "Job 1:"), (DOWN, "Job 2:"), ("s", "▲"), ("S", "▼"))
ELSEWHERE = (("?", "Symbols"), ("?", "Circuits"), ("d", "Drain card"), ("\t\t\r", "Circuits"))


def first_screen_s(command: Sequence[object], rig: Rack, last_words: str, rows: int) -> float:
    times_s = []
    for _ in range(STARTS):
        began = time.perf_counter()
        with Terminal(command, rig.env, (120, rows)) as terminal:
            terminal.wait_for(last_words)
            times_s.append(time.perf_counter() - began)
    return statistics.median(times_s)


def answer_ms(terminal: Terminal, key: str, words: str) -> float:
    terminal.watch(0.37)  # This keeps the keys out of step with the refresh.
    began = time.perf_counter()
    terminal.type(key)
    terminal.wait_for(words)
    return (time.perf_counter() - began) * 1000


def core_percent(terminal: Terminal) -> float:
    terminal.watch(2)
    process = psutil.Process(terminal.process.pid)
    process.cpu_percent()
    terminal.watch(STEADY_S)
    return process.cpu_percent()


def memory_mb(terminal: Terminal) -> float:
    return psutil.Process(terminal.process.pid).memory_info().rss / 1e6


def report(what: str, times_ms: Sequence[float]) -> None:
    print(f"{what}: median {statistics.median(times_ms):.0f} ms, slowest {max(times_ms):.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=5, help="of turning pages, to watch the memory")
    minutes = parser.parse_args().minutes
    with rack() as rig:
        rig.submit([sys.executable, "-m", "rigd.sim.fake_job", "{n}"], 7, gpus=str(CARDS // 7))
        rig.submit(["echo", "{n}"], JOBS - 7)
        time.sleep(5)
        top, nvitop = [BIN / "rigctl", "top"], rig.peer("nvitop")
        print(f"First full screen: {first_screen_s(top, rig, 'wall-3', 40):.2f} s")
        print(f"  nvitop, at 80 rows: {first_screen_s(nvitop, rig, 'Processes', 80):.2f} s")
        with Terminal(nvitop, rig.env, (120, 80)) as terminal:
            print(f"  nvitop: {core_percent(terminal):.1f}% of a core, {memory_mb(terminal):.0f} MB")
        with Terminal(top, rig.env) as terminal:
            terminal.wait_for("wall-3")
            terminal.watch(2)
            report("A page, the first time", [answer_ms(terminal, *page) for page in PAGES.values()])
            report("A page, again", [answer_ms(terminal, *page) for page in [*PAGES.values()] * 3])
            report("Dialogs", [answer_ms(terminal, *key) for key in ELSEWHERE * 3])
            answer_ms(terminal, *PAGES["Jobs"])
            report("Keys in 1,000 jobs", [answer_ms(terminal, *key) for key in ON_JOBS[:4] * 3 + ON_JOBS[4:]])
            for title, (key, _) in PAGES.items():
                terminal.type(key)
                print(f"{title}: {core_percent(terminal):.1f}% of a core", flush=True)
            sizes_mb = [memory_mb(terminal)]
            for _ in range(minutes):
                for key, _ in [*PAGES.values()] * 5:
                    terminal.type(key + DOWN)
                    terminal.watch(2)
                sizes_mb.append(memory_mb(terminal))
            print("MB, minute by minute:", ", ".join(f"{size_mb:.1f}" for size_mb in sizes_mb))


if __name__ == "__main__":
    main()
