import csv
import json
import sys

import psutil
import pytest

from support.harness import SHARED, eventually, run

pytestmark = pytest.mark.virtual


def cards_toml(count, extra=""):
    lines = (
        f'{{ bus_id = "{n + 1:02x}:00.0", model = "RTX 3060", link = "gen3 x1" }},' for n in range(count)
    )
    return "card = [\n" + "\n".join(lines) + f"\n{extra}]\n"


@pytest.mark.real
def test_a_card_has_identity_sensors_range_and_path(rig):
    status = rig.json("status")
    card = status["gpus"][2]
    assert status["simulated"] is True
    assert (card["index"], card["minor"], card["bus_id"]) == (2, 1, "0000:03:00.0")
    assert (card["model"], card["name"], card["state"]) == ("NVIDIA GeForce RTX 3090", None, "idle")
    assert (card["min_limit_w"], card["limit_w"], card["max_limit_w"], card["power_w"]) == (100, 350, 480, 25)
    assert (card["memory_used_bytes"], card["memory_total_bytes"]) == (2 * 2**20, 24 * 2**30)
    assert card["link"] == {"gen": 1, "width": 4, "expected_gen": 4, "expected_width": 4}
    assert card["path"] == [
        {"bus_id": "0000:00:03.0", "gen": 1, "width": 4, "max_gen": 4, "max_width": 4},
        {"bus_id": "0000:03:00.0", "gen": 1, "width": 4, "max_gen": 4, "max_width": 16},
    ]
    table = rig.ctl("status").stdout.splitlines()
    assert "SIMULATED" in table[0]
    assert table[4].split()[:5] == ["2", "0000:03:00.0", "RTX", "3090", "idle"]


def test_mixed7_has_five_cards_behind_one_x4_uplink(start):
    cards = start("mixed7").status()["gpus"]
    assert [len(card["path"]) for card in cards] == [2, 2, 4, 4, 4, 4, 4]
    assert {(card["path"][1]["bus_id"], card["path"][1]["width"]) for card in cards[2:]} == {
        ("0000:06:00.0", 4)
    }
    assert [card["state"] for card in cards] == ["idle"] * 7  # a desktop's 208 MiB leave the last one usable


@pytest.mark.skipif(not SHARED.exists(), reason="needs the captures from real rigs")
def test_mixed7_is_the_rig_that_was_captured(start):
    with open(SHARED / "real/topo/6x-rtx3090-5060ti-topo.csv") as file:
        real = [
            (row["model"], row["bus_id"][4:], int(row["gen_idle"]), int(row["width_idle"]))
            for row in csv.DictReader(file)
        ]
    cards = start("mixed7").status()["gpus"]
    assert [(c["model"][15:], c["bus_id"], c["link"]["gen"], c["link"]["width"]) for c in cards] == real


def test_rack26_has_its_cards_and_circuits(start):
    status = start("rack26").status()
    kinds = [(c["model"], c["link"]["expected_gen"], c["link"]["width"]) for c in status["gpus"]]
    assert kinds == [("NVIDIA GeForce RTX 4090", 4, 4)] * 26
    assert [(len(c["gpus"]), c["budget_w"]) for c in status["circuits"]] == [(8, 1920)] * 3 + [(2, 1440)]
    assert status["circuits"][0]["allocated_w"] == 8 * 450 / 0.9
    assert status["circuits"][3]["draw_w"] == pytest.approx(2 * 20 / 0.9 + 600, abs=0.1)


@pytest.mark.real
def test_32_cards(start):
    rig = start(cards_toml(32))
    assert rig.column("index") == list(range(32))
    assert len(set(rig.column("uuid"))) == 32


@pytest.mark.real
def test_gpustat_reads_the_same_cards(start, stranger):
    rig = start("mixed7", "[power]\nlimit = 240")
    rig.occupy(3, stranger.pid)
    eventually(lambda: rig.column("state")[3] == "foreign")
    result = run(sys.executable, "-m", "rigd.sim", rig.state / "sim", "gpustat", "--json")
    keys = (
        "index",
        "uuid",
        "name",
        "temperature.gpu",
        "utilization.gpu",
        "power.draw",
        "enforced.power.limit",
    )
    theirs = [
        (
            *(gpu[key] for key in keys),
            gpu["memory.used"] * 2**20,
            gpu["memory.total"] * 2**20,
            [(process["pid"], process["command"], process["username"]) for process in gpu["processes"]],
        )
        for gpu in json.loads(result.stdout)["gpus"]
    ]
    keys = ("index", "uuid", "model", "temperature_c", "utilization_percent", "power_w", "limit_w")
    ours = [
        (
            *(card[key] for key in (*keys, "memory_used_bytes", "memory_total_bytes")),
            # gpustat leaves out a process that it cannot find, as the simulated desktop's is.
            [(each["pid"], each["name"], each["user"]) for each in card["processes"] if not each["graphics"]],
        )
        for card in rig.json("status")["gpus"]
    ]
    assert ours == theirs
    assert ours[3][4:7] == (97, 236, 240)


def test_a_link_speeds_up_under_load_and_its_user_is_named(rig, stranger):
    rig.occupy(1, stranger.pid)
    card = eventually(lambda: (card := rig.status()["gpus"][1])["link"]["gen"] == 4 and card)
    assert [hop["gen"] for hop in card["path"]] == [4, 4]
    assert card["state"] == "foreign"
    assert f"sleep (pid {stranger.pid}" in rig.ctl("status").stdout
    stranger.kill()
    eventually(lambda: rig.column("state")[1] == "idle")


def test_an_unsupported_sensor_is_null_and_another_driver_is_unmanaged(start):
    extra = """
        { bus_id = "10:00.0", model = "RTX 3090", link = "gen4 x4", unsupported = ["power", "fan"] },
        { bus_id = "11:00.0", model = "RTX 3090", link = "gen4 x4", driver = "vfio-pci" },
    """
    circuit = '[[circuit]]\nname = "a"\nvolts = 230\namps = 16\ngpus = ["01:00.0", "10:00.0"]'
    rig = start(cards_toml(1, extra), circuit)
    status = rig.status()
    _, partial, passed_through = status["gpus"]
    assert (partial["power_w"], partial["fan_percent"], partial["state"]) == (None, None, "idle")
    assert partial["temperature_c"] > 0
    assert status["circuits"][0]["draw_w"] is None  # unknown watts do not add up as zero
    assert (passed_through["state"], passed_through["index"]) == ("unmanaged", None)
    assert "-/100 W" in rig.ctl("status").stdout


@pytest.mark.parametrize(
    ("fault", "state"), [("lost", "lost"), ("unknown", "lost"), ("hung", "unresponsive")]
)
@pytest.mark.real
@pytest.mark.preload("torch")
def test_a_failing_card_costs_its_own_row_only(rig, fault, state):
    uuids = rig.column("uuid")
    rig.change(1, fault=fault)
    eventually(lambda: rig.column("state") == ["idle", state, "idle", "idle"])
    eventually(lambda: fault == "hung" or rig.events("probe"))  # the check of NCCL
    threads = rig.worker().num_threads()
    assert rig.column("uuid") == uuids

    assert rig.ctl("power", "set", "200", "--gpus", "0,2,3").returncode == 0
    rig.change(3, limit_w=300)
    eventually(lambda: rig.true_limits_w() == [200, 350, 200, 200])
    result = rig.ctl("run", "--gpus", "all", "--launcher", "none", "--", "printenv", "CUDA_VISIBLE_DEVICES")
    assert result.stdout.strip().split(",") == [uuids[0], *uuids[2:]]
    assert f"Left out: card 1 (0000:02:00.0) is {state}" in result.stderr
    assert rig.worker().num_threads() == threads  # no pile of stuck calls

    rig.change(1, fault=None)
    eventually(
        lambda: rig.column("state") == ["idle", "idle" if fault == "hung" else "quarantined", "idle", "idle"]
    )


@pytest.mark.real
@pytest.mark.preload("torch")
def test_cards_that_fail_from_the_start_keep_their_rows(rig):
    rig.stop()
    rig.change(0, fault="lost")
    rig.change(2, fault="hung")
    rig.start()
    eventually(lambda: rig.events("probe"))  # the check of NCCL
    eventually(lambda: rig.column("state") == ["lost", "idle", "unresponsive", "idle"])
    assert rig.column("bus_id") == [f"0000:0{n}:00.0" for n in (1, 2, 3, 4)]
    assert rig.column("power_w") == [None, 25, None, 25]


def test_an_older_driver_costs_only_the_readings_that_it_lacks(start):
    newer = (
        "GetComputeRunningProcesses_v3",
        "GetGraphicsRunningProcesses_v3",
        "GetMemoryInfo_v2",
        "GetTemperatureV",
    )
    rig = start(
        f"missing_functions = {json.dumps(['nvmlDevice' + name for name in newer])}\n" + cards_toml(1)
    )
    (card,) = rig.status()["gpus"]
    assert (card["state"], card["processes"], card["temperature_c"]) == ("idle", None, 29)
    assert card["memory_used_bytes"] == (2 + 354) * 2**20  # the older call counts the driver's reserve


def test_a_hung_card_shows_its_age_and_keeps_its_job(rig):
    job = rig.hold("go", gpus="1,")
    rig.change(1, fault="hung")
    eventually(lambda: rig.column("state")[1] == "unresponsive")
    assert rig.column("age_s")[1] >= 3
    assert "old." in rig.ctl("status").stdout
    rig.write("go", "")
    assert rig.ctl("wait", job).returncode == 0


@pytest.mark.real
def test_a_driver_mismatch_holds_the_queue_and_spares_running_jobs(rig):
    running = rig.hold("go")
    mismatch = rig.write("state/sim/mismatch", "")
    rig.worker().kill()
    eventually(lambda: "differ in version" in " ".join(rig.status()["warnings"]))
    assert rig.column("state") == ["unresponsive"] * 4
    waiting = rig.shell("true")
    assert (rig.job(running)["state"], rig.job(waiting)["state"]) == ("running", "queued")
    mismatch.unlink()
    assert rig.ctl("wait", waiting).returncode == 0


@pytest.mark.real
def test_the_daemon_loads_neither_torch_nor_nvml(rig):
    rig.write("empty.py", "import rigd.train")
    assert rig.ctl("run", "empty.py").returncode == 0
    assert rig.ctl("plan", "empty.py", "--gpus", "all").returncode == 0
    for process in (psutil.Process(rig.process.pid), rig.worker()):
        libraries = [area.path for area in process.memory_maps()]
        assert any("msgspec" in path for path in libraries)
        assert not [path for path in libraries if "torch" in path]
    probe = "import sys, rigd.daemon.main; print({'torch', 'pynvml'} & set(sys.modules))"
    assert run(sys.executable, "-c", probe).stdout == "set()\n"
