"""The order and the retries of one command's alerts, on a clock of the test's own."""

import random

from rigd.model.events import Event
from rigd.policy import alerts


def event(kind, message, job_id=None):
    return Event(0, kind, message, (), job_id, 0, 0, is_failure=bool(job_id), is_ending=bool(job_id))


def play(arrivals, accepts, seconds):
    """Returns the time and event of each delivery. `arrivals` has the events of each second."""
    backlog, delivered = alerts.Backlog(), []
    for now in range(seconds):
        alert = backlog.begin(now)
        sending = alert and alerts.as_event(alert)
        for each in arrivals.get(now, ()):
            backlog.add(each, False, now)
        if alert:
            backlog.finish(alert, is_accepted := accepts(now, sending), now)
            delivered += [(now, sending)] * is_accepted
        assert len(backlog.alerts) <= 2 * alerts.MOST_ALIKE + 1
    return delivered


def test_every_event_is_delivered_or_counted_whatever_the_network_does():
    for seed in range(5):
        pick, job_ids = random.Random(seed), iter(range(1, 10**6))
        arrivals = {
            now: [event("job", "failed", next(job_ids)) for _ in range(pick.choice((0, 0, 9)))]
            + [event("health", f"card {now}")] * (pick.random() < 0.05)
            for now in range(1000)
        }
        online_at = pick.randrange(1500)
        delivered = [each for _, each in play(arrivals, lambda now, _: now > online_at, 3000)]  # noqa: B023
        given = [each for batch in arrivals.values() for each in batch]
        assert {e for e in given if e.kind == "health"} == {e for e in delivered if e.kind == "health"}
        assert sum(each.count for each in delivered) == len(given)
        assert sum(each.kind == "job" for each in delivered) < 40


def test_an_event_that_is_always_refused_blocks_no_other_and_is_tried_less_often():
    tries = []

    def accepts(now, sending):
        tries.append(now)
        return sending.message != "poison"

    arrivals = {0: [event("health", "poison"), event("job", "failed", 1), event("outage", "cut")]}
    assert [(now, each.message) for now, each in play(arrivals, accepts, 7200)] == [(2, "cut"), (4, "failed")]
    assert len(tries) < 45 and tries[-1] > 7200 - alerts.LONGEST_PAUSE_S
