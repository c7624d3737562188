"""python -m rigd.sim FOLDER MODULE [ARGUMENTS]: runs a module whose NVML is a simulated rig's."""

import runpy
import sys

from rigd.sim.nvml import install

if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    try:
        install(sys.argv[1])
    except OSError:
        sys.exit(f"{sys.argv[1]} holds no simulated rig. Give the folder `sim` in the daemon's state folder.")
    sys.argv = sys.argv[2:]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
