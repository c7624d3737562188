"""Which events a [[notify]] command still has to deliver, and in what order.

Nothing is dropped: what would be too much is merged into a summary.
"""

from collections import defaultdict, deque

from msgspec.structs import replace

from rigd.base import text
from rigd.model.config import Notify
from rigd.model.events import Alert, Event

# Once this many jobs have ended within the window, further ones are summarised.
SINGLE_ENDINGS, FLOOD_WINDOW_S = 5, 600
# A summary is sent when no job has joined it for the first time span, or at the latest after the second.
SUMMARY_QUIET_S, SUMMARY_WITHIN_S = 10, 300
MOST_ALIKE = 200  # Beyond this many waiting alerts of one topic, further ones join the last.
MOST_JOB_IDS = 1000
FIRST_PAUSE_S, PAUSE_GROWTH, LONGEST_PAUSE_S = 2, 1.25, 900


def is_selected(notify: Notify, event: Event) -> bool:
    names = {event.kind: True, "failed": event.is_failure, "ended": event.is_ending}
    return any(names.get(name) for name in notify.on)


def as_event(alert: Alert) -> Event:
    """Returns what the command is given."""
    event = alert.event
    if alert.count == 1:
        return event
    what = f"{alert.count:,} {event.kind} events"
    if event.is_failure or event.is_ending:
        jobs = text.numbered("job", alert.job_ids) + (" and more" if alert.count > MOST_JOB_IDS else "")
        what = f"{alert.count:,} jobs {'failed' if event.is_failure else 'ended'}: {jobs}"
    return replace(event, message=f"{what}. The first was {event.message}", count=alert.count)


def _topic(event: Event) -> object:
    finding = event.finding and (event.finding.check, event.finding.severity, event.gpus)
    return event.kind, event.is_failure, event.is_ending, finding


class Backlog:
    def __init__(self) -> None:
        self.alerts: list[Alert] = []
        self._sending: Alert | None = None
        self._ended_at = defaultdict[object, deque[float]](lambda: deque(maxlen=SINGLE_ENDINGS))

    def add(self, event: Event, wants_every_job: bool, now: float) -> None:
        topic, is_flood = _topic(event), False
        if (event.is_failure or event.is_ending) and not wants_every_job:
            times = self._ended_at[topic]
            is_flood = len(times) == SINGLE_ENDINGS and now - times[0] < FLOOD_WINDOW_S
            times.append(now)
        alike = [each for each in self.alerts if each is not self._sending and _topic(each.event) == topic]
        if alike and (len(alike) >= MOST_ALIKE or (is_flood and alike[-1].is_summary)):
            alert = alike[-1]
            alert.count += 1
            alert.event = replace(alert.event, last_unix_s=event.last_unix_s)
        else:
            self.alerts.append(alert := Alert(event, is_summary=is_flood, made_at=now, due_at=now))
        if event.job_id and len(alert.job_ids) < MOST_JOB_IDS:
            alert.job_ids.add(event.job_id)
        if is_flood and not alert.failures:
            alert.due_at = min(now + SUMMARY_QUIET_S, alert.made_at + SUMMARY_WITHIN_S)

    def take_over(self, alerts: list[Alert]) -> None:
        """Adds the alerts of an earlier daemon or of a replaced command. They are due at once."""
        known = [each.event for each in self.alerts]
        new = [replace(each, failures=0, made_at=0, due_at=0) for each in alerts if each.event not in known]
        self.alerts[:0] = new

    def retry_now(self) -> None:
        for alert in self.alerts:
            alert.due_at = 0 if alert.failures else alert.due_at

    def begin(self, now: float) -> Alert | None:
        """Returns the alert to send now. Those about jobs come after all others."""
        due = (each for each in self.alerts if each.due_at <= now)
        self._sending = min(due, key=lambda each: (each.event.kind == "job", each.due_at), default=None)
        return self._sending

    def finish(self, alert: Alert, is_delivered: bool, now: float) -> None:
        """Each alert has a pause of its own, so that one which a command always refuses blocks no other."""
        self._sending = None
        if is_delivered:
            self.alerts = [each for each in self.alerts if each is not alert]
        else:
            pause_s = FIRST_PAUSE_S * PAUSE_GROWTH ** min(alert.failures, 100)
            alert.failures, alert.due_at = alert.failures + 1, now + min(pause_s, LONGEST_PAUSE_S)

    def wait_s(self, now: float) -> float | None:
        return min((each.due_at - now for each in self.alerts), default=None)
