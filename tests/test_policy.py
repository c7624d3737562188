"""Seeded properties of the cost model and the queue."""

import random

import pytest

from rigd import costmodel, text
from rigd.costmodel import Sizing, Timing
from rigd.model.config import GpuSettings
from rigd.model.jobs import Want
from rigd.model.power import Cap
from rigd.model.readings import Fault, Identity, Sensors, Sighting
from rigd.policy import cardlist, queue
from rigd.policy.cards import Standing, describe
from rigd.policy.placement import place
from rigd.policy.power.admission import Watts

NO_BUDGETS = Watts({}, [])


def card(index, job_id=None, fault=None, model="A", name=None, cap="none"):
    bus_id = f"0000:{index + 10:02x}:00.0"
    identity = Identity(index, f"GPU-{index:08x}-0000-0000-0000-00000000000a", bus_id, model, slot_max_gen=4)
    seen = Sighting(bus_id, index, identity, Sensors(link_width=4), fault=fault)
    return describe(seen, GpuSettings(bus_id, name), Cap(cap), job_id, Standing())


def test_the_exposed_time_by_hand():
    four_buckets = 100 * 2**20
    assert Timing(four_buckets, 0.3, 0.2, allreduce_s=1.0).exposed_s == pytest.approx(1.0 - 0.15)
    assert Timing(four_buckets, 0.3, 0.2, allreduce_s=0.1).exposed_s == pytest.approx(0.1 / 4)
    assert Timing(1000, 0.3, 0.2, allreduce_s=0.1).exposed_s == pytest.approx(0.1)
    assert costmodel.ring_bytes(100, 4) == 150


def test_k_is_the_smallest_that_reaches_the_target_and_grows_as_links_slow():
    generator = random.Random(1)
    for _ in range(500):
        sizing = Sizing(max_accum=generator.randint(1, 200), efficiency=generator.uniform(0.3, 0.99))
        size, micro_s = generator.randint(1, 10**9), generator.uniform(0.001, 1)
        chosen = []
        for allreduce_s in sorted(10 ** generator.uniform(-4, 1) for _ in range(4)):
            timing = Timing(size, micro_s, micro_s * 0.6, allreduce_s)
            enough = (k for k in range(1, sizing.max_accum) if timing.efficiency(k) >= sizing.efficiency)
            chosen.append(costmodel.choose_accum(sizing, 4, timing).accum)
            assert chosen[-1] == next(enough, sizing.max_accum)
        assert chosen == sorted(chosen)


def test_card_lists_in_every_spelling():
    cards = [card(index, name=f"shelf-{index}") for index in range(8)]
    spec = f"6, 0-1,SHELF-3,00000000:0F:00.0,{cards[2].uuid.upper()},1,"
    assert [found.index for found in cardlist.select(spec, cards)] == [6, 0, 1, 3, 5, 2]
    assert cardlist.select("2", cards) == [cards[2]]
    assert cardlist.want("2", cards) == Want(count=2)
    assert cardlist.want("2,", cards) == Want(uuids=(cards[2].uuid,))
    generator = random.Random(2)
    for _ in range(100):
        indices = sorted(generator.sample(range(8), generator.randint(1, 8)))
        assert [found.index for found in cardlist.select(text.ranges(indices), cards)] == indices


def test_like_cards_are_preferred():
    cards = [card(index, model=model) for index, model in enumerate("ABBAB")]
    assert [found.index for found in place(3, cards, NO_BUDGETS.now)] == [1, 2, 4]
    assert len(place(4, cards, NO_BUDGETS.now)) == 4


def test_no_card_is_given_twice_or_while_unfit_and_no_job_is_passed_over():
    generator = random.Random(3)
    starts = 0
    for _ in range(500):
        kinds = generator.choices(
            [{}, {"job_id": 1}, {"fault": Fault("lost", "")}, {"cap": "failed"}], [8, 2, 1, 1], k=8
        )
        cards = [card(index, **kind) for index, kind in enumerate(kinds)]
        uuids = [found.uuid for found in cards]
        choices = [
            Want(),
            *(Want(count=n) for n in (1, 2, 5)),
            *(Want(uuids=tuple(generator.sample(uuids, 2))) for _ in range(3)),
        ]
        wants = dict(enumerate(generator.choices(choices, k=6), 2))
        free = {found.uuid for found, kind in zip(cards, kinds, strict=True) if not kind}
        for job_id, decision in queue.schedule(wants.items(), cards, NO_BUDGETS, queue.Stops()):
            want = wants[job_id]
            if isinstance(decision, queue.Start):
                given = {found.uuid for found in decision.cards}
                assert given <= free
                assert len(given) == (
                    want.count or len(want.uuids) or sum(not kind or "job_id" in kind for kind in kinds)
                )
                free -= given
                starts += 1
            elif "behind" in decision.reason:
                free -= set(want.uuids or uuids)  # those behind it may not take what it waits for
    assert starts > 300


def test_a_job_that_waits_for_a_sick_card_holds_nobody_up():
    cards = [card(0), card(1, fault=Fault("hung", "no answer"))]
    decisions = dict(
        queue.schedule([(1, Want(count=2)), (2, Want(count=1))], cards, NO_BUDGETS, queue.Stops())
    )
    assert "card 1 (0000:0b:00.0) is unresponsive" in decisions[1].reason
    assert decisions[2].cards == (cards[0],)
