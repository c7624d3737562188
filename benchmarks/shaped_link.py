"""The same script under torchrun and under rigd, over gloo on a link that the kernel slows down.

.venv/bin/python benchmarks/shaped_link.py [RANKS ...]
"""

import statistics
import sys
import time
from pathlib import Path

import shaped
from rigd.costmodel.methods import SENT_BYTES

WORKLOAD = Path(__file__).absolute().parent.parent / "tests" / "scripts" / "workload.py"
GRADIENT_BYTES, MICRO_S = 4e6, 0.06
AUTO = "--accum auto --max-accum 64 --efficiency 0.93"
STARTER = """
import json, os, time
now, parent = time.time(), open(f"/proc/{os.getppid()}/status").read()
if int(os.environ["RANK"]) == 0:
    print(json.dumps({"at": now, "mb": int(parent.split("VmRSS:")[1].split()[0]) / 1024}))
"""


def set_allreduce_s(seconds: float, ranks: int) -> None:
    shaped.shape(2 * (ranks - 1) * GRADIENT_BYTES / seconds)


def sized(ranks: int, updates: int) -> tuple[float, str]:
    (seen,), job = shaped.rigctl(WORKLOAD, ranks, f"--updates {updates}", AUTO)
    predicted_s, measured_s = job["plan"]["step_s"], seen["step_s"]
    words = (
        f"k = {job['plan']['accum']}, {predicted_s * 1000:.0f} ms predicted, {measured_s * 1000:.0f} measured"
    )
    return seen["passes_per_s"], f"{words} ({predicted_s / measured_s - 1:+.1%})"


def codecs(ranks: int) -> None:
    """Compares each method's step with what `plan` predicts after one --fast run."""
    set_allreduce_s(4 * MICRO_S, ranks)
    arguments = "--updates 40"
    shaped.rigctl(WORKLOAD, ranks, arguments, "--fast")
    plans = {
        each: shaped.plan(WORKLOAD, ranks, arguments, f"--accum off --compress {each}") for each in SENT_BYTES
    }
    for method, plan in plans.items():
        (seen,), _ = shaped.rigctl(WORKLOAD, ranks, arguments, f"--compress {method}")
        error = plan["step_s"] / seen["step_s"] - 1
        print(f"{ranks} ranks, {method}: {seen['step_s'] * 1000:.0f} ms; plan {error:+.1%}", flush=True)


def compare(ranks: int) -> None:
    def say(line: str) -> None:
        print(f"{ranks} ranks, {line}", flush=True)

    def under_torchrun(arguments: str, key: str = "passes_per_s") -> float:
        return float(shaped.torchrun(WORKLOAD, ranks, arguments)[0][key])

    def under_rigd(arguments: str, options: str = "", key: str = "passes_per_s") -> float:
        return float(shaped.rigctl(WORKLOAD, ranks, arguments, options)[0][0][key])

    set_allreduce_s(3 * MICRO_S, ranks)
    alone, peer = under_torchrun("--sync never"), under_torchrun("--updates 10")
    rate, prediction = sized(ranks, 2)
    say(f"link-bound: {rate / alone:.1%} of the speed with no communication; torchrun {peer / alone:.1%}")
    say(f"link-bound: {prediction}")
    by_hand = under_torchrun("--passes 4 --sync last --updates 8")
    fixed = under_rigd("--passes 4 --updates 8", "--fix-sync")
    say(f"--fix-sync: {fixed / by_hand:.1%} of the speed of no_sync")

    set_allreduce_s(MICRO_S / 3, ranks)
    say(f"compute-bound: {sized(ranks, 10)[1]}")
    peer_s, ours_s = (run("--updates 60", key="step_s") for run in (under_torchrun, under_rigd))
    say(
        f"observing: {ours_s * 1000:.1f} ms a step; torchrun {peer_s * 1000:.1f} ({ours_s / peer_s - 1:+.1%})"
    )

    shaped.shape(None)
    dealt, equal = under_rigd("--loop dealt --updates 5"), under_torchrun("--loop equal --updates 5")
    say(f"a 2:1 gap: {dealt / equal:.2f} x the equal split")

    Path("starter.py").write_text(STARTER)
    for name, run in (("rigd", lambda *given: shaped.rigctl(*given)[0]), ("torchrun", shaped.torchrun)):
        starts = [(time.time(), run(Path("starter.py"), ranks)[0]) for _ in range(3)]
        start_s = statistics.median(seen["at"] - began for began, seen in starts)
        say(f"start: {name} {start_s:.2f} s, under a parent of {starts[0][1]['mb']:.1f} MB")


if __name__ == "__main__":
    with shaped.rig():
        for count in map(int, sys.argv[1:] or (2, 4)):
            codecs(count)
            compare(count)
