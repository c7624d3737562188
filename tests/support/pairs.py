"""Runs a script whose cases are pairs of forked ranks, and reads what each pair has left."""

import json
from types import SimpleNamespace

import torch

from support.harness import SCRIPTS, environment, run


def read_pairs(script, folder, device="cpu"):
    result = run("python", SCRIPTS / script, cwd=folder, env=environment(RIGD_TEST_DEVICE=device))
    assert result.returncode == 0, result.stderr

    def read(name, how="patched"):
        own = folder / f"{name}.{how}"
        return SimpleNamespace(
            codes=json.loads((own / "codes").read_text()),
            said="".join(file.read_text() for file in sorted(own.glob("said*"))),
            ranks=[torch.load(file, "cpu") for file in sorted(own.glob("result*"))],
            observed=[json.loads(file.read_text()) for file in sorted(own.glob("observed?.json"))],
        )

    return read
