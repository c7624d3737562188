"""How soon four unedited scripts reach a loss: under torchrun, with torch's own hooks, and under rigd.

    .venv/bin/python benchmarks/time_to_loss.py [--workloads NAME,...] [--seeds N] [CASE ...]

Two ranks train for real on the CPU, over gloo, on a link that the kernel slows until an all-reduce takes so
many steps. The clock runs from the first step, includes rigd's own timing, and stops for validation. The runs
that are compared take turns, beside one on the fast link, by whose steps the slow link is set in each round.
For one_sequence, whose optimizer takes much of a step, the link is set by its micro-batches instead.
"""

import argparse
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import shaped
import turns

RANKS = 2
UNHINDERED = "torchrun on the fast link"
Run = dict[str, Any]  # It is what workloads/common.py reports.


@dataclass(frozen=True)
class Workload:
    name: str
    steps: int
    rate: float  # It is the best of the case `tune`.
    validations: int
    turn_steps: int  # Most steps have to follow no wait, or rigd would take the waits for the script's work.
    paced_by_passes: bool = False  # The link's time is counted in micro-batches, not in whole steps.
    takes_accum_once: bool = False  # It runs in a framework, which gets its k from an earlier run.

    @property
    def script(self) -> Path:
        return Path(__file__).absolute().parent / "workloads" / f"{self.name}.py"

    def arguments(self, seed: int, more: str) -> str:
        own = f"--lr {self.rate} --steps {self.steps} --validations {self.validations} --seed {seed}"
        return f"{own} --turn-steps {self.turn_steps} {more}"

    def under_torchrun(self, seed: int, more: str = "") -> Run:
        return dict(shaped.torchrun(self.script, RANKS, self.arguments(seed, more))[0])

    def under_rigd(self, seed: int, options: str, more: str = "") -> Run:
        (run,), job = shaped.rigctl(self.script, RANKS, self.arguments(seed, more), options)
        return {**run, "plan": job["plan"]}

    def under(self, way: str, seed: int, more: str) -> Run:
        """Runs it with rigctl's options, or under torchrun and perhaps with one of torch's hooks."""
        if way.startswith("--"):
            return self.under_rigd(seed, way, more)
        if way == UNHINDERED and self.paced_by_passes:
            more += " --time-passes"
        return self.under_torchrun(seed, f"{more} --hook {way}" if way in HOOKS else more)

    def briefly(self) -> str:
        return f"--steps {min(self.steps, 40)} --validations 1"


HOOKS = ("fp16", "powersgd")
WORKLOADS = (
    Workload("transformer", 240, 6e-3, 12, 10),
    Workload("images", 240, 0.2, 12, 10),
    Workload("one_sequence", 3000, 3e-3, 12, 50, paced_by_passes=True),
    Workload("finetune", 9, 1e-4, 9, 3, takes_accum_once=True),
)


def slow_the_link(allreduce_s: float, gradient_bytes: int) -> None:
    shaped.shape(2 * (RANKS - 1) * gradient_bytes / allreduce_s if allreduce_s else None)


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


def in_turns(workload: Workload, seed: int, ways: Sequence[str], allreduce_steps: float) -> dict[str, Run]:
    names = (UNHINDERED, *ways)
    shaped.shape(None)
    with turns.started({name: partial(workload.under, name, seed) for name in names}) as runners:
        for _ in range(workload.steps // workload.turn_steps):
            step_s, gradient_bytes = runners[0].take_turn()
            slow_the_link(allreduce_steps * step_s, gradient_bytes)
            for runner in runners[1:]:
                runner.take_turn()
            shaped.shape(None)
    return {name: runner.figures.result() for name, runner in zip(names, runners, strict=True)}


def compare(workload: Workload, seeds: Sequence[int], ways: Sequence[str], allreduce_steps: float) -> None:
    """Speeds are against the first way, or on the fast link against torchrun. Losses are against torchrun."""
    sized = [way for way in ways if workload.takes_accum_once and "--accum auto" in way]
    trials = []
    for seed in seeds:
        if sized:  # This earlier run measures the noise, and is not timed.
            in_turns(workload, seed, sized, allreduce_steps)
        trials.append(in_turns(workload, seed, ways, allreduce_steps))
    report(workload, trials, ways[0] if allreduce_steps else UNHINDERED, UNHINDERED)


def report(workload: Workload, trials: Sequence[dict[str, Run]], speed_of: str, loss_of: str) -> None:
    """Prints each way's figures, against the speed of one way and the loss of one."""
    for name in trials[0]:
        runs = [each[name] for each in trials]
        reached_s = (seconds_to(each[name], target_loss(each[loss_of])) for each in trials)
        changes = [final_loss(each[name]) / final_loss(each[loss_of]) - 1 for each in trials]
        figures = {
            "seconds": [f"{run['seconds']:.2f}" for run in runs],
            "later steps in ms": [f"{run['step_s'] * 1000:.1f}" for run in runs],
            "speed": [f"{each[speed_of]['seconds'] / each[name]['seconds']:.3f}" for each in trials],
            "to the target": ["never" if each_s is None else f"{each_s:.2f}" for each_s in reached_s],
            "final loss": [f"{final_loss(run):.4f}" for run in runs],
            "against torchrun": [
                *(f"{each:+.2%}" for each in changes),
                f"(mean {statistics.mean(changes):+.2%})",
            ],
            "method": [str(run["plan"]["compress"]) for run in runs if run.get("plan")],
            "last k": [str(run["plan"]["accum"] or 1) for run in runs if run.get("plan")],
        }
        say(
            workload,
            f"{name}: " + "; ".join(f"{key} {' '.join(each)}" for key, each in figures.items() if each),
        )


def tune(workload: Workload, _seeds: Sequence[int]) -> None:
    shaped.shape(None)
    for rate in (workload.rate / 2, workload.rate, workload.rate * 2):
        say(workload, f"rate {rate:g} ends at {final_loss(workload.under_torchrun(0, f'--lr {rate}')):.4f}")


def long(workload: Workload, seeds: Sequence[int]) -> None:
    """A loss does not depend on the link, so this case leaves it fast and names the method."""
    compare(replace(workload, steps=10 * workload.steps), seeds[:1], ["--compress int4", "--fast"], 0)


def predict(workload: Workload, seeds: Sequence[int]) -> None:
    """Compares the step with what `plan` predicts after one --fast run."""
    errors: dict[str, list[str]] = defaultdict(list)
    for seed in seeds:
        shaped.shape(None)
        pace = workload.under_torchrun(seed, workload.briefly())
        slow_the_link(4 * pace["step_s"], pace["bytes"])
        workload.under_rigd(seed, "--fast", workload.briefly())
        arguments = workload.arguments(seed, workload.briefly())
        plans = {
            method: shaped.plan(workload.script, RANKS, arguments, f"--accum off --compress {method}")
            for method in ("int4", "int8", "bf16", "fp16")
        }
        for method, plan in plans.items():
            run = workload.under_rigd(seed, f"--compress {method}", workload.briefly())
            errors[method].append(f"{plan['step_s'] / run['step_s'] - 1:+.1%}")
    for name, each in errors.items():
        say(workload, f"{name}: {' '.join(each)}")


CASES: dict[str, Callable[[Workload, Sequence[int]], None]] = {
    "tune": tune,
    "fast": partial(compare, ways=["torchrun", "--fast"], allreduce_steps=4),
    "hooks": partial(compare, ways=["--fast", *HOOKS], allreduce_steps=4),
    "long": long,
    "fast-link": partial(compare, ways=["--fast"], allreduce_steps=0),
    **{
        f"{name}-{steps}": partial(compare, ways=ways, allreduce_steps=steps)
        for name, ways in (
            ("accum", ["torchrun", "--accum auto"]),
            ("both", ["--fast", "--fast --accum auto"]),
        )
        for steps in (3, 16)
    },
    "accum-loss": partial(compare, ways=["--accum auto"], allreduce_steps=16),
    "predict": predict,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"{', '.join(CASES)} (default: all)")
    parser.add_argument("--workloads", default=",".join(each.name for each in WORKLOADS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    chosen = [each for each in WORKLOADS if each.name in options.workloads.split(",")]
    if WORKLOADS[-1] in chosen and shaped.INSIDE not in os.environ:  # The namespace has no network.
        subprocess.run([sys.executable, WORKLOADS[-1].script, "--download"], check=True)
    os.environ["HF_HUB_OFFLINE"] = "1"
    with shaped.rig():
        for case in options.cases or CASES:
            print(f"\n{case}", flush=True)
            for workload in chosen:
                CASES[case](workload, range(options.first_seed, options.first_seed + options.seeds))


if __name__ == "__main__":
    main()
