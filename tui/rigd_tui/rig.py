"""The daemon's answers, joined by card."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal

Trouble = Literal["fail", "warn"]

if TYPE_CHECKING:
    from rigd.client import records

    class CardView(records.Card):
        """A card with its findings, the gravest trouble among them, its measured link and its jobs."""

        findings: list[records.Finding]
        trouble: Trouble | None
        measured: records.LinkResult | None
        jobs: list[records.Job]

    class BudgetView(records.Budget):
        kind: Literal["circuit", "supply"]


_SICK = ("quarantined", "unresponsive", "lost", "missing")


@dataclass(frozen=True)
class RigView:
    status: records.Status
    health: records.Health
    bench: records.Bench

    @cached_property
    def cards(self) -> list[CardView]:
        measured = {link["bus_id"]: link for link in self.bench["links"]}
        jobs = {job["id"]: job for job in self.status["running_jobs"]}
        cards: list[CardView] = []
        for card in self.status["gpus"]:
            findings = [found for found in self.health["findings"] if card["bus_id"] in found["gpus"]]
            severities = {found["severity"] for found in findings}
            trouble: Trouble | None = "warn" if "warn" in severities else None
            if "fail" in severities or card["state"] in _SICK:
                trouble = "fail"
            cards.append(
                {
                    **card,
                    "findings": findings,
                    "trouble": trouble,
                    "measured": measured.get(card["bus_id"]),
                    "jobs": [jobs[job_id] for job_id in card["job_ids"] if job_id in jobs],
                }
            )
        return cards

    def card(self, bus_id: str | None) -> CardView | None:
        return next((card for card in self.cards if card["bus_id"] == bus_id), None)

    @property
    def draw_w(self) -> float | None:
        draws_w = [card["power_w"] for card in self.cards if card["power_w"] is not None]
        return sum(draws_w) if draws_w else None

    @property
    def troubles(self) -> list[records.Finding]:
        return [found for found in self.health["findings"] if found["severity"] != "info"]

    @property
    def budgets(self) -> list[BudgetView]:
        circuits: list[BudgetView] = [{**each, "kind": "circuit"} for each in self.status["circuits"]]
        return circuits + [{**each, "kind": "supply"} for each in self.status["psus"]]
