"""Faults that owners of such rigs have reported, each through the daemon."""

import json
import os
import shutil
import sys
import time

import psutil
import pytest

from support.harness import SHARED, assert_refused, cards_toml, eventually, pair_toml

pytestmark = pytest.mark.virtual

FIRST, SECOND, THIRD = (f"0000:0{n}:00.0" for n in (1, 2, 3))
NAMED = '[[gpu]]\nid = "02:00.0"\nname = "shelf-left"\n'


def load(rig, stranger, *indices):
    for index in indices:
        rig.occupy(index, stranger.pid)


def verified(rig):
    return not [finding for finding in rig.findings("info") if finding["check"] == "link_unverified"]


@pytest.mark.parametrize("name", ["demo", "mixed7", "rack26"])
def test_a_healthy_rig_has_no_warning_idle_or_loaded(start, stranger, name):
    rig = start(name, "[power]\nlimit = 200")
    idle = rig.ctl("health", "--strict")
    assert (idle.returncode, "link speed is not verified" in idle.stdout) == (0, True)
    load(rig, stranger, *range(len(rig.column("index"))))
    eventually(lambda: verified(rig))
    time.sleep(10)  # longer than any rule waits before it speaks
    assert rig.findings() == []
    stranger.kill()
    eventually(lambda: set(rig.column("state")) == {"idle"})
    assert (rig.findings(), rig.events("health")) == ([], [])


@pytest.mark.parametrize("name", ["demo", "mixed7", "rack26"])
@pytest.mark.real
@pytest.mark.preload("torch")
def test_a_healthy_rig_has_no_warning_under_the_probes(start, name):
    rig = start(name, "[power]\nlimit = 200")
    assert rig.json("health", "--load", "--strict")["status"] == "ok"
    assert len(rig.json("bench", "--stored")["links"]) == len(rig.column("index"))
    assert rig.events("health") == []


def test_a_riser_that_was_bad_from_the_first_day_is_a_warning(start, stranger):
    rig = start(pair_toml("gen4 x4", "gen4 x1").replace("trained", 'slot = "PCIE3", trained'), NAMED)
    finding = rig.blamed("link")
    assert (finding["severity"], finding["gpus"]) == ("warn", [SECOND])
    assert "card 1 (shelf-left, 0000:02:00.0, slot PCIE3, port 0000:00:02.0)" in finding["message"]
    assert "75% slower: 2.0 GB/s instead of 7.9" in finding["cost"]
    assert [rig.ctl("health", *strict).returncode for strict in ([], ["--strict"])] == [0, 1]
    assert "BELOW EXPECTED" in rig.ctl("topo").stdout


def test_a_link_that_stays_slow_under_load_fails_against_the_declared_one(start, stranger):
    rig = start(pair_toml("gen4 x4", "gen1 x4"), NAMED + 'expect = "gen4 x4"')
    assert rig.findings() == []  # at rest there is no telling
    load(rig, stranger, 0, 1)
    finding = rig.blamed("link")
    assert (finding["severity"], finding["gpus"]) == ("fail", [SECOND])
    assert "runs at Gen1 x4 under load, and the configuration expects Gen4 x4" in finding["message"]
    stranger.kill()
    eventually(lambda: rig.column("state") == ["idle"] * 2)
    assert rig.ctl("health").returncode == 1
    assert "Health: fail" in rig.ctl("status").stdout


def test_a_drop_from_the_best_of_an_earlier_boot_fails_until_it_is_accepted(rig, stranger):
    load(rig, stranger, 0, 1, 2, 3)
    eventually(lambda: verified(rig))
    rig.sim("link", 1, "gen3", "x4")
    rig.reboot()
    finding = rig.blamed("link")
    assert (finding["severity"], finding["gpus"]) == ("fail", [SECOND])
    assert "this slot has run at Gen4 x4" in finding["message"]

    assert "Gen3 x4 is accepted" in rig.ctl("gpu", "accept", 1, input="y\n").stdout
    assert rig.findings() == []
    rig.reboot()
    eventually(lambda: verified(rig))
    assert (rig.findings(), rig.column("link")[1]["expected_gen"]) == ([], 3)
    rig.sim("link", 1, "gen3 x2")
    assert "`gpu accept` recorded Gen3 x4" in rig.blamed("link")["message"]


def test_a_bad_uplink_is_one_finding_on_the_cards_below_it(start):
    switch = '[[switch]]\nname = "s"\nbus_id = "10:00.0"\nlink = "gen4 x16"\ntrained = "gen4 x2"\n'
    finding = start(switch + cards_toml(2, extra='behind = "s"')).blamed("link")
    assert finding["gpus"] == [FIRST, SECOND]
    assert "uplink from port 0000:00:01.0 to switch 0000:10:00.0 has trained at x2" in finding["message"]


def test_a_card_that_is_gone_after_a_reboot_is_missing_by_name_and_slot(start):
    cards = cards_toml(3).replace('"02:00.0"', '"02:00.0"\nslot = "PCIE3"')
    rig = start(cards, "[power]\nlimit = 240\n" + NAMED)
    rig.stop()
    rig.change(1, absent="missing")
    rig.hardware.power_cycle()
    rig.start()
    assert dict(zip(rig.column("bus_id"), rig.column("state"), strict=True)) == {
        FIRST: "idle",
        THIRD: "idle",
        SECOND: "missing",
    }
    assert "card (shelf-left, 0000:02:00.0, slot PCIE3) is missing" in rig.blamed("missing")["message"]
    assert rig.ctl("power", "set", 200).returncode == 0
    rig.json("gpu", "accept", "shelf-left", "--yes")
    assert (rig.column("bus_id"), rig.findings()) == ([FIRST, THIRD], [])


def test_a_card_that_was_replaced_is_not_missing_and_one_whose_address_was_taken_is(start):
    def card(number, model, port):
        return cards_toml(1, f"RTX {model}", f'port = "00:0{port}.0"').replace("01:00.0", f"0{number}:00.0")

    rig = start(card(1, 3090, 1) + card(2, 3060, 2))
    rig.stop()
    rig.write("rig.toml", card(1, 4090, 1) + card(2, 3060, 2))
    assert rig.start().column("state") == ["idle", "idle"]
    rig.stop()
    rig.write("rig.toml", card(1, 5090, 2))  # with the first port empty, the second takes its bus number
    assert rig.start().column("state") == ["idle", "missing"]
    assert "this RTX 4090 is no longer" in rig.blamed("missing")["message"]
    assert rig.ctl("run", "--launcher", "none", "--", "true").returncode == 0


@pytest.mark.parametrize(("fault", "check"), [("aer", "aer"), ("aer-log", "aer"), ("replays", "replays")])
def test_errors_are_graded_by_rate_and_blamed_on_the_card_below(rig, fault, check):
    rig.sim(fault, 0, "0.4")
    rig.sim(fault, 2, "200")
    eventually(lambda: rig.findings("fail"))
    finding = rig.blamed(check)
    assert (finding["gpus"], len(rig.findings())) == ([THIRD], 1)
    assert ("0000:00:03.0" if check == "aer" else THIRD) in finding["evidence"][0]
    assert eventually(lambda: [f["gpus"] for f in rig.findings("info") if f["check"] == check]) == [[FIRST]]
    assert [event["gpus"] for event in eventually(lambda: rig.events("health"))] == [[THIRD]]


def test_what_rigd_cannot_see_it_says(start):
    rig = start(cards_toml(1, extra='aer = false\nunsupported = ["events"]'))
    rig.stop()
    rig.options = ["--kmsg", rig.folder / "absent"]
    rig.start()
    unseen = {"aer_unavailable", "log_unavailable", "xid_unavailable"}
    eventually(lambda: unseen <= {finding["check"] for finding in rig.findings("info")})
    assert "cannot see AER" in rig.ctl("health").stdout
    assert rig.findings() == []


@pytest.mark.real
@pytest.mark.preload("torch")
def test_errors_then_xid_79_then_154_are_one_incident_that_stops_the_job(start):
    rig = start(config=NAMED)
    job, bystander = rig.hold("never", "0-1"), rig.hold("go", "3,")
    rig.hardware.log(
        *["pcieport 0000:00:02.0: PCIe Bus Error: severity=Corrected, type=Physical Layer"] * 200
    )
    for code in (79, 154):
        rig.hardware.raise_xid(rig.hardware.boards[1], code)
    result = rig.ctl("wait", job)
    assert result.returncode == 125
    assert "card 1 (shelf-left) failed" in result.stdout
    eventually(lambda: "passed" in str(rig.events("probe")))
    (finding,) = rig.findings()
    evidence = " ".join(finding["evidence"])
    assert (finding["gpus"], finding["severity"]) == ([SECOND], "fail")
    assert all(words in evidence for words in ("200 correctable AER errors", "Xid 79", "Xid 154"))
    assert all(word in finding["advice"] for word in ("riser", "power cables"))
    assert len(rig.events("health")) == 1
    assert rig.job(bystander)["state"] == "running"
    rig.release("go", bystander)

    assert_refused(rig.ctl("gpu", "undrain", 1), 1, "lost")
    rig.sim("clear")
    rig.stop()
    rig.start()
    assert rig.column("state")[1] == "quarantined"
    assert "200 correctable" in rig.ctl("health").stdout
    result = rig.ctl("run", "--gpus", "all", "--launcher", "none", "--", "true")
    assert "Left out: card 1 (shelf-left) is quarantined" in result.stderr
    assert_refused(rig.ctl("run", "--gpus", "1,", "--launcher", "none", "--", "true"), 2, "quarantined")
    rig.json("gpu", "undrain", 1)
    rig.stop()
    rig.start()  # it reads the same log again
    assert rig.column("state") == ["idle"] * 4
    assert len(rig.events("health")) == 1


def test_xids_go_by_class_and_come_through_nvml_without_a_log(rig):
    rig.stop()
    rig.options = ["--kmsg", rig.write("quiet", "")]
    jobs = [rig.start().hold("go", "0,"), rig.hold("go", "1,"), rig.hold("go", "2,")]
    eventually(lambda: not [f for f in rig.findings("info") if f["check"] == "xid_unavailable"])
    for index, code in enumerate((31, 119, 62, 74)):
        rig.sim("xid", index, code)
    assert "Xid 62" in rig.ctl("wait", jobs[2]).stdout
    assert rig.blamed("xid")["gpus"] == ["0000:04:00.0"]
    assert rig.column("state") == ["busy", "quarantined", "quarantined", "idle"]
    assert [hold and hold["xid"] for hold in rig.column("hold")] == [None, 119, 62, None]
    assert [rig.job(job)["state"] for job in jobs] == ["running", "running", "failed"]
    assert [f["gpus"] for f in rig.findings("info") if f["check"] == "xid"] == [[FIRST]]


@pytest.mark.skipif(not SHARED.exists(), reason="needs the captures from real rigs")
def test_a_real_log_that_was_there_before_the_daemon(start):
    rig = start(cards_toml(2).replace("02:00", "9b:00"))
    rig.stop()
    rig.options = ["--kmsg", shutil.copy(SHARED / "real/kernel-log/dmesg-with-xid-119.log", rig.folder)]
    assert rig.start().column("state") == ["idle", "quarantined"]
    assert "Xid 119" in rig.blamed("fatal_xid")["message"]
    assert "nvidia-smi" not in rig.ctl("health").stdout


def test_a_card_without_a_bar_gets_the_firmware_settings(start):
    rig = start(cards_toml(3) + 'faults = ["bar"]')
    finding = rig.blamed("bar")
    assert (finding["gpus"], "Above 4G Decoding" in finding["advice"]) == ([THIRD], True)
    assert "can't assign; no space" in finding["evidence"][0]
    assert rig.column("state") == ["idle", "idle", "unmanaged"]
    rig.sim("clear", "03:00.0")
    eventually(lambda: rig.column("state") == ["idle"] * 3)
    assert rig.findings() == []  # the line in the log no longer counts


def test_slowdowns_are_told_apart(rig, stranger):
    load(rig, stranger, 2)
    rig.sim("thermal", 0)
    rig.sim("brake", 1)
    rig.sim("hot", 2)
    eventually(lambda: len(rig.findings()) == 3)
    by_card = {finding["gpus"][0]: finding for finding in rig.findings()}
    assert (by_card[FIRST]["severity"], by_card[SECOND]["severity"]) == ("warn", "fail")
    assert "its memory or hot spot" in by_card[FIRST]["message"]
    assert "memory temperature not available" in by_card[FIRST]["evidence"][0]
    assert "power brake" in by_card[SECOND]["message"]
    assert "by heat, at 92 C" in by_card[THIRD]["message"]
    rig.sim("clear")
    eventually(lambda: not rig.findings())
    assert "was slowed by the power brake" in rig.ctl("health").stdout


def test_an_upgrade_holds_the_queue_while_monitoring_and_jobs_go_on(start):
    rig = start(config="[power]\nlimit = 240")
    running, worker = rig.hold("go"), rig.worker()
    rig.sim("mismatch")
    assert "differ in version" in rig.blamed("driver")["message"]
    waiting = rig.shell("true")
    assert "differ in version" in rig.job(waiting)["reason"]
    rig.sim("drift", 0)
    eventually(lambda: rig.true_limits_w()[0] == 240)
    assert (rig.job(running)["state"], rig.worker()) == ("running", worker)
    rig.sim("clear")
    assert rig.ctl("wait", waiting).returncode == 0


def test_a_hung_card_is_a_warning_and_recovers_by_itself(rig):
    job = rig.hold("go", "1,")
    rig.sim("hung", 1)
    assert rig.blamed("unresponsive")["gpus"] == [SECOND]
    assert "s old" in rig.ctl("health").stdout
    rig.sim("clear", 1)
    eventually(lambda: not rig.findings())
    assert (rig.job(job)["state"], rig.column("hold")) == ("running", [None] * 4)


@pytest.mark.slow
@pytest.mark.real
@pytest.mark.preload("torch")
def test_where_a_lost_card_breaks_nccl_jobs_on_several_cards_wait_for_a_reboot(rig):
    rig.sim("nccl-broken")
    rig.sim("lost", 3)
    eventually(lambda: rig.column("state")[3] == "lost")
    pair = rig.shell("true", 2)
    assert "Reboot needed" in rig.blamed("nccl", 60)["message"]
    eventually(lambda: "reboot needed" in rig.job(pair)["reason"])
    assert rig.ctl("run", "--launcher", "none", "--", "true").returncode == 0
    rig.reboot()
    assert rig.ctl("wait", pair).returncode == 0
    assert rig.column("state")[3] == "quarantined"
    assert rig.json("health", "--load")["status"] == "ok"  # a clean check after the reboot
    assert rig.column("state") == ["idle"] * 4


def test_shared_memory_is_checked_in_health_and_before_a_launch(rig):
    rig.sim("shm", 64)
    rig.sim("remove-ipc")
    assert "67.1 MB free" in rig.blamed("shm")["message"]
    assert "RemoveIPC=no" in rig.blamed("shm_logout")["advice"]
    result = rig.ctl("run", "--gpus", 2, "--launcher", "none", "--", "true")
    assert (result.returncode, "/dev/shm has" in result.stderr, "logind" in result.stderr) == (0, True, True)


def test_caps_that_do_not_hold(start):
    rig = start(config="[power]\nlimit = 240")
    rig.sim("deaf", 1)
    rig.sim("drift", 1)
    for _ in range(2):
        rig.sim("drift", 0)
        eventually(lambda: rig.true_limits_w()[0] == 240)
    assert rig.blamed("cap")["gpus"] == [SECOND]
    assert FIRST in rig.blamed("cap_drift")["gpus"]


def test_a_flood_of_log_lines_is_one_event_and_hides_nothing(rig):
    rig.sim("aer", 0, 10_000)
    rig.sim("flood")
    eventually(lambda: rig.events("health"))
    rig.hardware.log("NVRM: Xid (PCI:0000:03:00): 54, pid=1, name=x, power")
    assert rig.blamed("fatal_xid")["gpus"] == [THIRD]
    assert [event["gpus"] for event in rig.events("health")] == [[FIRST], [THIRD]]
    assert len(rig.log) < 2000


def test_a_drained_card_keeps_its_job_and_takes_no_other(rig):
    job = rig.hold("go", "0,")
    assert "job 1 runs on" in rig.ctl("gpu", "drain", 0, 1, "--reason", "new \x1b[2J riser").stdout
    assert rig.column("state")[:2] == ["busy", "drained"]
    rig.release("go", job)
    rig.reboot()
    assert "is drained: new \\x1b[2J riser" in rig.ctl("status").stdout
    assert rig.job(rig.shell("true", "all"))["gpu_indices"] == [2, 3]
    assert rig.findings() == []
    rig.json("gpu", "undrain", "all")
    assert rig.column("hold") == [None] * 4
    assert_refused(rig.ctl("gpu", "drain"), 2, "name the cards")
    assert_refused(rig.ctl("gpu", "drain", 9), 2, "no card 9")


def fans(rig):
    return [rig.hardware.state(board).fan_percent for board in rig.hardware.boards]


@pytest.mark.real
def test_identify_spins_one_cards_fans_and_gives_them_back_even_after_a_crash(rig):
    assert "card 2 (0000:03:00.0, port 0000:00:03.0)" in rig.ctl("gpu", "identify", 2, "--seconds", 1).stdout
    assert fans(rig) == [None] * 4
    with rig.spawn("gpu", "identify", 1) as identify:
        eventually(lambda: fans(rig) == [None, 100, None, None])
        identify.kill()
    rig.stop(kill=True)
    assert fans(rig.start()) == [None] * 4
    assert_refused(rig.ctl("gpu", "identify", "all"), 2, "one at a time")


@pytest.mark.slow
@pytest.mark.real
@pytest.mark.preload("torch")
def test_without_fans_identify_pulses_a_load(start):
    rig = start(cards_toml(2, extra='unsupported = ["fan"]'))
    with rig.spawn("gpu", "identify", 1, "--seconds", 3) as identify:
        eventually(lambda: rig.column("utilization_percent") == [0, 97])
        assert "one second in two" in identify.communicate()[0]
    assert (identify.returncode, rig.column("state")) == (0, ["idle"] * 2)


@pytest.mark.real
def test_a_command_gets_chosen_events_as_json_and_no_privileges(start, folder):
    folder.chmod(0o777)
    script = json.dumps(["sh", "-c", f"(id -u; cat) >> {folder}/told"])
    rig = start(
        config=f'[[notify]]\ncommand = ["/nowhere"]\n[[notify]]\ncommand = {script}\non = ["health", "card"]'
    )
    rig.json("power", "set", 200)
    rig.sim("xid", 2, 62)
    eventually(lambda: (folder / "told").exists() and "}" in (folder / "told").read_text())
    uid, line = (folder / "told").read_text().splitlines()
    event = json.loads(line)
    assert (event["kind"], event["gpus"], event["finding"]["severity"]) == ("health", [THIRD], "fail")
    assert int(uid) == (os.geteuid() or 65534)
    eventually(lambda: "notifying through /nowhere failed" in rig.log)


@pytest.mark.real
def test_a_capture_replays_the_rig_with_its_faults_and_without_names(start, stranger):
    circuit = '[[circuit]]\nname = "bedroom"\nvolts = 230\namps = 10\ngpus = ["01:00.0"]\n'
    rig = start("mixed7", circuit + '[[gpu]]\nid = "12:00.0"\nname = "anna"')
    load(rig, stranger, 0)
    for fault in (("link", 2, "gen4 x1"), ("brake", 4), ("aer", 5), ("shm",)):
        rig.sim(*fault)
    eventually(lambda: len(rig.findings()) == 5 and len(rig.findings("fail")) == 2)  # One is no_circuit.
    content = rig.ctl("capture").stdout
    private = (
        "sleep",
        psutil.Process().username(),
        "anna",
        "bedroom",
        "GPU-",
        os.uname().nodename,
        sys.prefix,
    )
    assert [word for word in private if word in content] == []

    def shape(some):
        keys = ("bus_id", "model", "nvlinks", "narrowest_gb_per_s")
        return [
            (
                [card[key] for key in keys],
                [(hop["bus_id"], hop["width"], hop["max_gen"]) for hop in card["path"]],
            )
            for card in some.json("topo")["gpus"]
        ]

    def verdicts(some):
        return sorted((finding["check"], finding["severity"], finding["gpus"]) for finding in some.findings())

    replay = start(content)
    assert shape(replay) == shape(rig)
    eventually(lambda: verdicts(replay) == verdicts(rig))
    assert replay.status()["circuits"][0]["budget_w"] == 1840
    assert_refused(rig.ctl("capture", "rigd.toml"), 2, "exists")


def test_mistakes_in_sim(rig):
    assert_refused(rig.ctl("sim", "lots", 1), 2, "Did you mean lost?")
    assert_refused(rig.ctl("sim", "lost"), 2, "needs one")
    assert_refused(rig.ctl("sim", "lost", 1, 2), 2, "takes no value")
    assert_refused(rig.ctl("sim", "link", 1, "x5"), 2, "no PCIe link")
    assert_refused(rig.ctl("sim", "aer", 1, "nan"), 2, "a number above 0")
