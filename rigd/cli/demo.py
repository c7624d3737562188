"""The main job from start to end, typed as a user would, on a simulated rig."""

import shlex
import sys

from rigd.cli import busyrack, power, run, status, top
from rigd.cli.demorig import throwaway_rig
from rigd.options import Parser

DESCRIPTION = "Caps four simulated cards and trains a small language model on them. It leaves nothing behind."
TRAINING = ["--steps", "20", "--log-every", "2"]
EXAMPLES = """examples:
  rigctl demo
  rigctl demo --top"""


def main(arguments: list[str]) -> int:
    parser = Parser("rigctl demo", DESCRIPTION, EXAMPLES)
    parser.add_argument(
        "--top", action="store_true", help="instead, the dashboard on 26 busy cards, with a fault to find"
    )
    if parser.parse_args(arguments).top:
        top.check_terminal()
        with busyrack.running() as socket:
            return top.main(["--socket", socket])
    with throwaway_rig("demo") as socket:
        print(
            "A SIMULATED rig: four RTX 3090s on x4 risers. The daemon and the job are real. The job runs on"
        )
        print("the CPU, and the links are slowed to match, so every figure below is simulated.")
        hidden = ["--socket", socket]
        for verb, words, extra in (
            (status, [], hidden),
            (power, ["set", "240"], hidden),
            (run, ["train.py", "--gpus", "all", "--", *TRAINING], [*hidden, "--python", sys.executable]),
        ):
            print(f"\n$ rigctl {shlex.join([verb.__name__.rpartition('.')[2], *words])}", flush=True)
            code = int(verb.main([*extra, *words]))
            sys.stdout.flush()
            if code:
                return code
    print("\nThe simulated rig is gone again. The README has the steps for a real one.")
    return 0
