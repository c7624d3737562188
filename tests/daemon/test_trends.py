"""The findings that need a card's past: repairs, a card that does not rest, and dust."""

import time

import pytest

from support.harness import assert_refused, cards_toml, eventually

pytestmark = pytest.mark.virtual


def notes(rig, check):
    return [finding for finding in rig.findings("info") if finding["check"] == check]


def conclusions(rig, card):
    return " ".join(rig.json("gpu", "history", card)["gpus"][0]["conclusions"])


@pytest.mark.real
@pytest.mark.parametrize(
    ("fault", "check", "words"),
    [
        (("link", 1, "gen4 x1"), "link", "ran at Gen4 x4 under load"),
        (("slow", 1, 2), "bandwidth", "moved 6."),
        (("replays", 1, 3), "replays", "had no errors"),
    ],
)
def test_a_drained_card_is_tried_after_its_repair_and_called_repaired(start, fault, check, words):
    rig = start(cards_toml(2))
    rig.sim(*fault)
    rig.ctl("health", "--load")
    rig.blamed(check)
    rig.json("gpu", "drain", 1)
    rig.sim("clear")
    assert "Swap it" in conclusions(rig.reboot(), 1)
    done = rig.ctl("health", "--load")
    assert (done.returncode, "Left out" in done.stderr, "repaired: " in done.stdout) == (
        0,
        False,
        True,
    )
    said = conclusions(rig, 1)
    assert ("repaired" in said, words in said, "Swap" in said) == (True, True, False)
    assert rig.column("state")[1] == "drained"


def test_a_fault_that_returns_after_a_repair_is_open_again(start, stranger):
    rig = start(cards_toml(2))
    rig.occupy(1, stranger.pid)
    for _ in range(2):
        rig.sim("link", 1, "gen4 x1")
        rig.blamed("link")
        assert "Swap it" in conclusions(rig, 1)
        rig.sim("clear")
        eventually(lambda: "repaired" in conclusions(rig, 1))
    assert sum("is repaired" in event["message"] for event in rig.events("recovered")) == 2


def test_accepting_a_slow_link_is_no_repair(start, stranger):
    rig = start(cards_toml(2))
    rig.occupy(1, stranger.pid)
    rig.sim("link", 1, "gen4 x1")
    rig.blamed("link")
    rig.json("gpu", "accept", 1, "--link", "--yes")
    time.sleep(30)
    assert (rig.findings(), "repaired" in conclusions(rig, 1)) == ([], False)


def test_a_card_that_does_not_rest_is_found_with_its_cost(start, stranger):
    rig = start(cards_toml(3), '[energy]\nprice_per_kwh = 0.3\ncurrency = "EUR"')
    rig.sim("restless", 1)
    time.sleep(50)  # A healthy card may take this long.
    assert rig.findings() == []
    finding = rig.blamed("idle_power")
    assert (finding["gpus"], "P0 at 112 W" in finding["message"]) == (["0000:02:00.0"], True)
    assert "87 W while idle, which is 64 kWh a month, or 19.05 EUR" in finding["cost"]
    assert "rest at 25 W" in finding["evidence"][0]
    rig.hardware.attach(rig.hardware.boards[1], stranger.pid, 300, load_percent=0)  # a server that waits
    time.sleep(70)
    assert rig.findings() == []


def test_a_card_that_does_not_rest_is_announced_once_however_many_jobs_it_runs(start, stranger):
    rig = start(cards_toml(2))
    rig.sim("restless", 1)
    time.sleep(70)
    rig.occupy(1, stranger.pid)
    time.sleep(70)
    stranger.kill()
    rig.stop(), rig.start()
    time.sleep(70)
    assert (len(rig.findings()), len(rig.events("health")), rig.events("recovered")) == (1, 1, [])
    rig.sim("clear")
    assert "idle_power" in eventually(lambda: rig.events("recovered"))[0]["message"]


@pytest.mark.parametrize(
    ("days", "draw_w", "source"), [(31, 60, "rested before at 25"), (0, 112, "usually rests"), (0, 60, None)]
)
def test_a_single_card_that_does_not_rest_is_compared_with_its_past(start, days, draw_w, source):
    rig = start(cards_toml(1))
    if days:
        rig.sim("history", days)
    rig.sim("restless", 0, draw_w)
    time.sleep(70)
    assert [source in finding["evidence"][0] for finding in rig.findings()] == ([True] if source else [])


@pytest.mark.parametrize(("dusty", "noted"), [("2", ["0000:03:00.0"]), ("all", []), (None, [])])
def test_a_dusty_card_gets_a_note_and_a_warm_room_none(start, dusty, noted):
    rig = start(cards_toml(4))
    if dusty:
        rig.sim("dust", dusty)
    rig.sim("history")
    assert [bus_id for note in notes(rig, "dust") for bus_id in note["gpus"]] == noted
    assert ("hotter than a month ago" in rig.ctl("report").stdout) == bool(noted)
    assert [bus_id for note in notes(rig.reboot(), "dust") for bus_id in note["gpus"]] == noted
    rig.sim("swap", "2,3")  # In another slot the card has other air.
    rig.stop()
    assert notes(rig.start(), "dust") == []


def test_the_simulator_makes_up_a_month(start):
    rig = start(cards_toml(2), "[power]\nlimit = 240")
    assert_refused(rig.ctl("sim", "history", "0"), 2, "1 to 400 days")
    rig.sim("history")
    card = rig.client.call("GET", "history", seconds=30 * 86_400)["gpus"][0]
    assert ({*card["limit_w"][:-1]}, card["power_w"].count(None)) == ({240, 192, None}, 5)
    report = rig.json("report", "--since", "30d")
    assert ([each["was_outage"] for each in report["reboots"]], report["fault_count"]) == ([True], 3)
    assert rig.submit("true") > sum(report["ended_jobs"].values()) > 40
    assert rig.ctl("logs", 1).returncode == rig.ctl("show", 1).returncode == 0
