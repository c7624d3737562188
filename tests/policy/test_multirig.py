"""How a job on several rigs is sized from its earlier run there."""

import pytest

from rigd.costmodel.batchplan import Sizing
from rigd.costmodel.steptime import Timing
from rigd.model.jobs import Request
from rigd.model.multirig import Offer, Seat
from rigd.policy.jobs import multirig

REQUEST = Request(command=("python", "train.py", "{accum}"), sizing=Sizing(efficiency=0.5, max_accum=99))
MEASURED = Offer(1, timing=Timing(1000, micro_s=1, backward_s=0.5, allreduce_s=8), network_gb_per_s=1)


def accum(*offers, network_gb_per_s=1):
    return multirig.forecast(REQUEST, Seat(("a", "b"), offers, network_gb_per_s=network_gb_per_s)).accum


@pytest.mark.parametrize(("network_gb_per_s", "expected"), [(1, 8), (0.7, 8), (0.25, 32), (4, 2)])
def test_the_earlier_all_reduce_is_scaled_only_to_a_network_that_has_changed(network_gb_per_s, expected):
    assert accum(MEASURED, MEASURED, network_gb_per_s=network_gb_per_s) == expected


def test_accum_is_1_unless_every_rig_has_run_the_command():
    assert accum(MEASURED, Offer(3)) == 1


def test_the_k_of_an_unfinished_run_is_kept():
    assert accum(Offer(1, timing=MEASURED.timing, unfinished_accum=3), MEASURED) == 3
