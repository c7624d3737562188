import json
import time

import pytest

from rigd.daemon.loop import REST_S
from rigd.model.readings import Sensors
from rigd.policy.power import heat
from support.harness import assert_refused, eventually

pytestmark = pytest.mark.virtual


def test_no_setting_changes_unasked(rig):
    rig.change(0, limit_w=123)
    eventually(lambda: rig.column("limit_w")[0] == 123)
    assert rig.ctl("run", "--gpus", "all", "--launcher", "none", "--", "true").returncode == 0
    assert rig.true_limits_w() == [123, 350, 350, 350]
    assert rig.column("persistence") == [False] * 4


def test_the_configured_limit_is_applied_and_clamped_for_each_board(start):
    config = '[power]\nlimit = "240 W"\n[[gpu]]\nid = "00000000:3E:00.0"\nname = "hot"\nlimit = "60%"'
    rig = start("mixed7", config)
    assert rig.true_limits_w() == rig.column("limit_w") == [240, 240, 240, 240, 210, 240, 180]
    assert rig.column("persistence") == [True] * 7
    assert "clamped to this board's range of 150 to 180 W" in rig.ctl("power").stdout


def test_power_set_lasts_and_reset_returns_to_the_configuration(start):
    rig = start(config='[[gpu]]\nid = "01:00.0"\nname = "left"\nlimit = 300')
    assert [card["limit_w"] for card in rig.json("power", "set", "240W")["gpus"]] == [240] * 4
    rig.json("power", "set", "--gpus", "left,3", "50%")
    assert rig.true_limits_w() == [175, 240, 240, 175]

    assert rig.stop() == 0
    assert rig.true_limits_w() == [175, 240, 240, 175]  # stopping leaves the cards capped
    for index in range(4):
        rig.change(index, limit_w=350, persistence=False)  # a reboot
    rig.start()
    assert rig.true_limits_w() == [175, 240, 240, 175]

    rig.json("power", "reset", "--gpus", "1")
    assert rig.true_limits_w() == [175, 350, 240, 175]
    rig.json("power", "reset")
    assert rig.true_limits_w() == [300, 350, 350, 350]

    # After a reset the card is the owner's again, while the configured one is still held.
    eventually(lambda: rig.column("cap")[2]["state"] == "none")
    rig.change(2, limit_w=111)
    rig.change(0, limit_w=111)
    eventually(lambda: rig.true_limits_w()[0] == 300 and rig.column("limit_w")[2] == 111)


def test_values_that_no_card_could_mean_change_nothing(rig):
    for value in ("0", "-5", "nan", "inf", "lots", "0%", "1e3"):
        assert_refused(rig.ctl("power", "set", value), 2, "No cap was changed")
    assert_refused(rig.ctl("power", "set", "240000"), 2, "milliwatts", "240")
    assert_refused(rig.ctl("power", "set", "240", "--gpus", "0,9"), 2, "no card 9")
    assert_refused(rig.ctl("power", "set"), 2, "power set WATTS")
    assert rig.true_limits_w() == [350] * 4


def test_a_cap_that_does_not_read_back_keeps_jobs_off_the_card(rig):
    rig.change(2, fault="deaf")
    result = rig.ctl("power", "set", "240")
    assert result.returncode == 1
    assert "the card reads back 350 W" in result.stdout
    job = rig.shell("true", gpus="2,")
    assert rig.job(job)["state"] == "queued"
    assert "not capped" in rig.job(job)["reason"]
    rig.change(2, fault=None)
    assert rig.ctl("wait", job).returncode == 0
    assert rig.true_limits_w() == [240] * 4


@pytest.mark.parametrize("why", ["denies permission", "no adjustable limit"])
def test_where_a_cap_cannot_be_set_jobs_run_and_are_told(start, why):
    unsupported = '["limit"]' if "adjustable" in why else "[]"
    rig = start(
        f'[[card]]\nbus_id = "01:00.0"\nmodel = "RTX 3060"\nlink = "gen3 x4"\nunsupported = {unsupported}'
    )
    rig.change(0, fault="denied")
    assert rig.ctl("power", "set", "120").returncode == 1
    result = rig.ctl("run", "--launcher", "none", "--", "true")
    assert result.returncode == 0
    assert "Not capped" in result.stderr
    assert why in result.stderr


@pytest.mark.real
def test_a_card_that_hangs_during_a_write_holds_up_no_other(rig):
    rig.change(1, fault="hung")
    answer = json.loads(rig.ctl("power", "set", "240", "--gpus", "0,1", "--json").stdout)
    assert [card["cap"]["state"] == "held" for card in answer["gpus"]] == [True, False]
    assert [rig.column("state")[index] for index in (0, 2, 3)] == ["idle"] * 3
    rig.change(1, fault=None)
    eventually(lambda: rig.true_limits_w() == [240, 240, 350, 350])


def test_a_cap_that_reaches_no_card_is_no_success(rig):
    rig.stop()
    rig.write("state/sim/mismatch", "")
    rig.start()
    assert rig.ctl("power", "set", "240").returncode == 1
    (rig.state / "sim/mismatch").unlink()
    eventually(lambda: rig.true_limits_w() == [240] * 4)


@pytest.mark.real
def test_drift_in_either_direction_is_undone_and_recorded(start):
    rig = start(config="[power]\nlimit = 240")
    follower = rig.spawn("events", "-f", "--json", "-n", 1)
    assert json.loads(follower.stdout.readline())["message"].endswith("was found at 350 W; setting 240 W")
    rig.change(0, limit_w=300)
    rig.change(1, limit_w=120)
    eventually(lambda: rig.true_limits_w() == [240] * 4)
    events = [json.loads(follower.stdout.readline()) for _ in range(2)]
    follower.kill()
    follower.communicate()
    events.sort(key=lambda event: event["gpus"])
    assert [(event["kind"], event["gpus"]) for event in events] == [
        ("drift", [f"0000:0{n}:00.0"]) for n in (1, 2)
    ]
    assert "changed from 240 to 300 W, not by rigd; setting 240 W" in events[0]["message"]
    assert "changed from 240 to 120 W" in events[1]["message"]

    rig.change(0, limit_w=300)  # another tool that keeps at it is counted, not listed
    eventually(lambda: "(2 times in a minute)" in rig.ctl("events").stdout)
    assert len(rig.events("drift")) == 3


def test_caps_and_persistence_come_back_after_a_driver_reload(start):
    rig = start(config="[power]\nlimit = 240")
    rig.hardware.reload_driver()
    eventually(lambda: rig.true_limits_w() == [240] * 4)
    assert all(rig.hardware.state(board).persistence for board in rig.hardware.boards)
    rig.change(2, persistence=False)
    eventually(lambda: rig.hardware.state(rig.hardware.boards[2]).persistence)


def test_a_5090_stops_at_its_floor_and_says_so(start):
    rig = start('[[card]]\nbus_id = "01:00.0"\nmodel = "RTX 5090"\nlink = "gen5 x4"')
    result = rig.ctl("power", "set", "240")
    assert (result.returncode, rig.true_limits_w()) == (0, [400])
    assert "clamped to this board's range of 400 to 575 W" in result.stdout


def test_a_hot_card_is_lowered_and_gets_back_the_limit_that_it_had(start, stranger):
    rig = start(config="[power]\nmax_temperature_c = 80")
    rig.occupy(0, stranger.pid)
    rig.change(0, limit_w=330, extra_heat_c=16)
    eventually(lambda: rig.true_limits_w()[0] < 330 and rig.column("temperature_c")[0] <= 80)
    assert "at or under 80 C" in rig.column("cap")[0]["reason"]
    assert rig.true_limits_w()[1:] == [350] * 3
    rig.change(0, extra_heat_c=-20)
    eventually(lambda: rig.true_limits_w()[0] == 330 and rig.column("cap")[0]["state"] == "none")
    assert ["over the ceiling" in event["message"] for event in rig.events("heat")] == [True, False]


def test_the_temperature_settles_without_hunting():
    """A card whose cooler lags by half a minute."""
    throttle, temperature_c, limits_w, temperatures_c = None, 60.0, [], []
    for now in range(1200):
        limit_w = throttle.limit_w if throttle else 350
        temperature_c += (30 + 0.2 * limit_w - temperature_c) / 30
        sensors = Sensors(power_w=limit_w, temperature_c=round(temperature_c))
        throttle = heat.step(throttle, sensors, 80, 100, 350, now)
        limits_w.append(limit_w)
        temperatures_c.append(round(temperature_c))
    assert max(temperatures_c) < 87
    assert len(set(limits_w[600:])) == 1
    assert 75 < temperatures_c[-1] <= 80


def test_only_a_power_set_that_names_a_card_raises_it_above_its_own_limit(start):
    rig = start(config='[[gpu]]\nid = "01:00.0"\nlimit = 170')
    assert "raises only if it names the card" in rig.ctl("power", "set", 240).stdout
    assert rig.true_limits_w() == [170, 240, 240, 240]
    rig.json("power", "reset", "--gpus", 3)
    assert rig.true_limits_w() == [170, 240, 240, 350]
    assert "above the card's [[gpu]] limit of 170 W" in rig.ctl("power", "set", 200, "--gpus", 0).stdout
    assert rig.true_limits_w() == [200, 240, 240, 350]


def test_reload_names_a_limit_that_a_stored_one_overrides(rig):
    rig.json("power", "set", 240, "--gpus", "0-1")
    rig.configure("[power]\nlimit = 200")
    said = rig.ctl("reload").stdout
    assert "in force" not in said and "rigctl power reset" in said
    assert "On cards 0-1, 240 W from `rigctl power set` holds, and not 200 W from [power] limit." in said
    assert rig.true_limits_w() == [240, 240, 200, 200]
    rig.json("power", "reset")
    assert "is in force" in rig.ctl("reload").stdout


def test_a_daemon_at_rest_holds_the_caps_and_answers_with_fresh_readings(start):
    rig = start(config="[power]\nlimit = 240")
    was_c = rig.column("temperature_c")[2]
    time.sleep(REST_S + 2.5)  # Any request would end the rest.
    rig.change(2, extra_heat_c=7)
    assert rig.column("temperature_c")[2] == was_c + 7
    draws_w = rig.client.call("GET", "history", seconds=REST_S + 1)["gpus"][0]["power_w"]
    assert None not in draws_w[-3:]
    time.sleep(REST_S + 1.5)
    rig.change(1, limit_w=350)
    eventually(lambda: rig.true_limits_w() == [240] * 4)
    assert "changed from 240 to 350 W" in rig.events("drift")[-1]["message"]
    assert (rig.findings(), rig.events("health")) == ([], [])
