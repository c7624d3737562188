"""All the rules together, and which of their findings are news."""

from collections.abc import Collection, Iterator, Sequence

from rigd.model.cards import Card
from rigd.model.health import GRAVITY, Finding, Severity
from rigd.policy.health import card_rules, fan_rules, host_rules, incidents, link_rules
from rigd.policy.health.facts import Facts

SETTLE_S = 2  # errors come in a rush before a card fails, and all of it is one incident
CLEAR_AFTER_S = 20  # A finding has to be gone this long, so that one which flickers makes one event.
INCIDENT = "incident"
_INCIDENT_CHECKS = ("lost", "missing", "bar", "corruption", "fatal_xid", "given_up", "reset", "repeated")
_KEEP_OUT_CHECKS = ("aer", "replays", "link", "power_brake")


def find(facts: Facts, more: Sequence[Finding]) -> list[Finding]:
    """Returns what the rules find together with `more`, the gravest first."""
    gravest = [found for card in facts.cards if (found := incidents.incident(facts, card))]
    out = {bus_id for finding in gravest for bus_id in finding.gpus}
    rest = [card for card in facts.cards if card.bus_id not in out]
    others = (
        *more,
        *host_rules.host(facts),
        *link_rules.links(facts),
        *(finding for card in rest for finding in card_rules.troubles(facts, card)),
        *card_rules.groups(facts, rest),
        *fan_rules.troubles(facts, rest),
        *host_rules.probes(facts),
        *host_rules.blind_spots(facts),
    )
    kept = (f for f in others if not f.gpus or not out.issuperset(f.gpus) or f.check == "probe")
    return sorted((*gravest, *kept), key=lambda finding: -GRAVITY[finding.severity])


def standing_failures(findings: Sequence[Finding], cards: Sequence[Card]) -> dict[str, str]:
    """Returns words for each card's failure that keeps it from the jobs which do not name it."""
    failures = [each for each in findings if each.severity == "fail" and each.check in _KEEP_OUT_CHECKS]
    return {
        card.bus_id: failure.said_of(card.where)
        for failure in reversed(failures)
        for card in cards
        if card.bus_id in failure.gpus
    }


def _keys(finding: Finding) -> list[str]:
    topic = INCIDENT if finding.check in _INCIDENT_CHECKS else finding.check
    return [f"{topic} {bus_id}" for bus_id in finding.gpus] or [topic]


class Announcer:
    def __init__(self, announced: dict[str, Severity]) -> None:
        self._announced = announced
        self._first_seen: dict[str, float] = {}
        self._gone_since: dict[str, float] = {}

    def news(self, findings: Sequence[Finding], now: float) -> Iterator[Finding]:
        """Yields the findings that are new or have got worse."""
        # An outage has an event of its own kind.
        standing = [each for each in findings if each.severity != "info" and each.check != "outage"]
        self._first_seen = {key: self._first_seen.get(key, now) for f in standing for key in _keys(f)}
        for finding in standing:
            fresh = [
                key
                for key in _keys(finding)
                if GRAVITY[self._announced.get(key, "info")] < GRAVITY[finding.severity]
            ]
            if any(key.startswith(INCIDENT) or now - self._first_seen[key] >= SETTLE_S for key in fresh):
                self._announced.update(dict.fromkeys(fresh, finding.severity))
                yield finding

    def cleared(self, now: float, awake: Collection[str]) -> dict[str, list[str]]:
        """Returns the checks that have passed again, each with its cards. Call it after `news`.

        `awake` has the cards that are in a working power state.
        """
        gone = self._announced.keys() - self._first_seen.keys()
        self._gone_since = {key: self._gone_since.get(key, now) for key in gone}
        found: dict[str, list[str]] = {}
        for key in sorted(key for key, since in self._gone_since.items() if now - since >= CLEAR_AFTER_S):
            topic, _, bus_id = key.partition(" ")
            if "driver" in self._first_seen or f"unresponsive {bus_id}" in self._first_seen:
                continue  # A card that cannot be seen has not recovered.
            if topic == "idle_power" and bus_id in awake:
                continue  # A job only hides that the card does not rest, and its end is no news.
            del self._announced[key]
            # Otherwise it has become part of that incident.
            if f"{INCIDENT} {bus_id}" not in self._first_seen:
                found.setdefault(topic, []).extend(filter(None, [bus_id]))
        return found
