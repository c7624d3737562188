"""How soon three unedited scripts reach a loss: under torchrun, with torch's own hooks, and under rigd.

    .venv/bin/python benchmarks/time_to_loss.py [--workloads NAME,...] [--seeds N] [CASE ...]

Two ranks train for real on the CPU, over gloo, on a link that the kernel slows until an all-reduce takes so
many steps. The clock runs from the first step, includes rigd's own timing, and stops for validation.
"""

import argparse
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import shaped

RANKS = 2
Run = dict[str, Any]  # It is what workloads/common.py reports.


@dataclass(frozen=True)
class Workload:
    name: str
    steps: int
    rate: float  # It is the best of the case `tune`.
    validations: int

    @property
    def script(self) -> Path:
        return Path(__file__).absolute().parent / "workloads" / f"{self.name}.py"

    def arguments(self, seed: int, more: str) -> str:
        return f"--lr {self.rate} --steps {self.steps} --validations {self.validations} --seed {seed} {more}"

    def under_torchrun(self, seed: int, more: str = "") -> Run:
        return dict(shaped.torchrun(self.script, RANKS, self.arguments(seed, more))[0])

    def under_rigd(self, seed: int, options: str, more: str = "") -> Run:
        (run,), job = shaped.rigctl(self.script, RANKS, self.arguments(seed, more), options)
        return {**run, "plan": job["plan"]}

    def briefly(self) -> str:
        return f"--steps {min(self.steps, 40)} --validations 1"

    def slow_the_link(self, steps: float) -> None:
        """Sets the link by the step's time just now, since the host's speed drifts."""
        shaped.shape(None)
        pace = self.under_torchrun(0, f"--steps {max(4, self.steps // 4)} --validations 1")
        shaped.shape(2 * (RANKS - 1) * pace["bytes"] / (steps * pace["step_s"]))
        step_ms, gauge_ms = pace["step_s"] * 1000, pace["gauge_s"] * 1000
        say(
            self,
            f"a step takes {step_ms:.0f} ms at a gauge of {gauge_ms:.2f} ms, and an all-reduce {steps} steps",
        )


WORKLOADS = (
    Workload("transformer", 240, 6e-3, 12),
    Workload("images", 240, 0.2, 12),
    Workload("finetune", 9, 1e-4, 9),
)


def say(workload: Workload, line: str) -> None:
    print(f"{workload.name}: {line}", flush=True)


def final_loss(run: Run) -> float:
    return float(run["curve"][-1][1])


def target_loss(reference: Run) -> float:
    """Returns the loss that the reference has after two thirds of its run."""
    return float(reference["curve"][len(reference["curve"]) * 2 // 3 - 1][1])


def seconds_to(run: Run, loss: float) -> float | None:
    for (before_s, before), (after_s, after) in pairwise([run["curve"][0], *run["curve"]]):
        if after <= loss:
            return float(after_s - (after_s - before_s) * (loss - after) / max(before - after, 1e-9))
    return None


def compare(
    workload: Workload,
    seeds: Sequence[int],
    ways: dict[str, Callable[[int], Run]],
    allreduce_steps: float | None = None,
) -> None:
    """Takes turns between the ways for each seed. Those that wait least for the link should come first."""
    runs = []
    for seed in seeds:
        if allreduce_steps:
            workload.slow_the_link(allreduce_steps)
        else:
            shaped.shape(None)
        runs.append({name: way(seed) for name, way in ways.items()})
    references = [each["torchrun"] for each in runs]
    for name in ways:
        pairs = [(each[name], reference) for each, reference in zip(runs, references, strict=True)]
        speedups = (reference["seconds"] / run["seconds"] for run, reference in pairs)
        reached_s = (seconds_to(run, target_loss(reference)) for run, reference in pairs)
        change = statistics.mean(final_loss(run) / final_loss(reference) - 1 for run, reference in pairs)
        figures = {
            "seconds": [f"{run['seconds']:.1f}" for run, _ in pairs],
            "later steps in ms": [f"{run['step_s'] * 1000:.1f}" for run, _ in pairs],
            "speed": [f"{speedup:.2f}" for speedup in speedups],
            "gauge in ms": [f"{run['gauge_s'] * 1000:.2f}" for run, _ in pairs],
            "time over the gauge": [
                f"{run['seconds'] / run['gauge_s'] / (reference['seconds'] / reference['gauge_s']) - 1:+.1%}"
                for run, reference in pairs
                if not allreduce_steps  # Waiting for a slow link does not depend on the host's speed.
            ],
            "to the target": ["never" if each_s is None else f"{each_s:.1f}" for each_s in reached_s],
            "final loss": [*(f"{final_loss(run):.4f}" for run, _ in pairs), f"({change:+.2%})"],
            "ended with": [
                f"{run['plan']['compress']}/{run['plan']['accum']}" for run, _ in pairs if "plan" in run
            ],
        }
        say(
            workload,
            f"{name}: " + "; ".join(f"{key} {' '.join(each)}" for key, each in figures.items() if each),
        )


def tune(workload: Workload, _seeds: Sequence[int]) -> None:
    shaped.shape(None)
    for rate in (workload.rate / 2, workload.rate, workload.rate * 2):
        say(workload, f"rate {rate:g} ends at {final_loss(workload.under_torchrun(0, f'--lr {rate}')):.4f}")


def fast(workload: Workload, seeds: Sequence[int]) -> None:
    ways: dict[str, Callable[[int], Run]] = {
        "--fast": lambda seed: workload.under_rigd(seed, "--fast"),
        "torch's PowerSGD hook": lambda seed: workload.under_torchrun(seed, "--hook powersgd"),
        "torch's fp16 hook": lambda seed: workload.under_torchrun(seed, "--hook fp16"),
        "torchrun": workload.under_torchrun,
    }
    compare(workload, seeds, ways, 4)


def loss_alone(workload: Workload, seeds: Sequence[int], length: int) -> None:
    """A loss does not depend on the link, so this case leaves it fast and names the method."""
    longer = f"--steps {length * workload.steps}"
    ways: dict[str, Callable[[int], Run]] = {
        "torchrun": lambda seed: workload.under_torchrun(seed, longer),
        "--compress int4": lambda seed: workload.under_rigd(seed, "--compress int4", longer),
    }
    compare(workload, seeds, ways)


def fast_link(workload: Workload, seeds: Sequence[int]) -> None:
    compare(
        workload,
        seeds,
        {"torchrun": workload.under_torchrun, "--fast": lambda seed: workload.under_rigd(seed, "--fast")},
    )


def accum(workload: Workload, seeds: Sequence[int], steps: float) -> None:
    ways: dict[str, Callable[[int], Run]] = {
        "--fast": lambda seed: workload.under_rigd(seed, "--fast"),
        "--fast --accum auto": lambda seed: workload.under_rigd(seed, "--fast --accum auto"),
        "--accum auto": lambda seed: workload.under_rigd(seed, "--accum auto"),
        "torchrun": workload.under_torchrun,
    }
    compare(workload, seeds, ways, steps)


def predict(workload: Workload, seeds: Sequence[int]) -> None:
    """Compares the step with what the job predicts, and with what `plan` says after one --fast run."""
    errors: dict[str, list[str]] = defaultdict(list)
    for seed in seeds:
        workload.slow_the_link(4)
        workload.under_rigd(seed, "--fast", workload.briefly())
        arguments = workload.arguments(seed, workload.briefly())
        plans = {
            method: shaped.plan(workload.script, RANKS, arguments, f"--accum off --compress {method}")
            for method in ("int4", "int8", "bf16", "fp16")
        }
        for method, plan in plans.items():
            run = workload.under_rigd(seed, f"--compress {method}", workload.briefly())
            for source, predicted in (("the job", run["plan"]), ("plan", plan)):
                errors[f"{method} by {source}"].append(f"{predicted['step_s'] / run['step_s'] - 1:+.1%}")
    for name, each in errors.items():
        say(workload, f"{name}: {' '.join(each)}")


CASES: dict[str, Callable[[Workload, Sequence[int]], None]] = {
    "tune": tune,
    "fast": fast,
    "loss": lambda workload, seeds: loss_alone(workload, seeds, 1),
    "long": lambda workload, seeds: loss_alone(workload, seeds[:1], 10),
    "fast-link": fast_link,
    "accum-3": lambda workload, seeds: accum(workload, seeds, 3),
    "accum-16": lambda workload, seeds: accum(workload, seeds, 16),
    "predict": predict,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"{', '.join(CASES)} (default: all)")
    parser.add_argument("--workloads", default=",".join(each.name for each in WORKLOADS))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    chosen = [each for each in WORKLOADS if each.name in options.workloads.split(",")]
    if WORKLOADS[-1] in chosen and shaped.INSIDE not in os.environ:  # The namespace has no network.
        subprocess.run([sys.executable, WORKLOADS[-1].script, "--download"], check=True)
    os.environ["HF_HUB_OFFLINE"] = "1"
    with shaped.rig():
        for case in options.cases or CASES:
            print(f"\n{case}", flush=True)
            for workload in chosen:
                CASES[case](workload, range(options.seeds))


if __name__ == "__main__":
    main()
