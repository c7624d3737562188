"""The result of `power tune`, as a table, a plot and advice."""

import shutil
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from rigd.base import text
from rigd.cli.common import label_simulated, print_table, say

if TYPE_CHECKING:
    from rigd.client import records

PLOT_ROWS = 13
PLOT_COLUMNS = 64
UNSTEADY = 0.05
SLIGHT_MARGIN = 0.001


class _CapRow(NamedTuple):
    """The mean of all the measurements at one cap."""

    limit_w: float
    steps: int
    step_s: float
    step_j: float


def print_tuning(job: "records.JobAnswer") -> None:
    tuning = job["tuning"]
    assert tuning
    points = _merged(tuning["points"])
    top_s, top_j = points[0].step_s, points[0].step_j
    label_simulated(job)
    print_table(
        ("CAP", "STEP", "SPEED", "DRAW", "J/STEP", "ENERGY", "STEPS"),
        (
            (
                text.figure(point.limit_w, " W"),
                text.duration(point.step_s),
                f"{top_s / point.step_s:.0%}",
                text.figure(point.step_j / point.step_s, " W"),
                f"{point.step_j:,.{0 if top_j > 1000 else 1 if top_j > 10 else 3}f}",
                f"{point.step_j / top_j:.0%}",
                str(point.steps),
            )
            for point in points
        ),
    )
    if not (tuning["auto_w"] and tuning["least_energy"] and tuning["lowest_within_slowdown"]):
        return
    speeds = [(point.limit_w, top_s / point.step_s) for point in points]
    energies = [(point.limit_w, point.step_j / top_j) for point in points]
    top = text.figure(points[0].limit_w, " W")
    say(
        "", f"o speed and * joules per step, against those at {top}", *_plot({"o": speeds, "*": energies}), ""
    )
    within = f"{tuning['settings']['max_slowdown'] * 100:g}%"
    say(
        f"Least energy: {_describe(tuning['least_energy'])}.",
        f"Lowest cap within {within} of full speed: {_describe(tuning['lowest_within_slowdown'])}.",
    )
    _say_margin(tuning["lowest_within_slowdown"], points[0].limit_w)
    at_top_s = [point["step_s"] for point in tuning["points"] if point["limit_w"] == points[0].limit_w]
    if (spread := max(at_top_s) / min(at_top_s) - 1) > UNSTEADY:
        say(f"The job is unsteady: two measurements at {top} differ by {spread:.0%}. Try a longer --seconds.")
    if not tuning["complete"]:
        say("The script ended before the sweep did, so these are coarse, and a lower cap may be better.")
    if job["state"] == "succeeded":
        auto = text.figure(tuning["auto_w"], " W")
        say(f"`rigctl run --power auto` gives it {auto}, the least energy within {within}.")


def _merged(points: "Sequence[records.Point]") -> list[_CapRow]:
    """Returns one row for each cap, the highest first."""
    rows = []
    for limit_w in sorted({point["limit_w"] for point in points}, reverse=True):
        same = [point for point in points if point["limit_w"] == limit_w]
        steps = sum(point["steps"] for point in same)
        step_s = sum(point["step_s"] * point["steps"] for point in same) / steps
        step_j = sum(point["power_w"] * point["step_s"] * point["steps"] for point in same) / steps
        rows.append(_CapRow(limit_w, steps, step_s, step_j))
    return rows


def _describe(pick: "records.Pick") -> str:
    saving, slowdown = pick["energy_saving"], pick["slowdown"]
    return (
        f"{text.figure(pick['limit_w'], ' W')}, with {abs(saving):.0%} {'less' if saving >= 0 else 'more'} "
        f"energy and steps {abs(slowdown):.1%} {'longer' if slowdown >= 0 else 'shorter'}"
    )


def _say_margin(pick: "records.Pick", top_w: float) -> None:
    if pick["limit_w"] == top_w:
        say("No lower cap is surely within that. If the job is noisy, a longer --seconds may find one.")
    elif (at_most := pick.get("slowdown_at_most")) and (
        margin := at_most - pick["slowdown"]
    ) >= SLIGHT_MARGIN:
        say(f"That cap leaves {margin:.1%} for the noise that was measured. A longer --seconds needs less.")


def _plot(series: dict[str, list[tuple[float, float]]]) -> list[str]:
    """Plots shares against watts, and joins each series by dots."""
    columns = max(24, min(PLOT_COLUMNS, shutil.get_terminal_size().columns - 10))
    limits_w, shares = zip(*(point for points in series.values() for point in points), strict=True)
    low_w, high_w, low, high = min(limits_w), max(limits_w), min(shares), max(*shares, min(shares) + 0.12)
    grid = [[" "] * columns for _ in range(PLOT_ROWS)]

    def cell(limit_w: float, share: float) -> tuple[int, int]:
        row = round((high - share) / (high - low) * (PLOT_ROWS - 1))
        return row, round((limit_w - low_w) / (high_w - low_w) * (columns - 1))

    for points in series.values():
        for (from_w, start), (to_w, end) in pairwise(points):
            for part in (n / columns for n in range(columns)):
                row, column = cell(from_w + (to_w - from_w) * part, start + (end - start) * part)
                grid[row][column] = "."
    for mark, points in series.items():
        for row, column in (cell(*point) for point in points):
            grid[row][column] = mark if grid[row][column] in f" .{mark}" else "@"
    labels = (
        f"{high - (high - low) * n / (PLOT_ROWS - 1):.0%}" if n % 3 == 0 else "" for n in range(PLOT_ROWS)
    )
    lines = [f"{label:>5} |{''.join(row)}".rstrip() for label, row in zip(labels, grid, strict=True)]
    left, middle, right = (text.figure(w, " W") for w in (low_w, (low_w + high_w) / 2, high_w))
    return [
        *lines,
        f"{'':6}+{'-' * columns}",
        f"{'':7}{left}{middle:^{columns - len(left) - len(right)}}{right}",
    ]
