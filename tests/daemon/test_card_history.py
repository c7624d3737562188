"""Faults across reboots and swaps."""

import pytest

from support.harness import assert_refused, cards_toml, eventually

pytestmark = pytest.mark.virtual

FIRST, SECOND = "0000:01:00.0", "0000:02:00.0"


def conclusions(rig, card):
    (past,) = rig.json("gpu", "history", card)["gpus"]
    return " ".join(past["conclusions"])


def swap(rig):
    rig.sim("swap", f"{FIRST},{SECOND}")
    rig.stop()
    rig.start()


def fall(rig, index):
    rig.sim("xid", index, 79)
    eventually(lambda: rig.column("state")[index] == "lost")


@pytest.mark.slow
@pytest.mark.real
@pytest.mark.preload("torch")
def test_a_card_that_falls_off_after_each_of_three_reboots_stays_out_until_it_leaves_that_slot(start):
    rig = start(cards_toml(2))
    for _ in range(2):
        fall(rig, 0)
        assert rig.reboot().json("health", "--load")["status"] == "ok"
    fall(rig, 0)
    assert "stays out until" in rig.reboot().ctl("health", "--load").stdout
    assert rig.column("state") == ["quarantined", "idle"]
    assert "third time, in this slot" in rig.column("reason")[0]
    said = rig.ctl("gpu", "history", 0).stdout
    assert all(
        words in said for words in ("second time", "third time, in this slot", "GB/s to the card", "Gen4 x4")
    )
    assert "Swap it with a sound card" in said

    swap(rig)
    assert rig.json("health", "--load")["status"] == "ok"
    assert "has not come back since the card left port 0000:00:01.0" in conclusions(rig, 1)
    fall(rig, 1)
    assert "the fault followed the card" in rig.blamed("fatal_xid")["evidence"][-1]
    assert "fourth time, in 2 slots" in rig.blamed("fatal_xid")["message"]
    assert "followed the card that was in this slot before" in conclusions(rig, 0)


@pytest.mark.real
@pytest.mark.preload("torch")
def test_a_fault_that_strikes_the_next_card_stayed_with_the_slot(start, stranger):
    rig = start(cards_toml(2))
    rig.sim("bad-slot", 0)
    rig.occupy(0, stranger.pid)
    eventually(lambda: rig.column("state")[0] == "lost")
    stranger.kill()
    stranger.wait()
    rig.sim("renumber")
    swap(rig)
    rig.occupy(0, rig.process.pid)
    eventually(lambda: rig.column("state")[0] == "lost")
    for card in (0, 1):
        assert "the fault stayed with the slot, at port 0000:00:01.0, through 2 cards" in conclusions(
            rig, card
        )
    assert "second time in this slot, and the first with this card" in rig.ctl("health").stdout


def test_a_narrow_link_is_told_apart_too_and_counts_once_in_a_boot(start):
    rig = start(cards_toml(2) + 'trained = "gen4 x1"\nslot = "b\\u001b[2J"')
    rig.stop()
    (past,) = rig.start().json("gpu", "history", 1)["gpus"]
    assert [entry["fault"] for entry in past["entries"] if entry["fault"]] == ["link"]
    swap(rig)
    said = rig.ctl("gpu", "history", 1).stdout
    assert "A degraded link: the fault stayed with the slot" in said and "moved here from port" in said
    assert "\x1b" not in said
    assert_refused(rig.ctl("gpu", "history", 7), 2, "no card 7")


def test_the_third_rush_of_errors_keeps_the_card_out(start):
    rig = start(cards_toml(2))
    rig.sim("aer", 1, 500)
    for _ in range(2):
        eventually(lambda: rig.findings("fail"))
        assert rig.column("hold") == [None, None]
        rig.reboot()
    assert "third time, in this slot" in rig.blamed("repeated")["message"]
    rig.sim("clear")
    assert rig.reboot().column("state") == ["idle", "quarantined"]
    rig.json("gpu", "undrain", 1)
    assert rig.findings() == []
