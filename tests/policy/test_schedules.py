"""Schedules on the calendar, and how they and fan curves are read."""

import datetime
import time

import pytest

from rigd.errors import BadInput
from rigd.model.config import load_config
from rigd.policy import schedule
from rigd.policy.power import energy

BERLIN = "CET-1CEST,M3.5.0,M10.5.0/3"


@pytest.fixture
def config(tmp_path, monkeypatch):
    def read(content):
        (tmp_path / "rigd.toml").write_text(content)
        return load_config(tmp_path / "rigd.toml")

    with monkeypatch.context() as patch:
        patch.setenv("TZ", BERLIN)
        time.tzset()
        yield read
    time.tzset()


def unix_s(date):
    return datetime.datetime.fromisoformat(date).timestamp()


@pytest.mark.parametrize(
    ("hours", "now", "applies", "until"),
    [
        ("22:00 07:00 sat", "2027-03-27 23:00+01:00", True, "2027-03-28 07:00+02:00"),
        ("22:00 07:00 Saturday", "2027-10-31 02:30+01:00", True, "2027-10-31 07:00+01:00"),
        ("22:00 07:00 sun", "2027-01-04 06:59+01:00", True, "2027-01-04 07:00+01:00"),
        ("22:00 07:00 weekdays", "2027-01-04 06:59+01:00", False, "2027-01-04 22:00+01:00"),
        ("02:30 04:00 sun", "2027-03-28 01:00+01:00", False, "2027-03-28 03:00+02:00"),
        ("02:15 02:45 sun", "2027-03-28 01:00+01:00", False, "2027-04-04 02:15+02:00"),
        ("12am 12am fri-mon", "2027-01-01 12:00+01:00", True, "2027-01-05 00:00+01:00"),
        ("0:00 24:00 mon-sun", "2027-01-01 12:00+01:00", True, None),
    ],
)
def test_a_schedule_goes_by_the_clock_on_the_wall(config, hours, now, applies, until):
    start, end, days = hours.split()
    read = config(f'[[schedule]]\nfrom = "{start}"\nto = "{end}"\ndays = "{days}"\nstart_jobs = false')
    found = schedule.with_outlook(read.schedules, unix_s(now), "")
    assert (not found.start_jobs, found.until_unix_s) == (applies, until and unix_s(until))


def test_of_several_the_strictest_and_the_last_price_hold_and_a_gap_is_priced_piece_by_piece(config):
    read = config("""
        energy.price_per_kwh = 0.5
        schedule = [
            {from = "22:00", to = "7:00", limit = 160, fan_max = 50, price_per_kwh = 0.1, start_jobs = false},
            {from = "23:00", to = "8:00", limit = 200, fan_max = 40, price_per_kwh = 0, start_jobs = false},
            {from = "23:00", to = "1:00", limit = "50%"},
        ]
    """)
    now = schedule.with_outlook(read.schedules, unix_s("2027-01-04 23:30+01:00"), "")
    assert (now.limits, now.fan_max_percent, now.price_per_kwh) == (("160 W", "50%"), 40, 0)
    assert now.jobs_start_unix_s == unix_s("2027-01-05 08:00+01:00")
    pieces = energy.priced(read, unix_s("2027-01-04 21:00+01:00"), unix_s("2027-01-05 09:00+01:00"), 1000)
    assert sum(used.cost for _, used in pieces) == pytest.approx(0.5 + 0.1 + 0.5)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('schedule = [{from = "25:00", to = "7:00", limit = 160}]', "no time of day"),
        ('schedule = [{from = "1:00", to = "7:00", limit = 160, days = ["t"]}]', "no day of the week"),
        ('schedule = [{from = "1:00", to = "7:00"}]', "changes nothing"),
        ('schedule = [{from = "1:00", to = "7:00", fan_max = 0.5}]', "no fan speed"),
        ("fans.curve = [[50, 80], [70, 40]]", "less fan at 70 C"),
        ("fans.curve = [[160, 80]]", "no point of a curve"),
        ("fans.curve = [[50, 0.3], [80, 1]]", "not a share"),
        ('fans.curve = [["30%", "50%"]]', "temperature in C and a speed"),
        ('fans.curve = [["30 C", "50 C"]]', "temperature in C and a speed"),
        ('fans.curve = ["30%", "50 C"]', "temperature in C and a speed"),
    ],
)
def test_a_mistake_is_named(config, content, cause):
    with pytest.raises(BadInput, match=f"(?i){cause}"):
        config(content)


@pytest.mark.parametrize("point", ['["30%", "50 C"]', '["30 %", 50]', '[30, "50°c"]', '["50 C", "30%"]'])
def test_the_units_of_a_curves_point_say_which_figure_is_which(config, point):
    read = config(f'fans.curve = [{point}]\n[[gpu]]\nid = "01:00.0"\ncurve = [{point}]')
    assert read.fans.curve == read.gpus[0].curve == ((50, 30),)
