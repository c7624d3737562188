"""On the path of a simulated rig's jobs only, where Python imports it at start-up."""

import sys

if sys.version_info >= (3, 10):  # noqa: UP036 (a job may start any Python)
    from rigd.sim import boot

    boot.install(__file__)
