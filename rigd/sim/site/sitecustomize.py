"""On the path of a simulated rig's jobs only. A process is on its card once it imports torch."""

import sys

if sys.version_info >= (3, 10):  # noqa: UP036 (a job may start any Python)
    from rigd import startup

    startup.after_torch("rigd.sim.job")
    startup.run_next(__file__)
