"""No job waits while it could run, whatever services, members and shares are in its way."""

import random
from collections import Counter

from msgspec.structs import replace

from rigd.model.config import GpuSettings
from rigd.model.jobs import Want
from rigd.model.power import Cap
from rigd.model.readings import Identity, Sensors, Sighting
from rigd.policy.cards.states import Standing, describe
from rigd.policy.jobs import queue
from rigd.policy.jobs.endless import Endless
from rigd.policy.power.admission import Watts

CARDS, MOST_CARDS, CARD_GIB, HOST_BYTES = 5, 3, 24, 100


def sighting(index):
    bus_id = f"0000:{index + 1:02x}:00.0"
    sensors = Sensors(memory_total_bytes=CARD_GIB * 2**30)
    return Sighting(bus_id, index, Identity(index, f"GPU-{index}", bus_id), sensors)


def random_want(pick):
    named = tuple(f"GPU-{index}" for index in pick.sample(range(CARDS), pick.randint(1, 2)))
    cards = pick.choice(
        [{}, {"count": 1, "takes_free": True}, {"count": pick.randint(1, 3)}, {"uuids": named}]
    )
    kind = pick.choice(["batch", "batch", "service"])
    return Want(
        **cards,
        kind=kind,
        preemptible=kind == "service" and pick.random() < 0.6,
        member_uid=pick.choice([None, 1, 1, 2]),
        share_bytes=pick.choice([None, None, 10 * 2**30]),
        memory_bytes=pick.choice([None, None, 45]),
    )


class Rig:
    def __init__(self, wants):
        self.wants, self.running, self.waiting, self.stopped = wants, {}, [], Counter()

    def tenants(self, index, jobs):
        return {job: self.wants[job].share_bytes for job in jobs if index in self.running[job]}

    def schedule(self):
        """Makes one pass, and returns True if it changed anything."""
        wants, running = self.wants, self.running
        cards = [
            describe(seen, GpuSettings(seen.bus_id), Cap(), self.tenants(seen.index, running), Standing())
            for seen in map(sighting, range(CARDS))
        ]
        host = queue.Host(
            reserved_bytes={job: wants[job].memory_bytes for job in running if wants[job].memory_bytes},
            memory_bytes=HOST_BYTES,
            endless={
                job: Endless("service", wants[job].preemptible, False, wants[job].share_bytes)
                for job in running
                if wants[job].kind == "service"
            },
            most_cards=MOST_CARDS,
            uids={job: wants[job].member_uid or 0 for job in running},
        )
        order = [
            (job, wants[job]) for job in sorted(self.waiting, key=lambda job: (wants[job].preemptible, job))
        ]
        before, leaving = dict(running), set()
        for job, decision in queue.schedule(order, cards, Watts({}, []), host):
            if isinstance(decision, queue.Start):
                self.waiting.remove(job)
                running[job] = {card.index for card in decision.cards}
                assert self.fits(job, running[job], running.keys() - {job})
            else:
                leaving.update(job for job in decision.preempts if job in before)
        for job in leaving:
            self.stopped[job] += 1
            self.send_back(job)
        return running != before

    def send_back(self, job):
        gpus = tuple(sighting(index).bus_id for index in self.running.pop(job))
        self.wants[job] = replace(self.wants[job], earlier_gpus=gpus)
        self.waiting.append(job)

    def settle(self):
        for _ in range(100):
            while self.schedule():
                assert max(self.stopped.values(), default=0) < 30, "a service keeps stepping aside"
            if not (batch := [job for job in self.running if self.wants[job].kind == "batch"]):
                return
            del self.running[batch[0]]

    def has_room(self, want, index, beside):
        shares = [want.share_bytes, *self.tenants(index, beside).values()]
        return len(shares) == 1 or (all(shares) and sum(shares) <= CARD_GIB * 2**30)

    def fits(self, job, indices, beside):
        want = self.wants[job]
        own = sum(
            len(self.running[each]) for each in beside if self.wants[each].member_uid == want.member_uid
        )
        return (
            all(self.has_room(want, index, beside) for index in indices)
            and sum(self.wants[each].memory_bytes or 0 for each in (job, *beside)) <= HOST_BYTES
            and (want.member_uid is None or own + len(indices) <= MOST_CARDS)
        )

    def could_run(self, job):
        want = self.wants[job]
        staying = [each for each in self.running if want.preemptible or not self.wants[each].preemptible]
        free = [index for index in range(CARDS) if self.has_room(want, index, staying)]
        indices = [int(uuid[4:]) for uuid in want.uuids] or free[: want.count or 1]
        return len(indices) >= (want.count or 1) and self.fits(job, indices, staying)


def test_no_job_waits_while_it_could_run():
    stepped_aside = 0
    for seed in range(400):
        pick, rig = random.Random(seed), Rig({})
        for job in range(1, 10):
            rig.wants[job] = random_want(pick)
            rig.waiting.append(job)
            rig.schedule() if pick.random() < 0.6 else rig.settle()
        rig.settle()
        assert [rig.wants[job] for job in rig.waiting if rig.could_run(job)] == [], f"seed {seed}"
        stepped_aside += rig.stopped.total()
    assert stepped_aside > 200


def test_services_that_ran_together_all_come_back_after_a_reboot():
    for seed in range(400):
        pick, rig = random.Random(seed), Rig({})
        for job in pick.sample(range(1, 6), 5):  # The order of their ids is not that of their starts.
            rig.wants[job] = replace(random_want(pick), kind="service", preemptible=False, share_bytes=None)
            rig.waiting = [job]
            rig.settle()
        rig.waiting, before = [], dict(rig.running)
        for job, indices in before.items():
            if rig.wants[job].takes_free:
                rig.wants[job] = replace(rig.wants[job], count=len(indices), takes_free=False)
            rig.send_back(job)
        rig.settle()
        assert rig.running.keys() == before.keys(), f"seed {seed}"
