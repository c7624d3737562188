"""Notices a job's process on a card that the job was not given, and tells the users of both jobs."""

from collections.abc import Sequence

from msgspec.structs import replace

from rigd.base import text
from rigd.daemon.events import Events
from rigd.daemon.jobs.book import Jobs
from rigd.daemon.jobs.openjob import OpenJob
from rigd.host import launchers
from rigd.model.cards import Card

MOST_WARNINGS = 8


class Intruders:
    def __init__(self, jobs: Jobs, events: Events) -> None:
        self._jobs = jobs
        self._events = events
        self._supervisors: dict[int, tuple[str, int] | None] = {}  # for each pid on a card

    def look(self, cards: Sequence[Card]) -> None:
        if not (by_supervisor := self._jobs.by_supervisor()):
            return
        on_cards = [(card, each.pid) for card in cards for each in card.processes or () if each.computes]
        known = self._supervisors
        self._supervisors = {
            pid: known[pid] if pid in known else launchers.supervisor_of(pid) for _, pid in on_cards
        }
        for card, pid in on_cards:
            entry = by_supervisor.get(self._supervisors[pid])
            if entry and card.bus_id not in entry.job.gpus:
                self._report(entry, card)

    def _report(self, intruder: OpenJob, card: Card) -> None:
        who = f"job {intruder.job.id} of {intruder.job.user}"
        owners = list(filter(None, map(self._jobs.entry, card.job_ids)))
        whose = " and ".join(f"job {each.job.id} of {each.job.user}" for each in owners)
        what = f"a process on {card.label}, which " + (
            f"belongs to {whose}" if owners else "it was not given"
        )
        step = "Let the job use the CUDA_VISIBLE_DEVICES that rigd sets."
        if self._warn(intruder, f"It has had {what}. {step}"):
            self._events.record("intruder", f"{who} has {what}", [card.bus_id], intruder.job.id)
        for owner in owners:
            self._warn(owner, f"Its {card.label} has also been used by {who}, which takes speed and memory.")

    def _warn(self, entry: OpenJob, line: str) -> bool:
        """Returns True if the warning is new."""
        warnings, line = entry.job.warnings, text.printable(line)
        if is_new := line not in warnings and len(warnings) < MOST_WARNINGS:
            self._jobs.note(entry, replace(entry.job, warnings=(*warnings, line)))
        return is_new
