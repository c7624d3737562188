"""`run --power` and `--clock`."""

import pytest

from support.harness import assert_refused, cards_toml, eventually

pytestmark = pytest.mark.virtual

TRUE = "--launcher", "none", "--", "true"


@pytest.mark.parametrize("end", ["success", "failure", "cancel", "supervisor killed", "daemon away"])
@pytest.mark.real
def test_both_are_undone_however_the_job_ends(rig, end):
    rig.change(1, limit_w=222)  # the owner's own doing
    eventually(lambda: rig.column("limit_w")[1] == 222)
    script = f"while [ ! -e go ]; do sleep 0.05; done; exit {int(end == 'failure')}"
    job = rig.shell(script, "0-1", "--power", "300W", "--clock", "1500MHz")
    assert rig.job(job)["state"] == "running"
    assert rig.true_limits_w() == [300, 300, 350, 350]
    assert rig.true_clocks_mhz() == [1500, 1500, None, None]

    if end == "cancel":
        rig.ctl("cancel", job)
    elif end == "supervisor killed":
        rig.supervisors()[0].kill()
    elif end == "daemon away":
        rig.stop(kill=True)
        rig.write("go", "")
        eventually((rig.state / "jobs/1/outcome.json").exists)
        rig.start()
    else:
        rig.write("go", "")
    rig.ctl("wait", job)
    assert rig.true_limits_w() == [350, 222, 350, 350]
    assert rig.true_clocks_mhz() == [None] * 4
    eventually(lambda: {cap["state"] for cap in rig.column("cap")} == {"none"})


def test_they_last_through_a_restart_and_a_driver_reload(rig, stranger):
    job = rig.hold("go", "0,", "--power", "50%", "--clock", 1200)
    rig.occupy(0, stranger.pid)
    assert rig.stop() == 0
    assert (rig.true_limits_w()[0], rig.true_clocks_mhz()[0]) == (175, 1200)
    rig.start()
    rig.json("power", "set", "300", "--gpus", "1")
    assert rig.column("power_w")[0] < 175 * 0.9  # the lock takes it lower than the cap does
    rig.hardware.reload_driver()
    eventually(lambda: (rig.true_limits_w()[0], rig.true_clocks_mhz()[0]) == (175, 1200))
    rig.release("go", job)
    assert (rig.true_limits_w()[0], rig.true_clocks_mhz()[0]) == (350, None)


def test_a_lock_that_is_lost_under_load_is_made_again(rig, stranger):
    rig.hold("go", "0,", "--clock", 1200)
    rig.occupy(0, stranger.pid)
    rig.change(0, clock_mhz=None)
    eventually(lambda: rig.true_clocks_mhz()[0] == 1200)
    assert "lost its clock lock of 1200 MHz" in rig.events("drift")[0]["message"]
    assert rig.true_limits_w() == [350] * 4


def test_power_stays_within_the_owners_limit_the_board_and_the_budget(start):
    supply = '[[psu]]\nname = "left"\nwatts = 325\ngpus = ["04:00.0"]\n'
    rig = start(
        config=f'[power]\nlimit = 240\njob_limit = 360\n[[gpu]]\nid = "02:00.0"\nlimit = 200\n{supply}'
    )
    job = rig.hold("go", "all", "--power", 400, "--clock", 4000)
    assert rig.true_limits_w() == [350, 200, 360, 260]
    assert rig.true_clocks_mhz() == [2100] * 4
    assert "200 W from [[gpu]] limit, which --power of job 1 cannot pass" in rig.ctl("show", job).stdout
    rig.json("power", "set", "180")
    assert rig.true_limits_w() == [180] * 4
    rig.json("power", "reset")
    rig.release("go", job)
    assert rig.true_limits_w() == [240, 200, 240, 100]


def test_without_a_job_limit_the_limit_binds(start):
    rig = start(config="[power]\nlimit = 240")
    assert "limited to 150 W" in rig.ctl("plan", "--power", 150).stdout
    rig.hold("go", 1, "--power", 300)
    assert rig.true_limits_w() == [240] * 4


@pytest.mark.parametrize("option", [("--power", 200), ("--clock", 1500)])
def test_a_job_does_not_run_without_the_cap_that_it_asked_for(rig, option):
    rig.change(0, fault="denied")
    result = rig.ctl("run", "--gpus", "0-1", *option, "--launcher", "none", "--", "touch", "ran")
    assert result.returncode == 125
    assert "denies permission" in result.stderr
    assert not (rig.folder / "ran").exists()
    eventually(lambda: (rig.true_limits_w(), rig.true_clocks_mhz()) == ([350] * 4, [None] * 4))
    eventually(lambda: rig.status()["warnings"] == [])


def test_a_card_without_clock_locks_fails_only_the_job_that_asks(start):
    rig = start(cards_toml(1, extra='unsupported = ["clocks"]'))
    result = rig.ctl("run", "--clock", 1500, *TRUE)
    assert (result.returncode, "does not support" in result.stderr) == (125, True)
    assert rig.ctl("run", *TRUE).returncode == 0


def test_values_that_make_no_sense_start_no_job(rig):
    assert_refused(rig.ctl("run", "--power", "240000", *TRUE), 2, "milliwatts")
    assert_refused(rig.ctl("run", "--power", "nan", *TRUE), 2, "No job was started")
    assert_refused(rig.ctl("run", "--power", "auto", *TRUE), 2, "power tune")
    for clock in ("0", "1.5", "1500000", "fast"):
        assert_refused(rig.ctl("run", "--clock", clock, *TRUE), 2, "300 to 4000 MHz")
    assert rig.json("jobs")["jobs"] == []
