"""Hosts, drivers and ports unlike the usual, each through the real daemon."""

import json
import sys
import time
from collections import Counter

import pytest

from rigd.cli.verbs._checks import Checks
from support.harness import BIN, assert_refused, cards_toml, eventually, pair_toml
from support.terminal import Terminal

pytestmark = pytest.mark.virtual

FIRST, SECOND, THIRD, FOURTH = (f"0000:0{n}:00.0" for n in (1, 2, 3, 4))
PLAN = ("--params", "100M", "--step-ms", "100")
TRUE = ("--launcher", "none", "--", "true")
UVM = (
    "NVRM: nvGpuOpsReportFatalError: uvm encountered global fatal error 0x60, requiring os reboot to recover."
)


def verified(rig):
    return not [finding for finding in rig.findings("info") if finding["check"] == "link_unverified"]


def words_of(finding):
    return " ".join([finding["message"], finding["advice"], *finding["evidence"]])


def test_a_fatal_error_in_the_driver_is_one_failure_and_stops_the_queue_until_a_reboot(rig):
    running = rig.hold("go")
    rig.sim("reboot")
    finding = rig.blamed("reboot")
    assert (rig.findings(), finding["gpus"], finding["severity"]) == ([finding], [], "fail")
    waiting = rig.shell("true")
    assert "reboot needed" in rig.job(waiting)["reason"]
    assert "No job can start now: reboot needed" in rig.ctl("plan", *PLAN).stdout
    assert "Reboot needed" in rig.ctl("status").stdout
    assert_refused(rig.ctl("bench"), 1, "Reboot the host")
    assert (rig.ctl("health", "--load").returncode, rig.column("hold")) == (1, [None] * 4)
    rig.release("go", running)
    rig.stop()
    assert rig.start().job(waiting)["state"] == "queued"
    assert (rig.reboot().ended(waiting)["state"], rig.findings()) == ("succeeded", [])


def test_either_the_log_or_nvml_alone_shows_that_a_reboot_is_needed(rig):
    rig.hardware.log(UVM)  # A driver before 565 says no more.
    assert "uvm encountered" in rig.blamed("reboot")["evidence"][0]
    rig.reboot().change(2, recovery_action=2)
    assert THIRD in rig.blamed("reboot")["evidence"][0]


@pytest.mark.real
@pytest.mark.preload("torch")
def test_a_card_that_fell_off_and_alone_asks_for_a_reboot_stops_no_other(rig):
    rig.hardware.raise_xid(rig.hardware.boards[1], 79)
    rig.hardware.ask_for_recovery(rig.hardware.boards[1], 2)
    rig.sim("reset", 2)
    assert "needs a reset" in rig.blamed("reset")["message"]
    assert [finding["gpus"] for finding in rig.findings()] == [[SECOND], [THIRD]]
    assert rig.ctl("run", *TRUE).returncode == 0


def test_cards_that_the_kernel_has_given_up_are_quarantined(rig):
    jobs = [rig.hold("go", f"{index},") for index in range(4)]
    rig.sim("given-up", 0)
    rig.sim("dpc", 1)
    rig.hardware.log(
        "pcieport 0000:00:03.0: DPC: containment event, status:0x1f01 source:0x0000",
        "pcieport 0000:00:03.0: AER: device recovery successful",
        "pcieport 0000:00:1c.0: AER: device recovery failed",
        f"nvidia {FOURTH}: PCIe Bus Error: severity=Uncorrectable (Non-Fatal), type=Transaction Layer",
        "snd_hda_intel 0000:04:00.1: AER: can't recover (no error_detected callback)",
    )
    assert "device recovery failed" in rig.ended(jobs[0])["reason"]
    assert "containment event" in rig.ended(jobs[1])["reason"]
    assert rig.column("state") == ["quarantined", "quarantined", "busy", "quarantined"]
    assert [finding["check"] for finding in rig.findings()] == ["given_up"] * 3
    assert [rig.job(job)["state"] for job in jobs[2:]] == ["running"] * 2
    rig.json("gpu", "undrain", "all")
    rig.stop()
    assert rig.start().column("hold") == [None] * 4


def test_blocked_copies_are_one_warning_for_each_card(rig):
    rig.sim("iommu", 0)
    rig.sim("iommu", 2, "intel")
    eventually(lambda: [f["message"].endswith("300 times.") for f in rig.findings()] == [True, True])
    for finding, bus_id in zip(rig.findings(), (FIRST, THIRD), strict=True):
        assert (finding["gpus"], finding["severity"], "IOMMU" in finding["message"]) == (
            [bus_id],
            "warn",
            True,
        )
        assert "zeros" in finding["cost"] and "riser" not in words_of(finding)


def test_a_card_that_the_driver_refuses_gets_the_logs_own_cause_and_can_be_dismissed(start):
    old = cards_toml(1, "GT 710", 'memory_mib = 2048\nfaults = ["legacy"]').replace("01:00", "04:00")
    rig = start(cards_toml(3) + 'faults = ["open-module"]\n' + old)
    refused, unwanted = rig.findings()
    assert (refused["gpus"], refused["severity"]) == ([THIRD], "fail")
    assert (
        "not supported by open nvidia.ko because it does not include the required GPU" in refused["message"]
    )
    assert refused["advice"].startswith("Use the proprietary module")
    assert (unwanted["gpus"], unwanted["severity"], "470.xx" in unwanted["message"]) == (
        [FOURTH],
        "warn",
        True,
    )
    assert "riser" not in words_of(refused) + words_of(unwanted)
    assert "no longer reported" in rig.ctl("gpu", "accept", FOURTH).stdout
    assert [finding["gpus"] for finding in rig.reboot().findings()] == [[THIRD]]
    rig.json("gpu", "undrain", FOURTH)
    assert len(rig.findings()) == 2

    rig.sim("open-module", 0)  # rigd has known this card, and does not take it for one that fell off.
    eventually(lambda: [f["check"] for f in rig.findings() if f["gpus"] == [FIRST]] == ["driver"])
    time.sleep(2.5)
    assert rig.column("hold") == [None] * 4


@pytest.mark.real
@pytest.mark.preload("torch")
def test_a_loss_without_evidence_blames_no_riser(rig):
    rig.sim("unknown", 1)
    eventually(lambda: rig.column("hold")[1])
    assert "riser" not in words_of(rig.blamed("lost"))
    rig.hardware.log(f"NVRM: GPU {SECOND}: GPU has fallen off the bus.")
    eventually(lambda: "swap its riser" in rig.blamed("lost")["advice"])


GUEST = """card = [
    { bus_id = "01:00.0", model = "RTX 3090", link = "gen4 x8", faults = ["emulated"] },
    { bus_id = "02:00.0", model = "RTX 3090", link = "gen3 x16", faults = ["emulated"] },
    { bus_id = "03:00.0", model = "RTX 3090", link = "gen4 x16", port = "00:1e.0" },
    { bus_id = "03:01.0", model = "RTX 3090", link = "gen4 x16", trained = "gen3 x4", port = "00:1e.0" },
]"""


def test_a_guests_ports_raise_no_alarm_and_each_card_has_its_own_past(start, stranger):
    rig = start(GUEST)
    assert rig.json("plan", "--gpus", "0-1", *PLAN)["busbw_gb_per_s"] is None
    for index in range(4):
        rig.occupy(index, stranger.pid)
    eventually(lambda: verified(rig))
    time.sleep(2.5)
    assert rig.findings() == []
    assert [(wires[0]["gen"], wires[0]["width"]) for wires in rig.column("wires")] == [
        (4, 8),
        (3, 16),
        (4, 16),
        (3, 4),
    ]
    assert "emulated port" in rig.ctl("topo").stdout and "shared port" in rig.ctl("topo").stdout
    for past in rig.json("gpu", "history", "all")["gpus"]:
        assert {entry["uuid"] for entry in past["entries"]} == {past["uuid"]}
    rig.sim("link", 0, "gen4 x1")
    assert rig.blamed("link")["gpus"] == [FIRST]
    rig.stop()
    rig.change(3, absent="missing")
    assert rig.start().column("state")[3] == "missing"  # Its neighbour on the bridge has not replaced it.


@pytest.mark.slow
@pytest.mark.real
@pytest.mark.preload("torch")
def test_a_tunnels_rate_is_unknown_until_it_is_measured(start):
    rig = start(cards_toml(2) + 'faults = ["tunnel"]')
    plan = rig.json("plan", "--gpus", 2, *PLAN)
    assert (plan["busbw_gb_per_s"], "Slowest link: unknown" in " ".join(plan["reasons"])) == (None, True)
    assert rig.json("health", "--load", "--strict")["status"] == "ok"
    plan = rig.json("plan", "--gpus", 2, *PLAN)
    assert plan["busbw_gb_per_s"] == pytest.approx(3 / 0.8 / 2, rel=0.05)
    assert "the path of card 1" in " ".join(plan["reasons"])


def test_a_garbled_name_costs_only_the_model(start):
    rig = start(cards_toml(2) + 'faults = ["garbled"]')
    assert (rig.column("model")[1], rig.column("state"), rig.findings()) == (None, ["idle"] * 2, [])
    assert rig.job(rig.shell("true", "all"))["gpu_indices"] == [0, 1]
    assert [rig.ctl(*verb).returncode for verb in (["topo"], ["capture"], ["gpu", "history", 1])] == [0] * 3


def test_stuck_clocks_and_an_impossible_draw_are_warnings_that_blame_no_pads(start, stranger):
    rig = start(
        config='[[circuit]]\nname = "a"\nvolts = 230\namps = 16\n[[gpu]]\nid = "03:00.0"\nlimit = 100'
    )
    rig.hold("go", "3,", "--clock", 300)
    rig.sim("stuck", 0)
    rig.sim("sensor", 1)
    for index in range(4):  # The third is held down by its cap, and the fourth by its job's lock.
        rig.occupy(index, stranger.pid)
    expected = [("clock", [FIRST]), ("clock", [SECOND]), ("sensor", [SECOND])]
    eventually(lambda: sorted((f["check"], f["gpus"]) for f in rig.findings()) == expected)
    said = rig.ctl("health").stdout
    assert "210 MHz in P8" in said and "588 W" in said
    assert "pads" not in said and "riser" not in said
    assert (rig.column("power_w")[1], rig.status()["circuits"][0]["draw_w"]) == (None, None)
    rig.sim("clear")
    eventually(lambda: not rig.findings())


def test_an_idle_desktop_leaves_a_card_usable_with_less_memory_unless_the_owner_says_otherwise(start):
    bounds = "".join(
        f'[[gpu]]\nid = "0{n}:00.0"\nforeign_above_gib = {gib}\n' for n, gib in ((3, 2), (4, 16))
    )
    rig = start(cards_toml(5), "[power]\nlimit = 240\n" + bounds)
    rig.sim("desktop", "0,2")
    rig.sim("desktop", "1,3", 12_000)
    eventually(lambda: rig.column("state") == ["idle", "foreign", "foreign", "idle", "idle"])
    assert rig.json("plan", *PLAN)["gpus"] == ["0000:05:00.0"]
    result = rig.ctl("run", "--gpus", "all", *TRUE)
    assert (result.returncode, "A desktop holds 2.5 GiB of card 0" in result.stderr) == (0, True)
    assert_refused(
        rig.ctl("run", "--gpus", "0,", "--min-vram", "24G", *TRUE), 2, "21.5 GiB beside its desktop"
    )


def test_a_standing_failure_keeps_a_card_from_all_jobs_but_those_that_name_it(rig):
    rig.sim("aer", 1)
    eventually(lambda: rig.findings("fail"))
    left_out = "card 1 (0000:02:00.0) has a standing failure: its link has had"
    assert f"Left out: {left_out}" in rig.ctl("plan", "--gpus", "all", *PLAN).stdout
    assert f"Left out: {left_out}" in rig.ctl("run", "--gpus", "all", *TRUE).stderr
    rig.shell("true", 3)
    assert_refused(rig.ctl("run", "--gpus", 4, *TRUE), 2, left_out, "--gpus 0-3")
    named = rig.ctl("run", "--gpus", "0-3", *TRUE)
    assert (named.returncode, f"Used as named, although {left_out}" in named.stderr) == (0, True)
    assert [rig.job(job)["gpu_indices"] for job in (1, 2, 3)] == [[0, 2, 3], [0, 2, 3], [0, 1, 2, 3]]
    assert "Only jobs that name it get card 1" in rig.ctl("status").stdout


@pytest.mark.real
def test_accepting_all_shows_what_is_wrong_and_asks(start):
    rig = start(pair_toml("gen4 x4", "gen4 x1"))
    for answer in ("", "n\n"):
        refused = rig.ctl("gpu", "accept", "all", input=answer)
        assert (refused.returncode, "has trained at x1" in refused.stderr, "--yes" in refused.stderr) == (
            2,
            True,
            True,
        )
        assert rig.blamed("link")
    with Terminal([BIN / "rigctl", "gpu", "accept", "0-1"], rig.env()) as terminal:
        terminal.wait_for("[y/N]")
        terminal.type("y\n")
        assert terminal.finish() == 0
    assert rig.findings() == []


def test_processes_are_listed_on_a_change_and_otherwise_in_turns(start, stranger):
    rig = start("rack26")
    time.sleep(1)
    listings = rig.hardware.folder / "listings"
    listings.touch()
    began = time.monotonic()
    rig.occupy(5, stranger.pid)
    eventually(lambda: rig.column("processes")[5])
    stranger.kill()
    eventually(lambda: rig.column("processes")[5] == [])
    time.sleep(2)
    counts = Counter(line.split()[0] for line in listings.read_text().splitlines())
    assert counts.pop("5") >= 4  # Each listing has two calls.
    assert sum(counts.values()) <= 2 * (time.monotonic() - began + 3)


@pytest.mark.parametrize("fault", [["stall"], ["unknown", "all"]])
def test_all_cards_falling_silent_at_once_is_one_stall(rig, fault):
    job = rig.hold("go", "all")
    rig.sim(*fault)
    eventually(lambda: rig.events("health"))
    (finding,) = rig.findings()
    assert (finding["gpus"], "has stalled: 4 cards" in finding["message"]) == ([], True)
    rig.sim("clear")
    eventually(lambda: rig.column("state") == ["busy"] * 4)
    assert (rig.column("hold"), rig.findings(), len(rig.events("health"))) == ([None] * 4, [], 1)
    rig.release("go", job)


@pytest.mark.real
def test_rigd_lets_go_of_a_drained_card_for_vfio(start):
    rig = start(config="[power]\nlimit = 240")
    job = rig.hold("go", "0,")
    rig.json("gpu", "drain", 2)
    rig.sim("vfio", 2)  # As with the real driver, this waits until nothing has the card open.
    eventually(lambda: "its driver is vfio-pci" in rig.column("reason"))
    assert (rig.findings(), rig.events("health")) == ([], [])
    rig.sim("drift", 1)
    eventually(lambda: rig.true_limits_w()[1] == 240)
    rig.sim("clear", THIRD)
    eventually(lambda: rig.column("state") == ["busy", "idle", "drained", "idle"])
    rig.release("go", job)


@pytest.mark.slow
@pytest.mark.real
@pytest.mark.preload("torch")
def test_after_a_loss_nccl_is_checked_with_each_waiting_jobs_own_torch(rig):
    def submit(name, before):
        python = rig.write(
            name, f'#!/bin/sh\ncase "$*" in *probes*) {before};; esac\nexec {sys.executable} "$@"\n'
        )
        python.chmod(0o755)
        return rig.submit("true", 2, python=str(python))

    rig.sim("lost", 3)
    eventually(lambda: "passed" in str(rig.events("probe")), 90)
    answers = [
        {"type": "Doing", "step": "connect", "card": None},
        {"type": "Failed", "card": None, "message": "old", "started": True},
    ]
    broken = submit("old-python", "".join(f"echo '{json.dumps(each)}'; " for each in answers) + "exit 1")
    eventually(lambda: "reboot needed, since its torch" in rig.job(broken)["reason"])
    sound = submit("new-python", f"touch {rig.folder}/tried")
    assert (rig.ended(sound)["state"], (rig.folder / "tried").exists()) == ("succeeded", True)
    assert (rig.job(broken)["state"], [f["check"] for f in rig.findings()]) == ("queued", ["lost"])


@pytest.mark.real
def test_the_self_test_times_nvml_and_notices_a_wrong_energy_counter(start):
    rig = start(cards_toml(2) + 'faults = ["counter"]')
    outcome, lines = Checks(rig.client, [], None).nvml()
    assert (outcome, ["BUT" in line for line in lines[-2:]]) == ("failed", [False, True])
    assert any(
        line.startswith("nvmlDeviceGetComputeRunningProcesses_v3: ") and " ms" in line for line in lines
    )
