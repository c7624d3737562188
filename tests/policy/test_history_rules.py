"""Merging frames, placing boots, and the findings that compare a card with its past."""

import argparse
import random
from datetime import datetime

import pytest

from rigd.cli import moments
from rigd.host.processes import container_in
from rigd.model.energy import Used
from rigd.model.history import Boot, CardRecord, Frame, Gauges
from rigd.policy.health import dust
from rigd.policy.health.dust import Hour
from rigd.policy.history import merging, timeline

DAY_S, YEAR_S = 86_400, 365 * 86_400


def test_merging_in_stages_keeps_means_peaks_and_counts():
    pick = random.Random(0)
    samples = [(pick.randint(1, 5), pick.uniform(20, 450), pick.randint(0, 3)) for _ in range(600)]
    frames = [
        merging.stretch(
            Frame(1, {"a": CardRecord(1, Gauges(watts), None, errors, 1)}, {}, {}, Used(7)), seconds
        )
        for seconds, watts, errors in samples
    ]
    frames[100] = Frame(3, {"a": CardRecord(faults=1)})  # The card did not answer.
    del samples[100]
    whole = merging.merge([merging.merge(frames[first : first + 10]) for first in range(0, 600, 10)])
    card, answered_s = whole.cards["a"], sum(seconds for seconds, _, _ in samples)
    assert card.mean.power_w == pytest.approx(sum(s * w for s, w, _ in samples) / answered_s, abs=0.25)
    assert (card.peak.power_w, card.peak.fan_percent) == (max(watts for _, watts, _ in samples), None)
    assert (card.seconds, card.throttled_s, whole.seconds) == (answered_s, answered_s, answered_s + 3)
    assert (card.link_errors, card.faults) == (sum(errors for _, _, errors in samples), 1)
    assert whole.cards_used.energy_j == 7 * 599


@pytest.mark.parametrize(
    ("errors_s", "starts_s"),
    [
        ((0, 0, 0, 0), [0, -2000, -4000, -6000]),
        ((0, 0, 0, -50 * YEAR_S), [0, -1000, -3000, -5000]),
        ((0, 0, -50 * YEAR_S, 0), [0, -3000, -4000, -6000]),
        ((0, 0, 10 * YEAR_S, 0), [0, -1000, -4000, -6000]),
    ],
    ids=["right", "behind now", "was behind", "was ahead"],
)
def test_a_boot_with_a_wrong_date_stays_in_order_and_moves_no_other(errors_s, starts_s):
    boots = [Boot(n, "", 0, 1.8e9 + 2000 * n + error_s, 1000) for n, error_s in enumerate(errors_s)]
    assert [placed.start_s for placed in timeline.place(boots)] == starts_s


def hours(count, own, others, seed):
    pick = random.Random(seed)

    def hour(power_w, fan_percent, temperature_c, room_c):
        return Hour(
            power_w + pick.random(), fan_percent, temperature_c + room_c + pick.random(), power_w > 100
        )

    rooms_c = (pick.uniform(-4, 4) for _ in range(count))
    return [{"own": hour(*own, room_c), **{n: hour(*others, room_c) for n in "abc"}} for room_c in rooms_c]


BUSY, IDLE = (240, 60, 65), (20, 0, 30)


@pytest.mark.parametrize(
    ("own", "others", "others_before", "is_found"),
    [
        pytest.param((240, 60, 75), BUSY, BUSY, True, id="dust"),
        pytest.param((240, 75, 74), BUSY, BUSY, True, id="dust, and a faster fan"),
        pytest.param((240, 60, 75), IDLE, IDLE, True, id="dust beside idle cards"),
        pytest.param((240, 60, 75), (240, 60, 75), BUSY, False, id="a warm room"),
        pytest.param((240, 60, 75), (20, 0, 40), IDLE, False, id="a warm room and idle cards"),
        pytest.param((240, 60, 75), (240, 80, 66), BUSY, False, id="a warm room that other fans make up for"),
        pytest.param((240, 60, 75), BUSY, IDLE, False, id="the neighbours have begun to work"),
        pytest.param((240, 60, 65), (240, 60, 55), BUSY, False, id="only the others are cooler"),
        pytest.param((300, 60, 75), BUSY, BUSY, False, id="more watts"),
        pytest.param((240, 40, 75), BUSY, BUSY, False, id="a slower fan"),
        pytest.param((240, 60, 67), BUSY, BUSY, False, id="two degrees"),
    ],
)
def test_only_a_card_that_alone_has_become_hotter_is_found(own, others, others_before, is_found):
    for seed in range(20):
        recent, earlier = hours(20, own, others, seed), hours(100, BUSY, others_before, seed + 100)
        assert (dust.find_rise("own", recent, earlier) is not None) == is_found, seed


def test_a_card_without_neighbours_or_one_that_has_been_cleaned_gets_no_note():
    dusty, earlier = hours(20, (240, 60, 75), BUSY, 0), hours(100, BUSY, BUSY, 1)
    assert dust.find_rise("own", dusty + hours(3, BUSY, BUSY, 2), earlier) is None
    assert dust.find_rise("own", [{"own": hour["own"]} for hour in dusty], earlier) is None


@pytest.mark.parametrize(
    ("typed", "moment"),
    [
        ("12h", "01-05 19:30"),
        (" 12 Hours ago", "01-05 19:30"),
        ("1h30m", "01-06 06:00"),
        ("7d", "12-30 07:30"),
        ("22:00", "01-05 22:00"),
        ("7:00", "01-06 07:00"),
        ("10 pm", "01-05 22:00"),
        ("midnight", "01-06 00:00"),
        ("today", "01-06 00:00"),
        ("yesterday", "01-05 00:00"),
        ("yesterday 18:00", "01-05 18:00"),
        ("Friday", "01-01 00:00"),
        ("wed 8:00", "12-30 08:00"),
        ("2027-01-03", "01-03 00:00"),
        ("2027-01-03T04:05", "01-03 04:05"),
        *(
            (typed, None)
            for typed in ("12", "1h30", "0h", "", "soon", "tomorrow", "2027-02-01", "2027-13-01", "999w")
        ),
    ],
)
def test_since_takes_lengths_and_moments_and_refuses_what_is_ambiguous(typed, moment):
    now_unix_s = datetime(2027, 1, 6, 7, 30).timestamp()
    if moment:
        assert (
            f"{datetime.fromtimestamp(now_unix_s - moments.age_s(typed, now_unix_s)):%m-%d %H:%M}" == moment
        )
    else:
        with pytest.raises(argparse.ArgumentTypeError, match="must be"):
            moments.age_s(typed, now_unix_s)


@pytest.mark.parametrize(
    ("group", "container"),
    [
        ("0::/system.slice/docker-{}.scope", "docker 0123456789ab"),
        ("4:memory:/docker/{}", "docker 0123456789ab"),
        ("0::/user.slice/user@1000.service/user.slice/libpod-{}.scope/container", "podman 0123456789ab"),
        ("0::/kubepods.slice/kubepods-pod1.slice/cri-containerd-{}.scope", "container 0123456789ab"),
        ("0::/lxc.payload.ollama/system.slice/ollama.service", "lxc ollama"),
        ("0::/system.slice/docker.service", None),
        ("0::/machine.slice/libpod-conmon-{}.scope", None),
    ],
)
def test_a_container_is_told_by_its_control_group(group, container):
    assert container_in(group.format("0123456789abcdef" * 4) + "\n") == container
