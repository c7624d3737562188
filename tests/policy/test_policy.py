"""Seeded properties of the cost model and the queue."""

import argparse
import math
import random
from itertools import accumulate

import pytest
from msgspec.structs import replace

from rigd.base import text
from rigd.cli import amounts
from rigd.costmodel import batchplan, steptime
from rigd.costmodel.batchplan import Sizing
from rigd.costmodel.steptime import Timing, Wire
from rigd.model.config import GpuSettings, Psu
from rigd.model.jobs import Request, Want
from rigd.model.power import Cap
from rigd.model.readings import CardProcess, Fault, Identity, Sensors, Sighting
from rigd.policy.cards import cardlist
from rigd.policy.cards.foreign import foreign_use
from rigd.policy.cards.states import Standing, describe
from rigd.policy.jobs import queue
from rigd.policy.jobs.placement import bus_ids, explain, place
from rigd.policy.power.admission import Watts
from rigd.policy.power.budgets import CardBounds, Pool, allot

NO_BUDGETS = Watts({}, [])


def card(index, job_id=None, fault=None, model="A", name=None, cap="none"):
    bus_id = f"0000:{index + 10:02x}:00.0"
    identity = Identity(index, f"GPU-{index:08x}-0000-0000-0000-00000000000a", bus_id, model, slot_max_gen=4)
    seen = Sighting(bus_id, index, identity, Sensors(link_width=4), fault=fault)
    return describe(seen, GpuSettings(bus_id, name), Cap(cap), {job_id: None} if job_id else {}, Standing())


def test_the_exposed_time_by_hand():
    four_buckets = 100 * 2**20
    assert Timing(four_buckets, 0.3, 0.2, allreduce_s=1.0).exposed_s == pytest.approx(1.0 - 0.15)
    assert Timing(four_buckets, 0.3, 0.2, allreduce_s=0.1).exposed_s == pytest.approx(0.1 / 4)
    assert Timing(1000, 0.3, 0.2, allreduce_s=0.1).exposed_s == pytest.approx(0.1)
    assert steptime.ring_bytes(100, 4) == 150


def test_k_is_the_smallest_that_reaches_the_target_and_grows_as_links_slow():
    generator = random.Random(1)
    for _ in range(500):
        sizing = Sizing(max_accum=generator.randint(1, 200), efficiency=generator.uniform(0.3, 0.99))
        size, micro_s = generator.randint(1, 10**9), generator.uniform(0.001, 1)
        chosen = []
        for allreduce_s in sorted(10 ** generator.uniform(-4, 1) for _ in range(4)):
            timing = Timing(size, micro_s, micro_s * 0.6, allreduce_s)
            enough = (k for k in range(1, sizing.max_accum) if timing.efficiency(k) >= sizing.efficiency)
            chosen.append(batchplan.choose_accum(sizing, 4, timing).accum)
            assert chosen[-1] == next(enough, sizing.max_accum)
        assert chosen == sorted(chosen)


def test_card_lists_in_every_spelling():
    cards = [card(index, name=f"shelf-{index}") for index in range(8)]
    spec = f"6, 0-1,SHELF-3,00000000:0F:00.0,{cards[2].uuid.upper()},1,"
    assert [found.index for found in cardlist.select(spec, cards)] == [6, 0, 1, 3, 5, 2]
    assert cardlist.select("2", cards) == [cards[2]]
    assert cardlist.want(Request("2"), cards) == Want(count=2)
    assert cardlist.want(Request("2,"), cards) == Want(uuids=(cards[2].uuid,))
    generator = random.Random(2)
    for _ in range(100):
        indices = sorted(generator.sample(range(8), generator.randint(1, 8)))
        assert [found.index for found in cardlist.select(text.ranges(indices), cards)] == indices


def test_like_cards_are_preferred():
    cards = [card(index, model=model) for index, model in enumerate("ABBAB")]
    assert [found.index for found in place(3, cards, NO_BUDGETS.now)] == [1, 2, 4]
    assert len(place(4, cards, NO_BUDGETS.now)) == 4


RACK = [(1728, range(8)), (1728, range(8, 16)), (1728, range(16, 24)), (756, range(24, 26))]


class Budgeted:
    """Cards of 150 to 450 W. Each budget has its watts and the indices of its cards."""

    def __init__(self, budgets):
        self.free = [card(index) for index in range(1 + max(max(indices) for _, indices in budgets))]
        self.bounds = dict.fromkeys(bus_ids(self.free), CardBounds("idle", 150, 150, 450, 450, 150, 20))
        self.pools = [
            Pool(Psu("supply", room_w, headroom=0), tuple(self.free[index].bus_id for index in indices))
            for room_w, indices in budgets
        ]

    def start(self, count):
        headroom = Watts(self.bounds, self.pools).now
        chosen = place(count, self.free, headroom)
        self.said = explain(chosen, self.free, headroom)
        self.free = [each for each in self.free if each not in chosen]
        self.bounds |= dict.fromkeys(bus_ids(chosen), CardBounds("job", 150, 150, 450, 450, 150, 20))
        return chosen

    def limits_w(self, cards):
        shares = allot(self.bounds, self.pools)
        return [shares[each.bus_id].limit_w for each in cards]


@pytest.mark.parametrize("sizes", [[2] * 13, [4] * 6 + [2], [3] * 8 + [2], [8, 6, 4, 1, 1, 3, 3]])
def test_each_job_has_like_watts_on_its_cards_once_the_rack_is_full(sizes):
    rack = Budgeted(RACK)
    jobs = [rack.start(size) for size in sizes]
    assert sorted(limit_w for job in jobs for limit_w in rack.limits_w(job)) == [216] * 24 + [378] * 2
    assert [len(set(rack.limits_w(job))) for job in jobs] == [1] * len(sizes)


def test_a_job_spreads_over_like_circuits_and_is_told_why_not_over_the_others():
    rack = Budgeted(RACK)
    assert rack.limits_w(rack.start(3)) == [450] * 3
    assert "cards 24-25 for more watts on a full rig than the job's other cards could match" in rack.said
    assert [each.index for each in rack.start(2)] == [24, 25]
    assert "for fewer watts on a full rig." in rack.said


def test_jobs_of_one_card_spread_over_circuits_that_differ_a_little():
    rig = Budgeted([(1400, range(6)), (1350, range(6, 12)), (1300, range(12, 18))])
    assert [rig.limits_w(job) for job in [rig.start(1) for _ in range(3)]] == [[450]] * 3


def test_a_slow_link_counts_before_the_watts_on_a_full_rig():
    rack = Budgeted(RACK)
    rack.free = [replace(c, wires=(Wire(c.bus_id, 4, 1 if c.index == 25 else 4),)) for c in rack.free]
    assert [each.index for each in rack.start(2)] == [0, 8]


def test_on_a_full_rig_no_job_has_fewer_watts_than_the_strongest_free_cards_of_a_fixed_split():
    generator = random.Random(4)
    for _ in range(30):
        groups = [range(6), range(6, 12), *(generator.sample(range(12), 3) for _ in range(3))]  # they overlap
        budgets = [(generator.randint(160, 450) * len(group), group) for group in groups]
        full, rig = Budgeted(budgets), Budgeted(budgets)
        split_w, jobs = sorted(full.limits_w(full.start(12)), reverse=True), []
        while len(rig.free) >= (size := generator.randint(2, 4)):
            jobs.append(rig.start(size))
        if rig.free:
            jobs.append(rig.start(len(rig.free)))
        for job, taken in zip(jobs, accumulate(map(len, jobs)), strict=True):
            assert min(rig.limits_w(job)) >= split_w[taken - 1]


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
        for job_id, decision in queue.schedule(wants.items(), cards, NO_BUDGETS, queue.Host()):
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
        queue.schedule([(1, Want(count=2)), (2, Want(count=1))], cards, NO_BUDGETS, queue.Host())
    )
    assert "card 1 (0000:0b:00.0) is unresponsive" in decisions[1].reason
    assert decisions[2].cards == (cards[0],)


def play(generator, backfill_s):
    """Plays a stream of jobs that never lets up on six cards. Yields each start with the waiting jobs."""
    sizes = [{"memory_total_bytes": 24 * 2**30}] * 6
    idle = [replace(card(index), **size) for index, size in enumerate(sizes)]
    waiting, running, now = {}, {}, 0  # Each running job has its want, start, end and cards.
    for job_id in range(1, 250):
        kind = generator.choice(
            [{}, {"count": 4}, {"uuids": (idle[0].uuid, idle[3].uuid)}, *[{"count": 1}] * 9]
        )
        waiting[job_id] = Want(
            **kind,
            share_bytes=generator.choice([None, None, 10 * 2**30]),
            memory_bytes=generator.choice([None, None, 40]),
            time_limit_s=generator.choice([None, 5, 5, 20, 60]),
        )
        now += 2
        running = {key: run for key, run in running.items() if run[2] > now}
        cards = []
        for each in idle:
            on_it = {key: run[0] for key, run in running.items() if each.bus_id in run[3]}
            reserved_bytes = sum(want.share_bytes or 0 for want in on_it.values()) or None
            cards.append(replace(each, job_ids=tuple(on_it), reserved_bytes=reserved_bytes))
        ends_in_s = {
            key: run[1] + run[0].time_limit_s - now for key, run in running.items() if run[0].time_limit_s
        }
        memory = {key: run[0].memory_bytes for key, run in running.items() if run[0].memory_bytes}
        host = queue.Host(queue.Stops(), ends_in_s, memory, 100, 0, backfill_s)
        for started, decision in queue.schedule(list(waiting.items()), cards, NO_BUDGETS, host):
            if isinstance(decision, queue.Start):
                want = waiting.pop(started)
                end = now + generator.uniform(0.3, 1) * (want.time_limit_s or 30)
                running[started] = want, now, end, {each.bus_id for each in decision.cards}
                yield started, now, running, waiting


@pytest.mark.parametrize("backfill_s", [0, 10])
def test_backfill_overbooks_nothing_and_delays_the_first_in_line_by_no_more_than_it_may(backfill_s):
    passes = heads = 0
    for seed in range(6):
        first, due = None, math.inf
        for started, now, running, waiting in play(random.Random(seed), backfill_s):
            assert sum(run[0].memory_bytes or 0 for run in running.values()) <= 100
            for bus_id in running[started][3]:
                shares = [run[0].share_bytes or 24 * 2**30 for run in running.values() if bus_id in run[3]]
                assert sum(shares) <= 24 * 2**30
            passes += bool(waiting) and started > min(waiting)
            assert now <= due
            if (head := min(waiting, default=None)) != first:
                # It is due when all that runs now has ended at the latest, and one borrower after that.
                first, heads = head, heads + 1
                latest = max(run[1] + (run[0].time_limit_s or 30) for run in running.values())
                due = latest + backfill_s + 2 if head and waiting[head].all else math.inf
    assert passes > 50 and heads > 100


@pytest.mark.parametrize(
    ("parse", "spellings", "meant", "mistakes"),
    [
        (
            amounts.duration_s,
            "5400|90m|1.5h|1h30m|1 hour 30 min|1:30:00|0-1:30:00",
            5400,
            "0|1:30|h|5x|-1|1h30|nan|",
        ),
        (amounts.size_bytes, "6G|6g|6 GB|6GiB|6144M|.005859375T", 6 * 2**30, "6|G|-6G|0G|6X|1e3M|"),
        (amounts.job_ids, "3-5|3,4,5|3-4, 5", [3, 4, 5], "5-3|0|a|1-99999999|3,|"),
    ],
)
def test_amounts_as_people_type_them(parse, spellings, meant, mistakes):
    assert [word for word in spellings.split("|") if parse(word) != meant] == []
    for word in mistakes.split("|"):
        with pytest.raises(argparse.ArgumentTypeError):
            parse(word)


def test_an_mps_server_alone_leaves_a_card_usable():
    server = CardProcess(1, "nvidia-cuda-mps-server", None, 30 * 2**20, graphics=False)
    assert foreign_use(Sensors(processes=(server,))) is None
    assert "pid 2" in foreign_use(Sensors(processes=(server, replace(server, pid=2, name="python"))))
