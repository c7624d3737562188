"""Accumulation and the trial timing, on a stand-in for CUDA graphs, which overwrite their outputs."""

import re

import pytest

from support.harness import SCRIPTS, pair_toml

pytestmark = [pytest.mark.preload("torch"), pytest.mark.slow]

AUTO = ("--accum", "auto", "--max-accum", 3, "--efficiency", 0.9999)


def results(start, loop, *flags):
    done = start(pair_toml("gen3 x1")).ctl("run", SCRIPTS / "graphs.py", "--gpus", 2, *flags, "--", loop)
    assert done.returncode == 0, done.stdout
    assert not flags or "k = 3" in done.stdout
    return re.findall(r"^result .*", done.stdout, re.MULTILINE)


def test_the_stand_in_spoils_a_gradient_that_is_kept_over_a_replay(start):
    replayed, ordinary = results(start, "naive")
    assert replayed != ordinary and "nan" not in ordinary


@pytest.mark.parametrize(
    ("loop", "flags"), [("plain", AUTO), ("accelerate", ("--accum", 3)), ("rigd.train", AUTO)]
)
def test_a_replayed_model_trains_as_an_ordinary_one(start, loop, flags):
    replayed, ordinary = results(start, loop, *flags)
    assert replayed == ordinary and "nan" not in ordinary
