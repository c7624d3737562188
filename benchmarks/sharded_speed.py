"""An unedited FSDP2 script under torchrun and under rigd, where its traffic takes ten times its compute.

    .venv/bin/python benchmarks/sharded_speed.py [--seeds 0,1,2] [CASE ...]

Two ranks train for real on the CPU, over gloo, and take turns as in time_to_loss.py. The compute is the step
of the same script on the fast link, tuned by hand to gather and reduce once. That run also gives the loss to
compare with, so torchrun needs only one step in each turn. Speeds are those of the last third of the steps.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import shaped
import turns
from time_to_loss import RANKS, Run, final_loss

WORKLOADS = Path(__file__).absolute().parent / "workloads"
SCRIPT = WORKLOADS / "sharded.py"
TRAFFIC_OVER_COMPUTE = 10
LIMIT, BY_HAND, TORCHRUN = "by hand on the fast link", "by hand", "torchrun"
EXACT, FAST, NO_ROOM = "--fast --compress off", "--fast", "--fast --keep-gathered 0"
HALF_ROOM = "--fast --keep-gathered 3.3M"  # Keeping all of the transformer's blocks takes 6.9 MB.


@dataclass(frozen=True)
class Case:
    arguments: str
    ways: Sequence[str]
    steps: int = 48
    turn_steps: int = 8
    is_shaped: bool = True

    def run(self, way: str, seed: int, more: str = "") -> Run:
        steps, turn_steps = self.steps, self.turn_steps
        if way == TORCHRUN and self.is_shaped:
            steps, turn_steps = steps // turn_steps, 1
        arguments = (
            f"{self.arguments} --seed {seed} --validations 1 --steps {steps} --turn-steps {turn_steps} {more}"
        )
        if way.startswith("--"):
            (run,), job = shaped.rigctl(SCRIPT, RANKS, arguments, way)
            return {**run, "job": job}
        by_hand = "" if way == TORCHRUN else "--reduce-once --gather-once"
        return dict(shaped.torchrun(SCRIPT, RANKS, f"{arguments} {by_hand}")[0])

    def count_step_bytes(self) -> int:
        """Returns what the loopback device carries in one of torchrun's steps."""

        def carried(steps: int) -> int:
            before = read_loopback_bytes()
            self.run(TORCHRUN, 0, f"--steps {steps}")
            return read_loopback_bytes() - before

        return carried(2) - carried(1)


def read_loopback_bytes() -> int:
    return int(Path("/proc/net/dev").read_text().partition(" lo:")[2].split()[0])


def in_turns(case: Case, seed: int, step_bytes: int) -> dict[str, Run]:
    names = (LIMIT, TORCHRUN, *case.ways)
    with turns.started({name: partial(case.run, name, seed) for name in names}) as runners:
        for _ in range(case.steps // case.turn_steps):
            compute_s, _ = runners[0].take_turn()
            shaped.shape(step_bytes / (TRAFFIC_OVER_COMPUTE * compute_s) if case.is_shaped else None)
            for runner in runners[1:]:
                runner.take_turn()
            shaped.shape(None)
    return {name: runner.figures.result() for name, runner in zip(names, runners, strict=True)}


def compare(case: Case, seeds: Sequence[int]) -> None:
    shaped.shape(None)
    step_bytes = case.count_step_bytes()
    for seed in seeds:
        runs = in_turns(case, seed, step_bytes)
        for name, run in runs.items():
            speed = runs[TORCHRUN]["last_step_s"] / run["last_step_s"]
            words = [
                f"{run['last_step_s'] * 1000:.0f} ms",
                f"speed {speed:.2f}",
                f"{run['seconds']:.1f} s in all",
            ]
            if name != TORCHRUN:
                words.append(
                    f"loss {final_loss(run):.4f} ({final_loss(run) / final_loss(runs[LIMIT]) - 1:+.2%})"
                )
            if job := run.get("job"):
                plan = job["plan"]
                words.append(f"{plan['compress']}{', 8-bit weights' * plan['rounds_weights']}")
                words.append(f"{plan['kept_bytes'] / 1e6:.1f} MB kept")
            print(f"seed {seed}, {name}: {'; '.join(words)}", flush=True)


FULL = Case("--lr 3e-3", (BY_HAND, EXACT, FAST, NO_ROOM))
CASES = {
    "full": FULL,
    "lora": Case("--lora 1 --lr 1e-3", (EXACT, FAST, NO_ROOM), steps=24, turn_steps=8),
    "lora-2": Case("--lora 2 --lr 1e-3", [NO_ROOM], steps=18, turn_steps=6),
    "half": replace(FULL, ways=[HALF_ROOM]),
    "bf16": replace(FULL, arguments=f"{FULL.arguments} --bf16", ways=[FAST]),
    "one-pass": replace(FULL, arguments=f"{FULL.arguments} --passes 1", ways=[FAST]),
    "reduce-once": replace(FULL, arguments=f"{FULL.arguments} --reduce-once", ways=[FAST]),
    "fast-link": replace(FULL, ways=[FAST], is_shaped=False),
    "long": replace(FULL, ways=[FAST], steps=480, turn_steps=40),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"{', '.join(CASES)} (default: all)")
    parser.add_argument("--seeds", type=lambda text: list(map(int, text.split(","))), default=[0, 1, 2])
    options = parser.parse_args()
    names = options.cases or CASES
    # The namespace has no network.
    if {"lora", "lora-2"}.intersection(names) and shaped.INSIDE not in os.environ:
        subprocess.run([sys.executable, WORKLOADS / "finetune.py", "--download"], check=True)
    os.environ["HF_HUB_OFFLINE"] = "1"
    with shaped.rig():
        for name in names:
            print(f"\n{name}", flush=True)
            compare(CASES[name], options.seeds)


if __name__ == "__main__":
    main()
