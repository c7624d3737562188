"""On the path of the jobs that `rigctl power tune` runs, where Python imports it at start-up."""

import sys

if sys.version_info >= (3, 10):  # noqa: UP036 (a job may start any Python)
    from rigd import startup

    startup.after_torch("rigd.observe.steps")
    startup.run_next(__file__)
