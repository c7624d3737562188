"""How fast an unedited GPT-2 124M trains on a card: under torchrun, with torch's hook, and under rigd.

    .venv/bin/python benchmarks/on_one_card.py [--ranks N ...] [--steps N] [--ways NAME ...] [--time-slices]

All ranks share one card, so NCCL's sockets over the loopback device are their slow link. That flatters the
host buffer, and so int4 is also timed through NCCL. Each rank needs 9 GB of the card's memory. The clock is
that of time_to_loss.py.

The ranks run side by side under an MPS server of their own, as they would on separate cards. In the driver's
time slices, a rank that waits in NCCL keeps the card from the rank that it waits for.
"""

import argparse
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from unittest import mock

import pynvml

import shaped
from time_to_loss import Run, Workload, final_loss

MPS_CONTROL = "nvidia-cuda-mps-control"
RANK_BYTES = 9 * 10**9
NO_SYNC, PEER = "no sync", "torch's bf16 hook"
# Each way has the script's own options, and rigctl's if it runs under rigd.
WAYS: dict[str, tuple[str, str | None]] = {
    NO_SYNC: ("--no-sync", None),
    "torchrun": ("", None),
    PEER: ("--hook bf16", None),
    "rigd --fast": ("", "--fast"),
    "rigd --fast --compress off": ("", "--fast --compress off"),
    "rigd with int4 through NCCL": ("", "--compress int4"),
}


@contextmanager
def mps() -> Iterator[None]:
    """The server lasts for one run, since rigd starts no job on a card that another program is using."""
    with tempfile.TemporaryDirectory() as folder:
        # By default an MPS client has two queues to the card, and its streams would wait for each other.
        own = {
            "CUDA_MPS_PIPE_DIRECTORY": folder,
            "CUDA_MPS_LOG_DIRECTORY": folder,
            "CUDA_DEVICE_MAX_CONNECTIONS": "8",
        }
        with mock.patch.dict(os.environ, own):
            subprocess.run([MPS_CONTROL, "-d"], check=True)
            try:
                yield
            finally:
                subprocess.run([MPS_CONTROL], input="quit\n", text=True, check=True)


def run(workload: Workload, ranks: int, way: str) -> Run:
    own, options = WAYS[way]
    arguments = workload.arguments(0, own)
    if options is None:
        return dict(shaped.torchrun(workload.script, ranks, arguments)[0])
    command = ["torchrun", f"--nproc-per-node={ranks}", str(workload.script), *arguments.split()]
    (figures,), job = shaped.run_job("--gpus", "1", *options.split(), "--", *command)
    said = [line for line in (*job["plan"]["reasons"], *job["advice"]) if not line.startswith("Cards")]
    return {**figures, "said": said}


def compare(workload: Workload, ranks: int, ways: list[str], time_slices: bool) -> None:
    print(f"\n{ranks} ranks, {workload.steps} steps")
    steps_s: dict[str, float] = {}
    for way in ways:
        with nullcontext() if time_slices else mps():
            figures = run(workload, ranks, way)
        steps_s[way] = step_s = figures["step_s"]
        against = [f"{steps_s[each] / step_s:.2f} x {each}" for each in list(WAYS)[:3] if each in steps_s]
        print(
            f"{way}: later steps {step_s * 1000:.1f} ms ({', '.join(against)}), "
            f"{figures['seconds']:.1f} s in all, final loss {final_loss(figures):.4f}",
            *figures.get("said", ()),
            sep="\n    ",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 8])
    parser.add_argument("--steps", type=int, help="default: 96 divided by the ranks, and at least 18")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--time-slices", action="store_true", help="run without MPS")
    options = parser.parse_args()
    pynvml.nvmlInit()
    with shaped.daemon():
        for ranks in options.ranks:
            if (
                ranks * RANK_BYTES
                > pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).total
            ):
                print(f"\n{ranks} ranks do not fit on this card.")
            else:
                steps = options.steps or max(18, 96 // ranks)
                compare(Workload("gpt2", steps, 3e-4, 1, 1), ranks, options.ways, options.time_slices)


if __name__ == "__main__":
    main()
