"""Names, limits and budgets stay with the physical cards."""

import json
import re
import shutil

import pytest
from msgspec.structs import replace

from rigd.model.cabling import Cabling, Spot
from rigd.model.config import Circuit, Config, GpuSettings
from rigd.model.values import CardId, CardRef, PowerLimit
from rigd.policy.cabling.resolve import Survey, resolve
from support.harness import ROOT, Rig, cards_toml, eventually

pytestmark = pytest.mark.virtual

RELEASED = ROOT / "tests" / "released" / "0.1.0"


def circuit(name, cards_w, *cards):
    listed = f"gpus = {json.dumps(cards)}\n" if cards else ""
    return f'[[circuit]]\nname = "{name}"\nvolts = 100\namps = {cards_w / 72}\n{listed}'


NAMED = '[[gpu]]\nid = "02:00.0"\nname = "second"\nlimit = 170\n'
TWO = circuit("a", 400, "01:00.0", "second") + circuit("b", 700, "03:00.0", "04:00.0") + NAMED


def move(rig, *words):
    rig.sim(*words)
    rig.stop()
    rig.start()


def members(rig, uuids):
    """Returns each circuit's cards, by the numbers that they had at first."""
    status = rig.status()
    numbers = {card["bus_id"]: uuids.index(card["uuid"]) for card in status["gpus"]}
    return {each["name"]: sorted(map(numbers.get, each["gpus"])) for each in status["circuits"]}


@pytest.mark.real
def test_a_renumbering_changes_nothing_but_the_addresses(start):
    rig = start(config=TWO)
    uuids = rig.column("uuid")
    rig.json("power", "set", 300, "--gpus", 3)
    rig.json("gpu", "drain", 2)
    for _ in range(2):
        move(rig, "renumber")
    assert (rig.column("uuid"), rig.column("bus_id")) == (uuids, [f"0000:0{n}:00.0" for n in (3, 4, 5, 6)])
    assert members(rig, uuids) == {"a": [0, 1], "b": [2, 3]}
    assert (rig.column("name"), rig.column("state")[2]) == ([None, "second", None, None], "drained")
    job = rig.hold("go", "all")
    assert (rig.true_limits_w(), rig.findings()) == ([230, 170, 100, 300], [])
    assert "not here" not in rig.ctl("status").stdout
    (told,) = [found for found in rig.findings("info") if found["check"] == "renumbered"]
    assert "0000:01:00.0 means the card at 0000:03:00.0" in told["evidence"]
    rig.release("go", job)

    # The owner now corrects the file to the addresses that `status` shows.
    rig.configure(re.sub(r"0([1-4]):", lambda found: f"0{int(found[1]) + 2}:", TWO))
    rig.json("reload")
    assert (members(rig, uuids), rig.column("name")[1]) == ({"a": [0, 1], "b": [2, 3]}, "second")
    assert not [
        found for found in rig.findings("info", "warn") if found["check"] in ("renumbered", "cabling")
    ]


@pytest.mark.preload("torch")
@pytest.mark.real
def test_measured_links_stay_with_renumbered_cards(start):
    rig = start("mixed7")
    before = rig.json("bench", "--gpus", "2-3")
    move(rig, "renumber")
    after, bus_ids = rig.client.call("GET", "bench"), rig.column("bus_id")[2:4]
    assert [link["bus_id"] for link in after["links"]] == after["allreduce"]["gpus"] == bus_ids
    assert [link["h2d_gb_per_s"] for link in after["links"]] == [
        link["h2d_gb_per_s"] for link in before["links"]
    ]
    assert [(each["uplink"], each["gpus"]) for each in after["shared"]] == [("0000:07:00.0", bus_ids)]


def test_a_released_rig_is_safe_when_the_upgrade_and_the_renumbering_come_together(folder):
    rig = Rig(folder, (RELEASED / "rig.toml").read_text(), (RELEASED / "rigd.toml").read_text())
    shutil.copytree(RELEASED / "state", rig.state)
    (rig.state / "sim").mkdir()
    rig.write("state/sim/moves.json", '[{"kind": "renumber"}]')
    rig.start()
    try:
        assert rig.status()["circuits"][0]["gpus"] == [f"0000:0{n}:00.0" for n in (2, 3, 4, 5)]
        assert rig.column("name") == ["shelf1-left", None, None, None]
    finally:
        rig.close()


def test_swapped_cards_count_on_both_circuits_until_the_owner_says_where_they_are(start):
    rig = start(config=TWO)
    uuids = rig.column("uuid")
    move(rig, "swap", "1,3")
    assert rig.column("name") == [None, None, None, "second"]
    assert members(rig, uuids) == {"a": [0, 1, 3], "b": [1, 2, 3]}
    job = rig.hold("go", "all")
    limits_w = rig.true_limits_w()
    assert max(limits_w[0] + limits_w[1], limits_w[0] + limits_w[3]) <= 400
    rig.release("go", job)
    rig.stop()
    first, second = [found for found in rig.start().findings() if found["check"] == "cabling"]
    assert (first["gpus"], second["gpus"]) == (["0000:02:00.0"], ["0000:04:00.0"])
    assert "may draw from circuit a" in first["message"]
    assert "only circuit b, run `sudo rigctl gpu accept 0000:02:00.0 --cables`" in first["advice"]

    assert "counts against circuit b" in rig.ctl("gpu", "accept", "0000:02:00.0").stdout
    rig.configure(circuit("a", 400, "01:00.0") + circuit("b", 700, "03:00.0", "04:00.0", "second") + NAMED)
    rig.json("reload")
    assert members(rig, uuids) == {"a": [0], "b": [1, 2, 3]}
    assert rig.findings() == []


def test_a_card_in_a_slot_that_was_empty_may_be_on_any_circuit(start):
    rig = start(config=TWO)
    uuids = rig.column("uuid")
    move(rig, "move", 0)
    assert members(rig, uuids) == {"a": [0, 1], "b": [0, 2, 3]}
    assert rig.blamed("cabling")["gpus"] == ["0000:05:00.0"]


def test_a_card_that_is_added_is_held_low_until_it_has_a_circuit(start):
    rig = start(config=TWO)
    running = rig.hold("go", "2,")
    rig.sim("add", "RTX 4090")
    finding = rig.blamed("no_circuit")
    assert rig.true_limits_w()[4] == 150
    job = rig.hold("go", "4,")
    assert rig.true_limits_w() == [100, 100, 350, 100, 150]
    assert "since it is on no circuit" in rig.ctl("power").stdout
    added = rig.column("uuid")[4]
    assert finding["evidence"] == [f"card 4 (0000:05:00.0) is {added}"]
    assert [each["allocated_w"] * 0.9 for each in rig.status()["circuits"]] == pytest.approx(
        [350, 600], abs=0.1
    )
    rig.configure(TWO + circuit("c", 300, added))
    rig.json("reload")
    assert (rig.true_limits_w()[4], rig.findings()) == (300, [])
    assert [rig.job(each)["state"] for each in (running, job)] == ["running"] * 2
    assert not [event for event in rig.events("health") if event["finding"]["check"] != "no_circuit"]


def test_the_only_circuit_has_every_card_and_one_that_returns_from_a_virtual_machine(start):
    rig = start(cards_toml(3), "[power]\nlimit = 240\n" + circuit("all", 1000))
    rig.sim("vfio", 1)
    eventually(lambda: rig.column("state") == ["idle", "idle", "unmanaged"] and rig.column("index")[1] == 1)
    rig.stop()
    rig.start().sim("clear")
    eventually(lambda: rig.column("state") == ["idle"] * 3)
    eventually(lambda: rig.true_limits_w() == [100] * 3)
    rig.sim("add")
    eventually(lambda: rig.column("state") == ["idle"] * 4)
    rig.hold("go", "all")
    assert (rig.true_limits_w(), rig.events("health")) == ([240] * 4, [])


def test_a_card_that_is_added_counts_on_every_supply_until_the_owner_says_where_it_is(start):
    supplies = "".join(f'[[psu]]\nname = "{n}"\nwatts = 500\ngpus = ["0{n}:00.0"]\n' for n in (1, 2))
    rig = start(cards_toml(2), circuit("all", 2000) + supplies)
    rig.sim("add")
    assert "may draw from supply 1 or supply 2" in rig.blamed("cabling")["message"]
    rig.hold("go", "all")
    assert rig.true_limits_w() == [200] * 3
    rig.json("gpu", "accept", 2)
    eventually(lambda: rig.true_limits_w() == [350] * 3)
    assert rig.findings() == []


def test_a_new_card_does_not_cost_the_others_their_caps_after_an_upgrade_of_the_driver(start):
    rig = start(cards_toml(2), "[power]\nlimit = 240")
    worker = rig.worker()
    rig.sim("mismatch")
    rig.sim("add")
    rig.blamed("driver")
    rig.change(0, limit_w=350)
    eventually(lambda: rig.true_limits_w()[0] == 240)
    assert rig.worker() == worker


def uuid(letter):
    return f"GPU-{ord(letter):08x}-0000-0000-0000-000000000000"


def address(bus):
    return f"0000:{bus:02x}:00.0"


def homes(*boots, ports=True):
    """Returns each circuit's cards after the last boot, and which card is named.

    A boot has the cards in their slots, the first one's bus, the buses on each circuit and the named one's.
    """
    memory = Cabling()
    for letters, first_bus, circuits, named_bus in boots:
        config = Config(
            circuits=tuple(
                Circuit(name, 120, 20, tuple(CardRef(address(int(bus))) for bus in buses))
                for name, buses in circuits.items()
            ),
            gpus=(GpuSettings(CardId(address(named_bus)), "mine", PowerLimit("170 W")),),
        )
        filled = [(slot, letter) for slot, letter in enumerate(letters) if letter != "_"]
        spots = [
            Spot(uuid(letter), address(first_bus + slot), f"0000:00:0{slot}.0", order)
            for order, (slot, letter) in enumerate(filled)
        ]
        if not ports:
            spots = [replace(spot, place=spot.bus_id) for spot in spots]
        resolved = resolve(config, Survey(spots), memory)
        memory = resolved.memory
    found = {
        each.name: "".join(sorted(letter for letter in letters if uuid(letter) in each.gpus))
        for each in resolved.config.circuits
    }
    named = "".join(each for each in letters if resolved.config.settings_for("", uuid(each)).name)
    return found, named


THEN = {"x": "12", "y": "34", "z": "5"}
FIRST = "ABCDE", 1, THEN, 2
SAME = {"x": "AB", "y": "CD", "z": "E"}


@pytest.mark.parametrize("ports", [True, False], ids=["ports", "virtual machine"])
@pytest.mark.parametrize(
    ("boot", "expected"),
    [
        (("ABCDE", 2, THEN, 2), (SAME, "B")),
        (("ABCDE", 2, {"x": "23", "y": "45", "z": "6"}, 3), (SAME, "B")),
        (("ABCDE", 2, {"x": "23", "y": "34", "z": "5"}, 2), (SAME, "B")),  # It is corrected in part.
        (("ABCDE", 2, {"w": "12", "y": "34", "z": "5"}, 2), ({"w": "AB", "y": "CD", "z": "E"}, "B")),
        (("ACBDE", 1, THEN, 2), ({"x": "ABC", "y": "BCD", "z": "E"}, "B")),
        (("BACDE", 1, THEN, 2), (SAME, "B")),
        (("ANCDE", 1, THEN, 2), (SAME | {"x": "AN"}, "N")),
        (("A_CDE", 1, THEN, 2), (SAME | {"x": "A"}, "")),
        (("ABCDEN", 1, THEN, 2), ({"x": "ABN", "y": "CDN", "z": "EN"}, "B")),
    ],
)
def test_what_each_change_leaves_on_each_circuit(boot, expected, ports):
    assert homes(FIRST, boot, ports=ports) == expected


def test_an_address_typed_after_a_renumbering_means_both_cards_where_that_is_not_clear():
    found, _ = homes(FIRST, ("ABCDE", 2, {"x": "1", "y": "234", "z": "5"}, 2))
    assert found == {"x": "A", "y": "ABCD", "z": "E"}


def test_a_card_that_was_away_for_repair_gets_its_name_and_its_circuit_back():
    assert homes(FIRST, ("ANCDE", 1, THEN, 2), FIRST) == (SAME, "B")


def test_a_card_that_hangs_before_it_has_told_its_uuid_counts_on_every_circuit():
    config = Config(circuits=(Circuit("x", 120, 20, (CardRef(uuid("A")),)), Circuit("y", 120, 20)))
    spots = [Spot(uuid("A"), address(1), "0000:00:01.0", 0), Spot(None, address(2), "0000:00:02.0", 1)]
    resolved = resolve(config, Survey(spots, silent={address(2)}), Cabling())
    assert [each.gpus for each in resolved.config.circuits] == [(uuid("A"), address(2)), (address(2),)]
