"""Everyday commands on 28 simulated cards, beside gpustat, nvitop, pueue and gflow.

.venv/bin/pip install -e '.[peers]'    # and pueue on PATH
.venv/bin/python benchmarks/speed.py
"""

import statistics
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

import peers
from racks import BIN, Rack, rack
from rigd.daemon.loop import REST_S

RUNS = 21
QUEUED = 1000
IDLE_S = 30

Call = tuple[Sequence[object], Mapping[str, str]]


def call(words: Sequence[object], env: Mapping[str, str], cwd: Path | None = None) -> None:
    subprocess.run(
        list(map(str, words)),
        env=env,
        cwd=cwd,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        check=True,
    )


def report(what: str, times_s: Mapping[str, list[float]]) -> None:
    medians = (f"{name} {statistics.median(each) * 1000:.0f} ms" for name, each in times_s.items())
    print(f"{what}: {', '.join(medians)}", flush=True)


def race(what: str, calls: Mapping[str, Call]) -> None:
    """Times the commands in turns, so that all meet the same disturbances."""
    times_s: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(RUNS):
        for name, each in calls.items():
            began = time.perf_counter()
            call(*each)
            times_s[name].append(time.perf_counter() - began)
    report(what, times_s)


def race_to_start(folder: Path, submitters: Mapping[str, Call]) -> None:
    """Times each tool from submission to the start of the job, which itself notes when it ran."""
    stamp, script = folder / "stamp", folder / "job"
    script.write_text(f"#!/bin/sh\ndate +%s.%N > {stamp}.new && mv {stamp}.new {stamp}\n")
    script.chmod(0o755)
    times_s: dict[str, list[float]] = {name: [] for name in submitters}
    for _ in range(RUNS):
        for name, (words, env) in submitters.items():
            began = time.time()
            call([*words, script], env, folder)
            while not stamp.exists():
                time.sleep(0.02)
            times_s[name].append(float(stamp.read_text()) - began)
            stamp.unlink()
            time.sleep(0.43)  # This keeps out of step with every daemon's own loop.
    report("From submission to the command running", times_s)


def idle(rig: Rack) -> None:
    daemon = psutil.Process(rig.pid)
    both = {"daemon": daemon, "NVML worker": daemon.children()[0]}
    time.sleep(REST_S + 1)
    before_s = {name: sum(each.cpu_times()[:2]) for name, each in both.items()}
    time.sleep(IDLE_S)
    for name, each in both.items():
        share = (sum(each.cpu_times()[:2]) - before_s[name]) / IDLE_S
        print(f"Idle, the {name}: {share:.1%} of a core, {each.memory_info().rss / 1e6:.0f} MB", flush=True)


def main() -> None:
    with rack() as rig:
        idle(rig)
        with peers.pueue(rig.folder) as pueue, peers.gflow(rig.folder) as gflow:
            rigctl = BIN / "rigctl"
            submitters: dict[str, Call] = {
                "rigd": ([rigctl, "run", "-d", "--launcher", "none", "--"], rig.env),
                "pueue": (["pueue", "add", "--"], pueue),
                "gflow": (["gbatch"], gflow),
            }
            race_to_start(rig.folder, submitters)
            rig.submit(["sleep", "9999"], gpus="all")
            rig.submit(["echo", "{n}"], QUEUED)
            call(["pueue", "clean"], pueue)
            call(["pueue", "pause"], pueue)
            for number in range(QUEUED):
                call(["pueue", "add", "echo", number], pueue)
            viewers: dict[str, Call] = {
                "rigctl status": ([rigctl, "status"], rig.env),
                "gpustat": (rig.peer("gpustat"), rig.env),
                "nvitop -1": (rig.peer("nvitop", "-1"), rig.env),
                "Python alone": ([BIN / "python", "-c", "pass"], rig.env),
            }
            race("The cards", viewers)
            race(
                "The queue",
                {"rigctl jobs": ([rigctl, "jobs"], rig.env), "pueue": (["pueue", "status"], pueue)},
            )


if __name__ == "__main__":
    main()
