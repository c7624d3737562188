"""Kills the daemon at random moments, and counts the jobs that were lost, doubled or misreported.

.venv/bin/python benchmarks/kill_daemon.py [--kills 500] [--seed 0]
"""

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path

from support.kill_trial import trial


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    options, started = parser.parse_args(), time.monotonic()
    folder = Path(tempfile.mkdtemp(prefix="rigd-kills-"))
    counts, faults = trial(options.kills, options.seed, folder)
    if faults:
        print(f"The state and the logs are kept in {folder}.")
    else:
        shutil.rmtree(folder)
    print(f"SIMULATED cards: {options.kills} kills in {time.monotonic() - started:.0f} s")
    kinds = [
        (kind, sum(fault.startswith(kind) for fault in faults))
        for kind in ("lost", "doubled", "misreported", "stuck")
    ]
    for name, count in (*counts.most_common(), *kinds):
        print(f"{count:>8,} {name}")
    sys.exit("\n".join(faults[:20]) or 0)


if __name__ == "__main__":
    main()
