"""Stays with a probe until it has ended."""

import signal
from typing import TYPE_CHECKING

from rigd.cli.common import note
from rigd.cli.progress import progress
from rigd.client import Client

if TYPE_CHECKING:
    from rigd.client import records


def follow_probe(client: Client, probe: "records.Probe") -> "records.Probe":
    """Shows its progress, and returns it once it has ended. Ctrl-C, SIGTERM or SIGHUP cancels it."""
    path = f"probes/{probe['id']}"
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        with progress() as show:
            while probe["state"] in ("waiting", "running"):
                show(probe["doing"], probe["steps_done"], probe["steps"])
                probe = client.call("GET", path, timeout_s=1)
    except KeyboardInterrupt:
        client.call("POST", f"{path}/cancel")
        raise
    for line in (*probe["notes"], *probe["errors"]):
        note(line)
    if probe["state"] == "cancelled":
        note("The probe was cancelled.")
    return probe
