"""Circuits and supplies, through the real daemon."""

import asyncio
import json
import random
import re
import sys
import time

import pytest

from rigd.model.config import Config, Psu
from rigd.policy.power.asks import JobUse
from support import virtual_rig
from support.harness import ROOT, alive, assert_refused, cards_toml, environment, eventually, run

pytestmark = pytest.mark.virtual


def run_trials(sequences, sabotage="", seed=0):
    """They take over the clocks, the log and the limit on files, so they get a process of their own."""
    script = f"from support import budget_trial\n{sabotage}\nbudget_trial.main()"
    options = "--sequences", sequences, "--processes", 1, "--seed", seed
    return run(sys.executable, "-c", script, *options, env=environment(PYTHONPATH=f"{ROOT}:{ROOT}/tests"))


def addresses(*indices):
    return json.dumps([f"0{index + 1}:00.0" for index in indices])


def circuit(cards_w, *indices):
    """One that leaves its cards so many watts."""
    return f'[[circuit]]\nname = "wall"\nvolts = 100\namps = {cards_w / 72}\ngpus = {addresses(*indices)}\n'


def psu(cards_w, *indices):
    return f'[[psu]]\nname = "left"\nwatts = {cards_w / 0.8}\ngpus = {addresses(*indices)}\n'


def test_the_invariant_holds_over_random_rigs_faults_and_crashes():
    result = run_trials(100)
    assert result.returncode == 0, result.stderr
    assert int(re.search(r"([0-9,]+) raises checked", result.stdout)[1].replace(",", "")) > 1000


@pytest.mark.parametrize(
    "seed",
    [244, 714],
    ids=["a service fills the better circuit", "a new card takes the slot of one that moved"],
)
def test_sequences_that_few_seeds_make(seed):
    result = run_trials(1, seed=seed)
    assert result.returncode == 0, result.stderr


def test_a_card_that_turns_foreign_while_a_job_waits_for_it_counts_at_its_limit(folder):
    cards = [virtual_rig.Card(number, 400, 575, 575, 25, 575) for number in range(2)]
    world = virtual_rig.World(cards, Config(psus=(Psu("only", 625),)), folder, random.Random(0))

    async def play():
        await world.start_daemon()
        world.rig.jobs.uses = lambda: {cards[0].bus_id: JobUse(1, started=False)}
        cards[0].foreign = True
        await asyncio.sleep(2)
        lack = world.rig.power.watts().now.shortfall([cards[1].bus_id])
        await world.stop_daemon(clean=True)
        return lack

    lack = virtual_rig.run(play())
    assert (lack.needed_w, lack.spare_w) == (375, 75)


@pytest.mark.slow
def test_that_check_catches_a_governor_that_raises_without_looking():
    sabotage = "from rigd.policy.power.governor import Governor\nGovernor._fits = lambda *_: True"
    result = run_trials(60, sabotage)
    assert result.returncode == 1
    assert "raising card" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "sabotage",
    [
        "from rigd.policy.cabling import moves\nmoves.has_moved = lambda *_: False",
        "from rigd.policy.cabling import addresses\naddresses.read = lambda tables, _, spots, __, "
        "read=addresses.read: read(tables, {}, spots, {})",
        "from rigd.daemon.store.powerfile import PowerFile\nPowerFile.save = lambda *_: None",
    ],
    ids=["swaps", "addresses", "stored caps"],
)
def test_that_check_catches_a_daemon_that_forgets(sabotage):
    result = run_trials(40, sabotage)
    assert (result.returncode, result.stderr[:5]) == (1, "seed ")


def test_watts_move_to_busy_cards_within_a_circuit_and_a_supply(start, stranger):
    rig = start(config="[power]\nlimit = 300\n" + circuit(900, 0, 1, 2, 3) + psu(380, 0, 1))
    assert rig.true_limits_w() == [100] * 4
    first = rig.hold("first", "2-3")
    assert (rig.job(first)["state"], rig.true_limits_w()) == ("running", [100, 100, 300, 300])

    rig.occupy(0, stranger.pid)
    eventually(lambda: rig.true_limits_w() == [266, 100, 266, 266])
    second = rig.hold("second", "1,")
    assert rig.true_limits_w() == [190, 190, 260, 260]
    assert rig.job(second)["notes"] == [
        "Cap on card 1 (0000:02:00.0): 190 W: its share of supply left; at most 300 W from [power] limit."
    ]
    power = rig.json("power")
    assert [(use["allocated_w"], use["budget_w"]) for use in power["circuits"] + power["psus"]] == [
        (1000, 1000),
        (380, 380),
    ]

    rig.release("first", first)
    eventually(lambda: rig.true_limits_w() == [190, 190, 100, 100])
    assert "idle, at its floor for circuit wall" in rig.ctl("power").stdout
    assert rig.stop() == 0
    assert rig.true_limits_w() == [190, 190, 260, 260]  # no card is stranded at its floor


@pytest.mark.parametrize("gpus", [1, 2])
def test_a_job_with_a_cap_of_its_own_settles_on_its_cards(start, gpus):
    rig = start(config=circuit(1400, 0, 1, 2, 3))
    job = rig.hold("go", gpus, "--power", 150)
    eventually(lambda: rig.job(job)["state"] == "running", 10)
    assert sorted(rig.true_limits_w()) == [100] * (4 - gpus) + [150] * gpus


def test_a_limit_that_cannot_be_met_is_warned_of_and_shared(start):
    rig = start("rack26")
    assert rig.true_limits_w() == [450] * 26  # no configuration, and no `power set`
    assert "rigd holds this budget once a limit is set" in rig.status()["warnings"][0]
    warnings = rig.json("power", "set", "240")["warnings"]
    assert len(warnings) == 3
    assert "8 cards at 240 W need 2,133 W at the wall, and circuit rack-a gives 1,920 W" in warnings[0]
    assert "each gets 216 W" in warnings[0]
    assert "limited to 216 and 240 W" in rig.ctl("plan", "--gpus", "all").stdout

    spread = rig.hold("spread", 12)
    assert sorted(rig.true_limits_w()) == [150] * 14 + [240] * 12
    rig.release("spread", spread)
    rig.hold("all", "all")
    assert rig.true_limits_w() == [216] * 24 + [240] * 2
    assert rig.json("power", "set", "216")["warnings"] == []
    rig.json("power", "reset")
    assert rig.true_limits_w() == [450] * 26


def test_where_the_floors_do_not_fit_jobs_wait_for_watts(start):
    rig = start(cards_toml(4, "RTX 5090"), circuit(1000, 0, 1, 2, 3))
    assert "Even at their floors, 4 cards need 1,778 W at the wall" in rig.ctl("power").stdout
    assert rig.status()["circuits"][0]["floors_fit"] is False
    assert_refused(
        rig.ctl("run", "--gpus", 3, "--launcher", "none", "--", "true"), 2, "never start", "1,333 W"
    )

    first = rig.hold("first")
    assert rig.true_limits_w() == [575, 400, 400, 400]
    pair, single = rig.hold("pair", 2), rig.shell("true")
    assert rig.job(pair)["reason"].startswith(
        f"waiting for watts, behind job {first}: its cards need 833 W more"
    )
    assert "waiting for watts" in rig.ctl("jobs").stdout
    assert rig.job(single)["state"] == "queued"  # it would fit, and could starve the pair

    rig.release("first", first)
    eventually(lambda: rig.job(pair)["state"] == "running")
    assert sorted(rig.true_limits_w()) == [400, 400, 475, 475]  # beside two cards that rest at 25 W
    assert rig.status()["circuits"][0]["allocated_w"] <= rig.status()["circuits"][0]["budget_w"]
    assert "waiting for watts" in rig.job(single)["reason"]
    rig.release("pair", pair)
    assert rig.ctl("wait", single).returncode == 0


def test_a_card_that_stops_answering_counts_at_its_highest_limit(start):
    rig = start(config=circuit(900, 0, 1, 2, 3))
    rig.hold("go", "0-1")
    assert rig.true_limits_w() == [350, 350, 100, 100]
    rig.change(2, fault="hung")
    eventually(lambda: rig.true_limits_w() == [160, 160, 100, 100])  # card 2 could be at 480 W
    rig.change(2, fault=None)
    eventually(lambda: rig.true_limits_w() == [350, 350, 100, 100])


@pytest.mark.real
@pytest.mark.preload("torch")
def test_a_card_named_by_uuid_stays_in_its_budget_when_it_never_answers(start):
    rig = start()
    uuids = json.dumps(rig.column("uuid")[:2])
    rig.stop()
    rig.change(1, fault="lost")
    rig.configure(f'[[psu]]\nname = "left"\nwatts = 1000\ngpus = {uuids}')
    for file in rig.state.glob("rigd.db*"):  # so it has never seen the card
        file.unlink()
    rig.start().hold("go", "0,")
    assert rig.true_limits_w()[0] == 200


def test_without_the_privilege_the_rig_is_watched_and_jobs_keep_within_the_budget(start):
    rig = start()
    rig.stop()
    for index in range(4):
        rig.change(index, fault="denied")
    rig.configure(circuit(800, 0, 1, 2, 3))
    rig.start()
    warnings = " ".join(rig.status()["warnings"])
    assert "denies permission" in warnings
    assert "over its budget of 889 W: rigd cannot lower cards 0-3" in warnings
    first, second = rig.hold("first", 2), rig.shell("true")
    assert "Not capped" in rig.job(first)["notes"][0]
    assert "waiting for watts" in rig.job(second)["reason"]
    assert rig.column("power_w") == [25] * 4


@pytest.mark.real
def test_no_write_passes_the_budget_when_the_daemon_is_killed_at_random(start):
    rig = start(config=circuit(700, 0, 1, 2, 3) + psu(400, 1, 2))
    limits_w, journal, generator = rig.true_limits_w(), rig.write("state/sim/writes", ""), random.Random(4)
    after_kills = {}
    for _ in range(6):
        for _ in range(3):
            request = {
                "gpus": str(generator.randint(1, 3)),
                "launcher": "none",
                "command": ["/bin/sleep", "0.1"],
            }
            rig.client.call("POST", "jobs", request)
        time.sleep(generator.uniform(0, 0.3))
        worker_pid = rig.worker().pid
        rig.stop(kill=True)
        eventually(lambda pid=worker_pid: not alive(pid))
        # The worker can die between a write and its line in the journal, so the cards are asked too.
        after_kills[len(journal.read_text().splitlines())] = rig.true_limits_w()
        rig.start()
    eventually(lambda: not rig.client.call("GET", "jobs", ended=0)["jobs"])
    writes, states = journal.read_text().splitlines(), list(after_kills.values())
    for number, write in enumerate(writes):
        index, limit_w = write.split()
        limits_w = list(after_kills.get(number, limits_w))
        limits_w[int(index)] = float(limit_w)
        states.append(limits_w)
    assert [state for state in states if sum(state) > 700 or sum(state[1:3]) > 400] == []
    assert len(writes) > 20
