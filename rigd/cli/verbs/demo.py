"""The main job from start to end, typed as a user would, on a simulated rig."""

import functools
import shlex
import sys
from collections.abc import Callable

from rigd.base.options import Parser
from rigd.cli.demo import busyrack
from rigd.cli.demo.demorig import throwaway_rig
from rigd.cli.verbs import power, run, status, top

DESCRIPTION = """Caps four simulated cards, and trains a small language model on them, first with accumulation
that is sized to their links, and then with --fast. It leaves nothing behind."""
JOB = ["run", "train.py", "--gpus", "all"]
# Without a target efficiency, k would wait for the gradient's noise, which takes hundreds of steps to grow.
SIZED = ["--efficiency", "0.75", "--max-accum", "32", "--", "--steps", "10", "--log-every", "5"]
FAST = ["--fast", "--", "--steps", "40", "--log-every", "10"]
EXAMPLES = """examples:
  rigctl demo
  rigctl demo --top"""


def build_parser() -> Parser:
    parser = Parser("rigctl demo", DESCRIPTION, EXAMPLES)
    parser.add_argument(
        "--top", action="store_true", help="instead, the dashboard on 26 busy cards, with a fault to find"
    )
    return parser


def main(arguments: list[str]) -> int:
    if build_parser().parse_args(arguments).top:
        top.check_terminal()
        with busyrack.running() as socket:
            return top.main(["--socket", socket])
    with throwaway_rig("demo") as socket:
        print(
            "A SIMULATED rig: four RTX 3090s on x4 risers. The daemon and the job are real. The job runs on"
        )
        print("the CPU, and the links are slowed to match, so every figure below is simulated.")
        hidden = ["--socket", socket]
        own_python = [*hidden, "--python", sys.executable]
        # An interrupted demo has nothing to save, and a traceback from each rank would only confuse.
        train = functools.partial(run.main, ctrl_c_reaches_job=False)
        steps: list[tuple[Callable[[list[str]], int], list[str], list[str]]] = [
            (status.main, ["status"], hidden),
            (power.main, ["power", "set", "240"], hidden),
            (train, [*JOB, *SIZED], [*own_python, "--no-fast"]),
            (train, [*JOB, *FAST], own_python),
        ]
        for verb, words, extra in steps:
            print(f"\n$ rigctl {shlex.join(words)}", flush=True)
            code = verb([*extra, *words[1:]])
            sys.stdout.flush()
            if code:
                return code
    print("\nThe simulated rig is gone again. The README has the steps for a real one.")
    return 0
