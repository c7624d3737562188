"""Findings on one card, from facts that are made up."""

import msgspec
import pytest

from rigd.model.config import GpuSettings
from rigd.model.health import CardMemory, Exclusion, HostFacts, Ledger
from rigd.model.links import SlotMemory
from rigd.model.power import Cap
from rigd.model.probes import Results
from rigd.model.readings import Hop, Identity, Sighting, Slot
from rigd.model.values import CardId, LinkSpec
from rigd.policy.cards.states import Standing, describe
from rigd.policy.health import incidents, link_rules
from rigd.policy.health.facts import Facts
from rigd.policy.health.slowdown import SlowdownWatch
from rigd.policy.links import pcie

PORT, CARD = "0000:00:01.0", "0000:01:00.0"
IDENTITY = Identity(0, "GPU-0", CARD)


def facts_of(gen=4, width=4, hold=None):
    """Returns the facts of one card that is expected at Gen4 x4."""
    hops = tuple(Hop(bus_id, gen, width, 4, 16) for bus_id in (PORT, CARD))
    seen = Sighting(CARD, 0, IDENTITY, slot=Slot(CARD, "nvidia", None, (), hops))
    path = pcie.segments(seen, LinkSpec("gen4 x4"), {PORT: SlotMemory(loaded_gen=gen)})
    return Facts(
        now=0,
        cards=[describe(seen, GpuSettings(CardId(CARD)), Cap(), {}, Standing(path, hold=hold))],
        sightings={CARD: seen},
        paths={CARD: path},
        tallies={},
        xids={},
        start_up_errors={},
        slowdowns=SlowdownWatch(),
        drifts={},
        results=Results("boot"),
        host=HostFacts(),
        driver_fault=None,
        log_problem=None,
        without_xid_events=(),
        probe_note=None,
    )


def advice_after_a_reboot(quarantine):
    ledger = Ledger("first", {IDENTITY.uuid: CardMemory(IDENTITY, quarantine=quarantine)})
    ledger.start_boot("second")
    hold = ledger.cards[IDENTITY.uuid].quarantine
    assert hold.rebooted
    facts = facts_of(hold=hold)
    return incidents.incident(facts, facts.cards[0]).advice


def test_a_quarantine_has_the_advice_of_its_xid_however_its_reason_is_worded():
    quarantine = Exclusion("quarantined", "its firmware timed out", 0, "fatal_xid", xid=119)
    assert advice_after_a_reboot(quarantine).startswith("Reboot, or reset the card")


def test_a_quarantine_that_was_stored_without_its_xid_blames_no_riser():
    stored = b'{"kind": "quarantined", "reason": "Xid 62", "since_unix_s": 0, "check": "fatal_xid"}'
    assert advice_after_a_reboot(msgspec.json.decode(stored, type=Exclusion)).startswith("Read `dmesg`")


def test_a_narrow_link_costs_the_share_that_it_loses():
    (finding,) = link_rules.links(facts_of(width=1))
    assert finding.cost.startswith("75% slower: 2.0 GB/s instead of 7.9.")


@pytest.mark.parametrize("width", [8, 16])
def test_a_slow_link_whose_lanes_make_up_for_it_is_not_called_slower(width):
    (finding,) = link_rules.links(facts_of(gen=3, width=width))
    assert (finding.check, finding.cost) == ("link", None)
