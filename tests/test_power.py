import json

import pytest

from harness import assert_refused, eventually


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


@pytest.mark.parametrize("why", ["run rigd as root", "no adjustable limit"])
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


def test_limits_over_a_budget_are_reported_with_one_that_fits(start):
    rig = start("rack26", "[power]\nlimit = 240")
    warnings = rig.status()["warnings"]
    assert len(warnings) == 3
    assert "2,133 W, over its budget of 1,920 W" in warnings[0]
    assert "216 W a card would fit" in warnings[0]
    assert rig.json("power", "set", "216")["warnings"] == []
