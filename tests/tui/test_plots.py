"""Graphs as text."""

import random
import re

import pytest

from rigd_tui import ink, plots
from rigd_tui.plots import Ends, Plot, Trace


def drawn(*traces, width=26, height=7, reach=(0, 1)):
    lines = plots.draw(Plot("x", traces, Ends("", ""), reach=reach), width, height)
    return [ink.plain(line)[plots.GUTTER :] for line in lines[1:-2]]


@pytest.mark.parametrize(
    ("low", "high", "ticks"),
    [
        (0, 240, [0, 100, 200, 300]),
        (0, 100, [0, 25, 50, 75, 100]),
        (23, 83, [20, 40, 60, 80, 100]),
        (0, 0, None),
    ],
)
def test_the_scale_has_round_values(low, high, ticks):
    assert plots.round_ticks(low, high, 4) == (ticks or [0, 0.25, 0.5, 0.75, 1])


def test_a_gap_is_not_bridged():
    rows = drawn(Trace([0] * 15 + [None] * 10 + [1] * 15, "ok"))
    assert all(row[8:12] == "    " for row in rows)
    assert re.fullmatch(r"\S{8} +", rows[-1]) and re.fullmatch(r" +\S{8}", rows[0])


def test_a_limit_is_drawn_as_it_was_at_each_moment():
    rows = drawn(Trace([400] * 20 + [200] * 20, "warn", is_dotted=True), height=11)
    assert [(bool(row[:10].strip()), bool(row[10:].strip())) for row in rows if row.strip()] == [
        (True, False),
        (False, True),
    ]


def test_a_short_peak_stays_in_sight_among_many_values():
    values = [0] * 500 + [1] + [0] * 219
    assert drawn(Trace(values, "ok", is_peak=True))[0].strip()
    assert not drawn(Trace(values, "ok"))[0].strip()


def test_any_values_fit_any_size():
    pick = random.Random(0)
    for _ in range(300):
        scale, offset = 10 ** pick.uniform(-9, 12), pick.choice((0, -1, 1e3))
        values = [pick.choice((None, pick.random() * scale + offset)) for _ in range(pick.randint(0, 300))]
        reach = [each for each in values if each is not None][:1] or [0]
        width, height = pick.randint(24, 200), pick.randint(5, 50)
        lines = plots.grid([Plot("x", [Trace(values, "ok")], Ends("a", "b"), reach=reach)] * 3, width, height)
        assert len(lines) <= height and all(ink.width_of(line) <= width for line in lines)
