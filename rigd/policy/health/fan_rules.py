"""Findings on fans that stand still, or that rigd cannot return to their card's control."""

from collections.abc import Iterator

from rigd.model.cards import Card
from rigd.model.health import Finding
from rigd.policy.health.facts import Facts

# Healthy fans have been reported to stop and start at up to 48%.
SURE_TO_TURN_PERCENT = 50


def stuck_at_fixed_speed(bus_ids: tuple[str, ...], named: str) -> Finding:
    return Finding(
        "fan_control",
        "fail",
        bus_ids,
        f"{named}: rigd cannot return the fans to automatic control, so they may be at a fixed speed.",
        "Stop all work on such a card, and reboot.",
        "It can overheat under load.",
    )


def troubles(facts: Facts, cards: list[Card]) -> Iterator[Finding]:
    reports = [(card, facts.fans[card.bus_id]) for card in cards if card.bus_id in facts.fans]
    if stuck := tuple(card.bus_id for card, report in reports if report.is_release_overdue):
        yield stuck_at_fixed_speed(stuck, facts.named(stuck))
    for card, report in reports:
        if report.is_standing_still and (card.fan_percent or 0) >= SURE_TO_TURN_PERCENT:
            yield Finding(
                "fan",
                "fail",
                (card.bus_id,),
                f"{card.where}: a fan stands still (0 RPM), although it is set to {card.fan_percent}%.",
                "Look for a cable in its blades or a loose plug. Otherwise replace the fan.",
                "The card runs hotter, and may slow down.",
                tuple(filter(None, [report.setting])),
            )
        elif report.turning_percent:
            yield Finding(
                "fan",
                "warn",
                (card.bus_id,),
                f"{card.where}: a fan stood still at the speed that rigd had set.",
                f"Raise the curve or fan_max to {report.turning_percent}% or more.",
                f"rigd now keeps its fans at {report.turning_percent}% or more.",
            )
