"""`pytest -m gpu -s` runs the self-test on real cards, and prints its report.

It uses the daemon that is running, or else starts one. With RIGD_TEST_READ_ONLY=1 it changes no setting.
"""

import json
import os
import subprocess
from contextlib import ExitStack

import pytest

from support.harness import BIN, environment, eventually, pair_toml, run

SETTINGS = ("cap", "clocks", "fans")


def selftest(env, *options):
    done = subprocess.run([BIN / "rigctl", "selftest", "--json", *options], env=env, stdout=subprocess.PIPE)
    report = json.loads(done.stdout)
    print(json.dumps(report, indent=2))
    return done.returncode, report, {step["step"]: step["outcome"] for step in report["steps"]}


@pytest.mark.gpu
@pytest.mark.timeout(1800)
def test_all_that_the_simulator_stands_in_for_works_on_real_cards(folder):
    if not os.path.exists("/dev/nvidiactl"):
        pytest.skip("there is no NVIDIA driver")
    read_only, env = bool(os.environ.get("RIGD_TEST_READ_ONLY")), environment()
    with ExitStack() as stack:
        if run(BIN / "rigctl", "status").returncode:
            (folder / "rigd.toml").write_text("[bench]\nauto = false\n")
            folder.chmod(0o755)
            own = ["--config", "rigd.toml", "--state-dir", "state", "--socket", "sock"]
            stack.callback(stack.enter_context(subprocess.Popen([BIN / "rigd", *own], cwd=folder)).terminate)
            env["RIGD_SOCKET"] = str(folder / "sock")
            eventually(lambda: not run(BIN / "rigctl", "status", env=env).returncode)
        code, report, outcomes = selftest(env, *["--read-only"] * read_only)
    assert (code, report["simulated"]) == (0, False)
    may_skip = SETTINGS if read_only else ("fans",)
    assert [name for name, outcome in outcomes.items() if outcome != "ok" and name not in may_skip] == []


@pytest.mark.slow
@pytest.mark.preload("torch")
def test_the_self_test_leaves_the_cards_as_they_were_and_does_not_pass_the_cpu_for_a_card(start):
    rig = start(pair_toml("gen4 x4"))
    code, report, outcomes = selftest(rig.env())
    assert (code, report["simulated"]) == (0, True)
    assert list(outcomes.values()) == ["ok"] * 5 + ["skipped"] * 3
    assert [line.split(":")[0] for line in report["steps"][5]["lines"] if line.startswith("Measured")] == [
        f"Measured {method} through {transport}"
        for transport in ("gloo", "shared host memory")
        for method in ("exact", "bf16", "fp16", "int8", "int4")
    ]
    assert any(line.startswith("Through shared host memory: ") for line in report["steps"][4]["lines"])
    assert (rig.true_limits_w(), rig.true_clocks_mhz()) == ([350, 350], [None, None])
    assert rig.hardware.state(rig.hardware.boards[0]).fan_percent is None
    assert "GPU-" not in json.dumps(report)


@pytest.mark.slow
@pytest.mark.preload("torch")
def test_the_self_test_fails_on_a_card_that_ignores_its_cap_or_changes_bytes(start):
    rig = start(pair_toml("gen4 x4"))
    rig.sim("deaf", 0)
    rig.sim("corrupt", 1)
    code, _, outcomes = selftest(rig.env(), "--python", "/bin/false")
    assert (code, outcomes["nvml"], outcomes["cap"], outcomes["probes"]) == (1, "ok", "failed", "failed")
