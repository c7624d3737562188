import json
import os
import subprocess

import pytest


def pytest_runtest_logreport(report):
    """Prints each failure at once, since the whole run takes minutes."""
    if report.failed:
        print(f"\n{report.longreprtext}", flush=True)


@pytest.fixture(autouse=True)
def empty_queue():
    yield
    if os.path.exists("/run/rigd/rigd.sock"):
        listing = subprocess.run(["rigctl", "jobs", "--json"], capture_output=True, check=True).stdout
        if left := [str(job["id"]) for job in json.loads(listing)["jobs"] if job["exit_code"] is None]:
            subprocess.run(["rigctl", "cancel", *left], check=True)
