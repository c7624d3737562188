"""Runs a script whose cases are pairs of forked ranks, and reads what each pair has left."""

import json
from types import SimpleNamespace

import torch

from support.harness import SCRIPTS, environment, run


def read_pairs(script, folder, device="cpu", on_demand=False):
    """With `on_demand` the script runs one case at a time, whose name is its argument."""

    def run_script(*names):
        result = run("python", SCRIPTS / script, *names, cwd=folder, env=environment(RIGD_TEST_DEVICE=device))
        assert result.returncode == 0, result.stderr

    if not on_demand:
        run_script()

    def read(name, how="patched"):
        own = folder / f"{name}.{how}"
        if on_demand and not own.exists():
            run_script(name)
        return SimpleNamespace(
            codes=json.loads((own / "codes").read_text()),
            said="".join(file.read_text() for file in sorted(own.glob("said*"))),
            ranks=[torch.load(file, "cpu") for file in sorted(own.glob("result*"))],
            observed=[json.loads(file.read_text()) for file in sorted(own.glob("observed?.json"))],
        )

    return read
