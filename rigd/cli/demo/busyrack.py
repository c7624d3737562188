"""The rig of `rigctl demo --top`: rack26 with a month of history, a queue, a bad riser and a dusty card."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rigd.cli.common import note
from rigd.cli.demo.demorig import throwaway_rig
from rigd.cli.probing import follow_probe
from rigd.client import Client

BUSES = [f"{slot + n:02x}" for slot in (0x00, 0x20, 0x40, 0x60, 0x80, 0xA0, 0xC0) for n in (1, 2, 3, 4)][:26]
BAD_CARD, DUSTY_CARD = "13", "5"
# Each has a name, cards and GiB on each card. Twenty ranks of real training would swamp a laptop.
FAKE_JOBS = (
    ("llama-8b-sft", "0-7", 21),
    ("sdxl-lora", "8-11", 17),
    ("whisper-distil", "16-21", 12),
    ("eval-suite", "22,", 6),
    ("llama-8b-dpo", "0-7", 21),
    ("vit-pretrain", "12", 19),
)


@contextmanager
def running() -> Iterator[str]:
    """Starts the rig and its jobs, and yields the daemon's socket."""
    names = (
        f'[[gpu]]\nid = "{bus}:00.0"\nname = "shelf{n // 8 + 1}-{"abcdefgh"[n % 8]}"\n'
        for n, bus in enumerate(BUSES)
    )
    config = '[power]\nlimit = 200\n[energy]\nprice_per_kwh = 0.3\ncurrency = "EUR"\n' + "".join(names)
    with throwaway_rig("rack26", config) as socket:
        client = Client(socket)
        note("building a SIMULATED rack of 26 cards, and measuring its links.")
        client.call("POST", "sim", {"fault": "link", "gpus": BAD_CARD, "value": "gen4 x1"})
        client.call("POST", "sim", {"fault": "dust", "gpus": DUSTY_CARD})
        client.call("POST", "sim", {"fault": "history"})
        follow_probe(client, client.call("POST", "probes", {"kind": "links"}))
        job = {"cwd": os.getcwd(), "env": dict(os.environ)}
        training = [sys.executable, "train.py", "--steps", "1000000", "--log-every", "5"]
        client.call(
            "POST",
            "jobs",
            {**job, "command": training, "gpus": "24-25", "name": "tiny-gpt", "uses_helper": True},
        )
        for name, gpus, gib in FAKE_JOBS:
            command = [sys.executable, "-m", "rigd.sim.fake_job", str(gib)]
            client.call(
                "POST", "jobs", {**job, "command": command, "launcher": "none", "gpus": gpus, "name": name}
            )
        yield socket
