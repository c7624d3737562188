"""What is kept gathered, and what a job's counted traffic leads to."""

import random

import pytest

from rigd.costmodel import keeping
from rigd.costmodel.keeping import Candidate
from rigd.costmodel.sharding import Sharded
from rigd.costmodel.traffic import Traffic, find_best_change

GIB = 2**30


def test_parts_are_taken_by_the_traffic_saved_for_each_byte():
    parts = [
        Candidate("large", 8, 16),
        Candidate("best", 4, 28),
        Candidate("small", 2, 2),
        Candidate("idle", 1, 0),
    ]
    for room_bytes, expected in ((3, ["small"]), (7, ["best", "small"]), (99, ["best", "large", "small"])):
        assert [each.part for each in keeping.choose(parts, room_bytes)] == expected


def test_what_is_taken_leaves_a_margin_and_is_not_given_back_at_once():
    dice = random.Random(0)
    for _ in range(200):
        peak_bytes = dice.uniform(1, 24) * GIB
        taken_bytes = keeping.spare_bytes(24 * GIB, peak_bytes, keeping.TAKING_MARGIN)
        assert taken_bytes == 0 or 1.25 * peak_bytes + taken_bytes < 22 * GIB
        assert keeping.spare_bytes(24 * GIB, 1.05 * peak_bytes, keeping.GIVING_MARGIN) >= taken_bytes


@pytest.mark.parametrize(
    ("library", "traffic", "change", "saved_bytes"),
    [
        ("deepspeed", Traffic(12, 800, 400, regathered_bytes=400, repeated_bytes=300), '"stage": 2', 700),
        ("deepspeed", Traffic(5, 100, 400, repeated_bytes=300), '"stage": 1', 300),
        ("deepspeed", Traffic(2, 100, 200, wide_reduced_bytes=200), "communication_data_type", 100),
        ("fsdp1", Traffic(12, 800, 400, regathered_bytes=400, repeated_bytes=300), "SHARD_GRAD_OP", 400),
        ("fsdp1", Traffic(8, 400, 400, repeated_bytes=300), "no_sync()", 300),
        (None, Traffic(1, reduced_bytes=400, wide_reduced_bytes=400), "bfloat16", 200),
    ],
)
def test_the_advice_is_the_one_change_that_saves_most(library, traffic, change, saved_bytes):
    words, saved = find_best_change(traffic, library, passes=4)
    assert change in words and saved == saved_bytes


def test_a_predicted_step_gathers_twice_and_reduces_once_in_each_pass_unless_there_is_room():
    model = Sharded(1e9, 8, 24 * GIB)
    once_bytes = 2e9 * 7 / 8
    assert model.sent_bytes(4) == pytest.approx(12 * once_bytes)
    assert model.sent_bytes(4, keep_bytes=24 * GIB) == pytest.approx(2 * once_bytes)
    assert model.sent_bytes(4, keep_bytes=2e9) == pytest.approx(5 * once_bytes)
