"""Stays with a probe until it has ended."""

import signal

from rigd.cli.common import note
from rigd.cli.progress import progress
from rigd.client import Client
from rigd.client.rows import Record


def follow_probe(client: Client, probe: Record) -> Record:
    """Ctrl-C, SIGTERM or closing the terminal cancels it."""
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
    for line in (
        *probe["notes"],
        *probe["errors"],
        *["The probe was cancelled."] * (probe["state"] == "cancelled"),
    ):
        note(line)
    return probe
