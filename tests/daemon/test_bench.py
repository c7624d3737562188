"""The probes, on simulated cards, and what becomes of their results."""

import os
import signal
import sys
import time

import pytest

from rigd.runtime.probes import sharing
from support.harness import cards_toml, eventually

pytestmark = pytest.mark.preload("torch")

FIRST, SECOND, THIRD = (f"0000:0{n}:00.0" for n in (1, 2, 3))
PLAN = "--params", "350M", "--step-ms", 120


def cards(*extras):
    card = '[[card]]\nbus_id = "0{}:00.0"\nmodel = "RTX 3090"\nlink = "gen4 x8"\n{}\n'
    return "".join(card.format(number, extra) for number, extra in enumerate(extras, 1))


def switch(link, extra=""):
    return f'[[switch]]\nname = "s"\nbus_id = "10:00.0"\nlink = "{link}"\n{extra}\n'


def probes(rig):
    return rig.children("rigd.runtime.probes")


def test_the_card_on_the_chipset_is_found_and_placed_last(start):
    rig = start(switch("gen4 x4") + cards('behind = "s"', "", ""))
    bench = rig.json("bench")
    assert [link["h2d_gb_per_s"] for link in bench["links"]] == pytest.approx([6.3, 12.6, 12.6], rel=0.03)
    assert [link["both_gb_per_s"] for link in bench["links"]] == pytest.approx([12.6, 25.2, 25.2], rel=0.03)
    assert {(link["gen"], link["width"], link["bad_bytes"]) for link in bench["links"]} == {(4, 8, 0)}
    reduced = bench["allreduce"]
    assert reduced["busbw_gb_per_s"] == pytest.approx(3.94, rel=0.01)
    assert reduced["busbw_gb_per_s"] == pytest.approx(reduced["algbw_gb_per_s"] * 4 / 3, rel=0.01)
    assert [card["narrowest"] for card in rig.json("topo")["gpus"]] == ["0000:10:00.0", SECOND, THIRD]
    assert "narrowest hop of card 0" in rig.ctl("topo").stdout
    assert rig.findings() == []

    rig.reboot()
    assert rig.json("plan", "--gpus", 2, *PLAN)["gpus"] == [SECOND, THIRD]
    plan = rig.json("plan", "--gpus", "all", *PLAN)
    assert (plan["busbw_source"], plan["busbw_gb_per_s"]) == ("measured", reduced["busbw_gb_per_s"])
    assert "THEORY" in rig.ctl("bench", "--stored").stdout

    rig.sim("link", 1, "gen4 x2")
    eventually(lambda: [link["bus_id"] for link in rig.json("bench", "--stored")["links"]] == [FIRST, THIRD])
    assert rig.json("bench", "--stored")["allreduce"] is None


@pytest.mark.parametrize("hidden", [pytest.param("false", marks=pytest.mark.slow), "true"])
def test_cards_that_share_are_found_and_jobs_spread_whether_or_not_sysfs_shows_it(start, hidden):
    rig = start(switch("gen4 x8", f"hidden = {hidden}") + cards('behind = "s"', 'behind = "s"', ""))
    rig.json("health", "--load")
    bench = rig.json("bench", "--stored")
    assert [link["together_gb_per_s"] for link in bench["links"]] == pytest.approx([6.3, 6.3, 12.6], rel=0.05)
    (group,) = bench["shared"]
    assert (group["gpus"], group["uplink"] is None) == ([FIRST, SECOND], hidden == "true")
    assert group["gb_per_s"] == pytest.approx(12.6, rel=0.05)
    assert rig.json("plan", "--gpus", 2, *PLAN)["gpus"] == [FIRST, THIRD]
    assert "Cards 0-1 share" in rig.ctl("topo").stdout


def test_unseen_groups_take_a_run_each_and_not_one_for_each_pair():
    groups, runs = [range(4), range(9, 12), range(20, 26)], []

    def measure(some):
        runs.append(some)
        mates = {
            card: [other for other in some if any(card in g and other in g for g in groups)] for card in some
        }
        return {card: min(6.3, 10 / max(1, len(mates[card]))) for card in some}

    found = sharing.find(dict.fromkeys(range(28), 6.3), measure(range(28)), {}, measure)
    assert [(members, round(gb_per_s)) for _, members, gb_per_s in found] == [(list(g), 10) for g in groups]
    assert len(runs) == 4


@pytest.mark.slow
def test_a_slow_card_is_found_by_its_siblings_and_by_its_own_past(start):
    rig = start(cards("", "gb_per_s = 6.5", ""))
    rig.json("health", "--load")
    finding = rig.blamed("bandwidth")
    assert (finding["gpus"], "cards on like links move 12." in finding["message"]) == ([SECOND], True)
    assert rig.json("plan", "--gpus", 2, *PLAN)["gpus"] == [FIRST, THIRD]
    rig.sim("slow", "0,2", 6.5)
    rig.json("health", "--load")
    assert [(f["gpus"], "it has moved 12." in f["message"]) for f in rig.findings()] == [
        ([FIRST], True),
        ([THIRD], True),
    ]
    rig.json("gpu", "accept", "all", "--yes")
    assert rig.findings() == []


@pytest.mark.slow
def test_a_cable_that_corrupts_data_and_one_that_stays_slow_are_caught_by_the_copies(rig):
    rig.sim("corrupt", 2)
    rig.sim("link", 1, "gen1 x4")
    rig.sim("aer", 0, 100)
    result = rig.ctl("bench", "--gpus", "0-2")
    assert (result.returncode, result.stdout.count("CORRUPT")) == (1, 1)
    assert "All-reduce on cards 0-1" in result.stdout
    assert (rig.blamed("corruption")["gpus"], rig.blamed("link")["gpus"]) == ([THIRD], [SECOND])
    assert rig.column("state") == ["idle", "idle", "quarantined", "idle"]
    first, second, _ = rig.json("bench", "--stored")["links"]
    assert (first["aer_errors"] > 0, second["aer_errors"], second["gen"]) == (True, 0, 1)
    rig.reboot()
    assert rig.ctl("bench", "--gpus", 2).returncode == 1  # no clean check, and so no return
    assert rig.column("state")[2] == "quarantined"


@pytest.mark.slow
def test_a_hang_is_retried_without_p2p_and_later_jobs_get_that(start):
    rig = start(cards_toml(3), "[bench]\nauto = false\ntimeout_s = 8")
    rig.sim("nccl-hang")
    result = rig.ctl("bench", "--gpus", "0-1")
    assert result.returncode == 0, result.stderr
    assert "made no progress for 8" in result.stderr
    assert "with NCCL_P2P_DISABLE=1" in result.stdout
    assert probes(rig) == []
    assert rig.blamed("nccl_workaround")["severity"] == "warn"

    def variable(gpus, **env):
        return rig.ctl(
            "run", "--gpus", gpus, "--launcher", "none", "--", "printenv", "NCCL_P2P_DISABLE", env=env
        ).stdout

    rig.reboot()
    assert [variable(2), variable(1), variable(2, NCCL_P2P_DISABLE="0")] == ["1\n", "", "0\n"]
    rig.sim("clear")
    rig.json("bench")
    assert (variable(2), rig.findings()) == ("", [])


@pytest.mark.slow
@pytest.mark.preload(None)
def test_it_waits_for_the_cards_on_its_uplink_and_holds_its_place(start):
    rig = start(switch("gen4 x8") + cards('behind = "s"', 'behind = "s"', ""))
    neighbour = rig.hold("go", "1,")
    with rig.spawn("bench", "--gpus", 0) as bench:
        eventually(lambda: rig.column("probe") == ["reserved", "reserved", None])
        later = rig.shell("true", "0,")
        assert rig.job(later)["reason"] == "waiting for 1 card, behind a probe"
        assert rig.ctl("run", "--launcher", "none", "--", "true").returncode == 0
        assert any("waiting for card 1 (0000:02:00.0), in use" in line for line in bench.stdout)
        assert rig.json("bench", "--gpus", 2)["state"] == "done"  # nor does it hold other probes up
        rig.release("go", neighbour)
        (probe,) = eventually(lambda: probes(rig))
        with open(f"/proc/{probe.pid}/status") as status:
            assert {"CapEff:\t0000000000000000\n", "NoNewPrivs:\t1\n"} <= set(status)
        bench.communicate()
    assert (bench.returncode, rig.ctl("wait", later).returncode) == (0, 0)


@pytest.mark.preload(None)
def test_ctrl_c_frees_the_cards(rig):
    with rig.spawn("bench") as bench:
        eventually(lambda: probes(rig))
        bench.send_signal(signal.SIGINT)
        bench.communicate()
    eventually(lambda: rig.column("probe") == [None] * 4)
    assert (bench.returncode, probes(rig), rig.findings()) == (130, [], [])


@pytest.mark.slow
@pytest.mark.preload(None)
def test_idle_cards_are_measured_unasked_and_a_job_comes_first(start):
    rig = start(cards_toml(2), "[bench]\nauto = true")
    eventually(lambda: probes(rig))
    job = rig.hold("go", "0,")
    eventually(lambda: rig.job(job)["state"] == "running")
    assert (probes(rig), rig.json("bench", "--stored")["links"]) == ([], [])
    links = eventually(lambda: rig.client.call("GET", "bench")["links"], 60)
    assert [link["bus_id"] for link in links] == [SECOND]


@pytest.mark.slow
def test_after_a_reboot_a_card_is_checked_unasked_for_the_job_that_waits_for_it(start):
    rig = start(cards_toml(1), "[bench]\nauto = true")
    first, second = rig.hold("never"), rig.shell("true")
    rig.sim("xid", 0, 62)
    assert rig.ctl("wait", first).returncode == 125
    assert "quarantined" in rig.reboot().job(second)["reason"]
    assert rig.ctl("wait", second).returncode == 0
    assert "passed a check after the reboot" in rig.events("card")[0]["message"]


@pytest.mark.slow
@pytest.mark.preload(None)
def test_a_probe_that_took_a_card_or_the_host_down_is_not_repeated_unasked(start):
    rig = start(cards_toml(3))
    rig.sim("fragile", 0)
    assert rig.ctl("bench", "--gpus", 0).returncode == 1
    assert "Xid 79" in rig.blamed("fatal_xid")["message"] + str(rig.blamed("fatal_xid")["evidence"])
    eventually(lambda: "passed" in str(rig.events("probe")))
    with rig.spawn("bench", "--gpus", 1) as bench:
        eventually(lambda: probes(rig))
        rig.stop(kill=True)
        bench.communicate()
    rig.hardware.power_cycle()
    result = rig.start().ctl("health", "--load")
    assert [link["bus_id"] for link in rig.json("bench", "--stored")["links"]] == [THIRD]
    assert result.stderr.count("failed under an earlier probe") == 2
    assert "the machine went down during a probe" in result.stdout
    assert rig.ctl("bench", "--gpus", 1).returncode == 0
    assert {finding["gpus"][0] for finding in rig.findings()} == {FIRST}


@pytest.mark.slow
def test_a_probe_that_cannot_run_is_a_finding_and_blocks_nothing(start, folder):
    python = folder / "python"
    python.write_text(f'#!/bin/sh\nunset RIGD_SIM_CUDA RIGD_SIM_DIR\nexec {sys.executable} "$@"\n')
    os.chmod(python, 0o755)
    rig = start(config=f'[bench]\nauto = false\npython = "{python}"')
    result = rig.ctl("bench")
    assert (result.returncode, "sees no CUDA" in result.stderr) == (1, True)
    assert len(rig.blamed("probe")["gpus"]) == 4
    rig.sim("lost", 3)
    eventually(lambda: rig.column("state")[3] == "lost")
    assert rig.ctl("run", "--gpus", 2, "--launcher", "none", "--", "true").returncode == 0


@pytest.mark.slow
@pytest.mark.preload(None)
def test_where_the_watts_do_not_suffice_it_goes_in_turns(start):
    supply = '[[psu]]\nname = "small"\nwatts = 625\ngpus = ["01:00.0", "02:00.0"]'
    rig = start(cards_toml(2, "RTX 5090"), supply)
    with rig.spawn("health", "--load") as health:
        seen = set()
        while health.poll() is None:
            seen.add(tuple(rig.column("state")))
            time.sleep(0.1)
        health.communicate()
    assert seen - {("idle", "idle")} == {("busy", "idle"), ("idle", "busy")}
    assert len(rig.json("bench", "--stored")["links"]) == 2
