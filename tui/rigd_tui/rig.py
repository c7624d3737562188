"""The daemon's answers, joined by card."""

from dataclasses import dataclass
from functools import cached_property

from rigd.client.rows import Record

_SICK = ("quarantined", "unresponsive", "lost", "missing")


@dataclass(frozen=True)
class Rig:
    status: Record
    health: Record
    bench: Record

    @cached_property
    def cards(self) -> list[Record]:
        """Each with its `findings`, the gravest `trouble` among them, its `measured` link and its `jobs`."""
        measured = {link["bus_id"]: link for link in self.bench["links"]}
        jobs = {job["id"]: job for job in self.status["running_jobs"]}
        cards = []
        for card in self.status["gpus"]:
            findings = [found for found in self.health["findings"] if card["bus_id"] in found["gpus"]]
            severities = {found["severity"] for found in findings} | (
                {"fail"} if card["state"] in _SICK else set()
            )
            cards.append(
                {
                    **card,
                    "findings": findings,
                    "trouble": next((each for each in ("fail", "warn") if each in severities), None),
                    "measured": measured.get(card["bus_id"]),
                    "jobs": [jobs[job_id] for job_id in card["job_ids"] if job_id in jobs],
                }
            )
        return cards

    def card(self, bus_id: str | None) -> Record | None:
        return next((card for card in self.cards if card["bus_id"] == bus_id), None)

    @property
    def troubles(self) -> list[Record]:
        return [found for found in self.health["findings"] if found["severity"] != "info"]

    @property
    def budgets(self) -> list[Record]:
        circuits = [{**each, "kind": "circuit"} for each in self.status["circuits"]]
        return circuits + [{**each, "kind": "supply"} for each in self.status["psus"]]
