"""A job that loads its simulated cards and draws a progress bar, and computes nothing.

Its one argument is the GiB of memory to take on each card.
"""

import itertools
import os
import random
import sys
import time

from rigd.sim.hardware import FOLDER_VARIABLE, Hardware

BAR_WIDTH = 20
PAUSE_STEPS = 6


def main() -> None:
    hardware, memory_mib = Hardware(os.environ[FOLDER_VARIABLE]), int(sys.argv[1]) * 1024
    boards = [board for board in hardware.boards if board.uuid in os.environ["CUDA_VISIBLE_DEVICES"]]
    steps = random.randint(40, 90)
    print("This job only poses: its load and its progress are made up.")
    for epoch in itertools.count(1):
        for step in range(steps + 1):
            for board in boards:
                load_percent = (
                    random.randint(15, 45) if step > steps - PAUSE_STEPS else random.randint(86, 100)
                )
                hardware.attach(board, os.getpid(), memory_mib, load_percent)
            bar = ("█" * (BAR_WIDTH * step // steps)).ljust(BAR_WIDTH)
            print(f"\repoch {epoch}: {step / steps:4.0%}|{bar}| {step}/{steps}", end="", flush=True)
            time.sleep(0.5)
        print()


if __name__ == "__main__":
    main()
