"""Fans: steering, and their release however rigd ends."""

import os
import signal
import time

import pytest

from support.harness import BIN, alive, cards_toml, eventually, run

CURVE = "[fans]\ncurve = [[50, 30], [70, 60], [80, 100]]\n"
ALWAYS = '[[schedule]]\nfrom = "00:00"\nto = "24:00"\n'


def fans(rig):
    return [rig.hardware.state(board).fan_percent for board in rig.hardware.boards]


def test_a_curve_steers_the_fans_identify_overrides_it_and_every_end_gives_them_back(start):
    rig = start(cards_toml(2), CURVE + '[[gpu]]\nid = "02:00.0"\ncurve = [[0, "45%"]]')
    eventually(lambda: fans(rig) == [30, 45])
    rig.occupy(0, os.getpid())
    eventually(lambda: 60 < fans(rig)[0] < 100)
    with rig.spawn("gpu", "identify", 1, "--seconds", 1):
        eventually(lambda: fans(rig)[1] == 100)
    eventually(lambda: fans(rig)[1] == 45)
    rig.change(1, extra_heat_c=500)  # That is no temperature.
    eventually(lambda: fans(rig)[1] is None)
    rig.change(1, extra_heat_c=0)
    rig.stop()
    assert fans(rig) == [None, None]
    assert None not in fans(rig.start())
    rig.stop(kill=True)
    eventually(lambda: fans(rig) == [None, None], 5)
    worker = rig.start().worker()
    worker.suspend(), rig.stop(kill=True), worker.kill()  # systemd kills both at once.
    assert None not in fans(rig)
    assert (
        run(
            BIN / "rigd", "--release-fans", "--sim", rig.folder / "rig.toml", "--state-dir", rig.state
        ).returncode
        == 0
    )
    assert fans(rig) == [None, None]
    rig.start().configure("")
    rig.ctl("reload")
    assert fans(rig) == [None, None]


@pytest.mark.slow
def test_a_hung_daemon_loses_the_fans_and_takes_them_again(start):
    rig = start(cards_toml(1), CURVE)
    assert fans(rig) == [30]
    os.kill(rig.process.pid, signal.SIGSTOP)
    try:
        eventually(lambda: fans(rig) == [None])
    finally:
        os.kill(rig.process.pid, signal.SIGCONT)
    eventually(lambda: fans(rig) == [30])


@pytest.mark.parametrize("curve", ["", CURVE])
@pytest.mark.virtual
def test_a_hot_card_under_a_fan_ceiling_gets_a_lower_cap_first(start, curve):
    rig = start(cards_toml(2), curve + ALWAYS + 'fan_max = "40%"')
    rig.occupy(0, os.getpid())
    eventually(lambda: rig.true_limits_w()[0] < 350)
    eventually(lambda: fans(rig) == [40, 30 if curve else None])  # A pass sets the caps before the fans.
    rig.change(0, extra_heat_c=40)
    eventually(lambda: fans(rig)[0] == 100)
    rig.change(0, extra_heat_c=0)
    rig.configure("")
    rig.ctl("reload")
    eventually(lambda: (fans(rig), rig.true_limits_w()) == ([None, None], [350, 350]))


@pytest.mark.virtual
def test_fans_that_cannot_be_set_are_named(start):
    rig = start(cards_toml(1, extra='unsupported = ["fan"]'), CURVE)
    assert "The fans of card 0 (0000:01:00.0) cannot be set" in rig.ctl("status").stdout


@pytest.mark.parametrize("config", [CURVE, ALWAYS + 'fan_max = "50%"'])
@pytest.mark.virtual
def test_a_thermal_slowdown_gets_full_speed_and_its_finding_names_the_setting(start, config):
    rig = start(cards_toml(1), config)
    rig.occupy(0, os.getpid())
    eventually(lambda: fans(rig)[0])
    rig.sim("thermal", 0)
    eventually(lambda: "has set its fans to 100%" in rig.blamed("thermal")["advice"])
    rig.sim("clear", 0)
    eventually(lambda: not rig.findings())
    time.sleep(2)
    assert fans(rig) == [100]


def test_identify_under_a_ceiling_leaves_idle_fans_to_the_card(start):
    rig = start(cards_toml(1), ALWAYS + 'fan_max = "50%"')
    with rig.spawn("gpu", "identify", 0, "--seconds", 2):
        eventually(lambda: fans(rig) == [100])
    rig.await_passes(2)
    assert fans(rig) == [None]


@pytest.mark.slow
@pytest.mark.virtual
def test_a_fan_that_stands_still_is_raised_or_reported(start):
    rig = start(cards_toml(3), CURVE + '[[gpu]]\nid = "03:00.0"\ncurve = [[0, 0]]')
    rig.occupy(2, os.getpid())
    rig.sim("fan", 0, 48), rig.sim("fan", "1,2")
    eventually(lambda: len(rig.findings("fail")) == 2 and fans(rig)[0] >= 48)
    assert [(f["check"], f["gpus"]) for f in rig.findings("warn")] == [("fan", ["0000:01:00.0"])]
    assert fans(rig)[0] < 70 and fans(rig)[2] is None
    eventually(lambda: fans(rig)[1] == 100)


@pytest.mark.parametrize("is_upgraded", [False, True])
@pytest.mark.parametrize("trouble", ["silent card", "terminated worker", "frozen worker"])
def test_a_stop_releases_the_fans_whatever_else_goes_wrong(start, trouble, is_upgraded):
    rig = start(cards_toml(2), CURVE)
    assert fans(rig) == [30, 30]
    if is_upgraded:
        rig.sim("mismatch")
    if trouble == "terminated worker":
        rig.worker().terminate()
    else:
        rig.change(0, fault="hung") if trouble == "silent card" else rig.worker().suspend()
        eventually(lambda: rig.column("state")[0] == "unresponsive")
    rig.process.terminate()
    if trouble == "silent card":
        time.sleep(4)
        rig.change(0, fault=None)
    assert (rig.process.wait(30), fans(rig)) == (0, [None, None])


def test_the_worker_of_a_killed_daemon_waits_for_a_silent_card(start):
    rig = start(cards_toml(1), CURVE)
    worker = rig.worker()
    rig.change(0, fault="hung")
    rig.stop(kill=True)
    time.sleep(4)
    rig.change(0, fault=None)
    eventually(lambda: not alive(worker.pid))
    assert fans(rig) == [None]


def test_the_fans_are_released_when_a_card_goes_to_vfio_after_a_driver_upgrade(start):
    rig = start(cards_toml(2), CURVE)
    rig.sim("mismatch"), rig.sim("vfio", 1)
    eventually(lambda: fans(rig) == [None, None], 10)
    assert rig.stop() == 0


@pytest.mark.slow
def test_a_new_process_releases_the_fans_of_a_frozen_worker(start):
    rig = start(cards_toml(1), CURVE)
    (worker := rig.worker()).suspend()
    eventually(lambda: fans(rig) == [None])
    worker.resume()
    eventually(lambda: fans(rig) == [30])


@pytest.mark.slow
def test_fans_that_nothing_can_release_are_a_failure_until_the_next_boot(start):
    rig = start(cards_toml(1), CURVE)
    rig.sim("mismatch")
    rig.worker().kill()
    assert (rig.blamed("fan_control")["severity"], fans(rig)) == ("fail", [30])
    assert rig.stop() == 1 and "cannot return the fans" in rig.log.splitlines()[-2]
    release = run(BIN / "rigd", "--release-fans", "--sim", rig.folder / "rig.toml", "--state-dir", rig.state)
    assert (release.returncode, "cannot return the fans" in release.stderr) == (1, True)
    rig.configure("")
    rig.hardware.power_cycle()
    assert (rig.start().findings(), rig.stop()) == ([], 0)
