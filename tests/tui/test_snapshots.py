"""Each page as text, from a real daemon's answers with all that differs between runs pinned.

After a change that is meant, run with UPDATE_SNAPSHOTS=1 and read the diff.
"""

import asyncio
import getpass
import json
import os
import time
from contextlib import suppress
from pathlib import Path

from rigd.client import Client, rows
from support.dashboard import dashboard, piloted
from support.harness import eventually, until

FOLDER = Path(__file__).parent / "snapshots"
CONFIG = """
[power]
limit = 240
[[gpu]]
id = "01:00.0"
curve = [[50, 70], [80, 70], [90, 100]]
[energy]
price_per_kwh = 0.3
currency = "EUR"
[[circuit]]
name = "garage"
volts = 230
amps = 10
gpus = ["01:00.0", "03:00.0", "12:00.0", "16:00.0", "3e:00.0", "42:00.0", "68:00.0"]
[[psu]]
name = "left"
watts = 1000
gpus = ["01:00.0", "03:00.0"]
"""
DAY = {"energy_kwh": 9.0, "wall_kwh": 10.0, "cost": 2.7, "wall_cost": 3.0}
PINS = {
    "pid": 4242,
    "age_s": 0.1,
    "energy_j": 5.4e6,
    "cost": 0.45,
    "pcie_rx_gb_per_s": 1.5,
    "pcie_tx_gb_per_s": 0.5,
    "days": [{"day": "2026-01-01", **DAY}, {"day": "2026-01-02", **DAY, "wall_kwh": 4.0, "wall_cost": 1.2}],
}


def pinned(value, key=""):
    if key.endswith("unix_s") and value:
        return 1e9
    if (key in PINS and isinstance(value, int | float)) or key == "days":
        return PINS[key]
    if key == "total" and isinstance(value, dict) and "wall_kwh" in value:
        return {"wall_kwh": 14.0, "wall_cost": 4.2}
    if key in ("job_id", "faults", "link_errors") and isinstance(value, list):
        top = {"job_id": value[-1], "faults": 0, "link_errors": 0}[key]
        return [None] * 20 + [top] * 50 + [1 if key == "faults" else top] + [top] * (len(value) - 71)
    if isinstance(value, dict):
        return {name: pinned(each, name) for name, each in value.items()}
    if (
        isinstance(value, list)
        and value
        and key.endswith(("_w", "_c", "_percent", "_per_s", "_mhz", "_bytes"))
    ):
        top = 2 if "pcie" in key else value[-1]
        dip = 1 if "limit" in key or "budget" in key else 0.5
        return [None] * 20 + [top * (dip if second % 40 < 8 else 1) for second in range(len(value) - 20)]
    return [pinned(each) for each in value] if isinstance(value, list) else value


class Pinned(Client):
    def call(self, method, path, body=None, **query):
        answer = json.loads(
            json.dumps(super().call(method, path, body, **query)).replace(f'"{getpass.getuser()}"', '"owner"')
        )
        if path == "events":
            answer["events"] = [event for event in answer["events"] if event["kind"] == "health"]
        if path == "health":  # which of the notes there are depends on who runs the test
            answer["findings"] = [found for found in answer["findings"] if found["severity"] != "info"]
        return pinned(answer)


@piloted
async def test_each_page_looks_as_it_did(start, stranger, monkeypatch, request):
    monkeypatch.setenv("TZ", "UTC")
    time.tzset()
    request.addfinalizer(lambda: (monkeypatch.undo(), time.tzset()))
    monkeypatch.setattr(rows, "job_time_s", lambda job: job["started_unix_s"] and 5400)
    rig = start("mixed7", CONFIG)
    command = ["sh", "-c", f"echo step 1; echo step 2; {until('end')}", "{accum}"]
    rig.submit("", "0-1", name="pretrain", command=command, params=350_000_000, micro_ms=120)
    eventually(lambda: "step 2" in rig.output(1))
    rig.submit("true", 7, name="finetune")
    for index in (0, 1):
        rig.occupy(index, stranger.pid)
    rig.sim("link", 4, "gen4 x1")
    rig.blamed("link")
    eventually(lambda: rig.column("utilization_percent")[:2] == [97, 97])
    rig.await_passes(1)  # The history needs a sample of that too.

    views = {
        "overview": "1",
        "card": "2",
        "topology": "3",
        "power": "4",
        "jobs": "5",
        "health": "6",
        "processes": "7",
        "cap": "4c300",
    }
    for size in ((120, 40), (80, 24)):
        async with dashboard(Pinned(str(rig.socket)), size) as viewer:
            for name, keys in views.items():
                file = FOLDER / f"{name}-{size[0]}x{size[1]}.txt"
                await viewer.press(*keys)
                if os.environ.get("UPDATE_SNAPSHOTS"):
                    await asyncio.sleep(1.5)
                    file.write_text(viewer.text + "\n")
                expected = file.read_text()
                with suppress(AssertionError):
                    await viewer.until(lambda: viewer.text + "\n" == expected, 15)  # noqa: B023
                assert viewer.text + "\n" == expected
