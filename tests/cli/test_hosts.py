"""Several rigs, with a stand-in for ssh. test_rigs.py has the real one, and a cable to cut."""

import json
import shutil
import signal

import psutil
import pytest

from rigd.base import procfs
from rigd.cli.hosts import network
from support.harness import (
    BIN,
    EXAMPLE,
    SCRIPTS,
    alive,
    assert_refused,
    cards_toml,
    eventually,
    pair_toml,
    run,
)
from support.terminals import Terminal

RANKS = SCRIPTS / "ranks.py"
SSH = """#!/bin/sh
while [ "$1" != -- ]; do shift; done
[ -e "{0}/$2.env" ] || {{ echo "ssh: Could not resolve hostname $2" >&2; exit 255; }}
echo "Welcome to $2" >&2
. "{0}/$2.env"
exec "${{LOGIN_SHELL:-sh}}" -c "$3"
"""


@pytest.fixture
def rigs(start, folder, monkeypatch):
    a, b = start(pair_toml("gen4 x4"), "[power]\nlimit = 240"), start(cards_toml(1), "[power]\nlimit = 280")
    (folder / "ssh").write_text(SSH.format(folder))
    (folder / "ssh").chmod(0o755)
    for name, rig in (("a", a), ("b", b), ("alias", a)):
        (folder / f"{name}.env").write_text(f"export RIGD_SOCKET={rig.socket}\n")
    monkeypatch.setenv("PATH", str(folder), prepend=":")
    return a, b


def test_any_verb_runs_on_the_other_rig_with_its_words_intact(rigs):
    a, b = rigs
    assert len(json.loads(a.ctl("-H", "b", "status", "--json").stdout)["gpus"]) == 1
    word = "a b; $(touch x) 'q' \"\\"
    done = a.ctl("-H", "b", "run", "--launcher", "none", "--", "sh", "-c", 'echo "$1"; exit 255', "-", word)
    assert (done.returncode, done.stdout, b.states(), a.states()) == (255, word + "\n", ["failed"], [])
    gone = a.ctl("-H", "c", "status")
    assert gone.returncode == 3 and "c cannot be reached" in gone.stderr
    assert_refused(a.ctl("-H", "-oProxyCommand=x", "status"), 2, "is no host")


@pytest.mark.parametrize("shell", ["sh", "bash", "fish", "tcsh"])
def test_arguments_arrive_byte_for_byte_whatever_the_login_shell(rigs, shell):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    a, b = rigs
    words = [b"s/\\\\/x/", b"a!b !!", b"two\nlines\n", b"\\'\"$x `y` %s \\101", b"", b"\xff\xc3\xa9"]
    script = 'printf "%s\\0" "$@" > arrived'
    done = a.ctl(
        "-H",
        "b",
        "run",
        "--launcher",
        "none",
        "--",
        "sh",
        "-c",
        script,
        "-",
        *words,
        env={"LOGIN_SHELL": shell},
    )
    assert (done.returncode, b.states()) == (0, ["succeeded"]), done.stderr
    assert (a.folder / "arrived").read_bytes().split(b"\0")[:-1] == words


@pytest.mark.preload("torch")
def test_a_job_spans_unlike_rigs_and_starts_again_on_all_when_one_rank_fails(rigs):
    a, b = rigs
    done = a.ctl("run", RANKS, "--hosts", "a,b", "--gpus", "all", "--retries", 1, "--json", "--", "fail")
    assert done.returncode == 0, done.stderr
    for line in (
        "rank 0 of 3: 0 2 0, sum 6",
        "rank 1 of 3: 1 2 0, sum 6",
        "[rank2]: rank 2 of 3: 0 1 1, sum 6",
    ):
        assert done.stderr.count(line) == 2
    parts = json.loads(done.stdout)["parts"]
    assert [(p["host"], p["state"], p["attempt"]) for p in parts] == [(n, "succeeded", 2) for n in "ab"]
    assert [p["earlier"][0]["reason"] for p in parts] == [
        "on b, rank 2 exited with code 7",
        "rank 2 exited with code 7",
    ]
    assert "rank 2 of 3" in b.ctl("logs", 1, "--rank", 2).stdout
    assert (a.true_limits_w(), b.true_limits_w()) == ([240, 240], [280])
    assert_refused(b.ctl("retry", 1), 1, "several rigs")


def test_what_would_fail_on_one_rig_is_refused_before_anything_is_queued(rigs, folder):
    a, b = rigs
    job = ("run", RANKS, "--hosts")
    assert_refused(a.ctl(*job, "a,c"), 3, "c cannot be reached: Could not resolve")
    assert_refused(a.ctl(*job, "a,alias"), 2, "the same rig")
    assert_refused(a.ctl(*job, "a"), 2, "two rigs")
    assert_refused(a.ctl("run", "absent.py", "--hosts", "a,b"), 2, "on a: there is no script absent.py")
    assert_refused(a.ctl(*job, "a,b", "--interface", "wire9"), 2, "a has no interface wire9")
    (folder / "old" / "torch").mkdir(parents=True)
    (folder / "old" / "torch" / "__init__.py").touch()
    (folder / "old" / "torch" / "version.py").write_text("__version__ = '2.4.0'\ncuda = None")
    (folder / "old.env").write_text(f"export RIGD_SOCKET={b.socket} PYTHONPATH={folder}/old\n")
    assert_refused(a.ctl(*job, "a,old"), 2, "old has torch 2.4.0, and a has 2.")
    assert a.states() == b.states() == []
    too_many = a.ctl(*job, "a,b:2")
    assert too_many.returncode == 2 and "on b: 2 cards were asked for" in too_many.stderr
    assert (a.states(), b.states()) == (["cancelled"], [])
    b.configure('[jobs]\nscheduler = "slurm"')
    assert b.ctl("reload").returncode == 0
    assert (a.ctl(*job, "localhost,b").returncode, a.states()) == (125, ["cancelled"] * 2)


def test_it_holds_no_card_while_it_waits_and_ctrl_c_withdraws_it(rigs):
    a, b = rigs
    b.hold("go")
    with a.spawn("run", RANKS, "--hosts", "a,b", "--gpus", "all", "--", "plain") as leader:
        eventually(lambda: "on b, job 2 is waiting for 1 card" in leader.stdout.readline())
        assert a.ended(a.submit("true", 2))["state"] == "succeeded"
        leader.send_signal(signal.SIGINT)
        assert leader.wait(30) == 130
    assert (a.states(), b.states()) == (["cancelled", "succeeded"], ["running", "cancelled"])


@pytest.mark.slow
def test_ctrl_c_interrupts_the_ranks_on_every_rig(rigs):
    a, _ = rigs
    source = """
        import os, time
        try:
            open("ready" + os.environ["RANK"], "w"); time.sleep(100)
        except KeyboardInterrupt:
            time.sleep(1); open("saved" + os.environ["RANK"], "w")
    """
    with a.spawn("run", a.write("ranks.py", source), "--hosts", "a,b", "--gpus", "all") as leader:
        eventually(lambda: len(list(a.folder.glob("ready?"))) == 3, 120)
        leader.send_signal(signal.SIGINT)
        leader.stdout.read()
    assert (leader.returncode, len(list(a.folder.glob("saved?")))) == (130, 3)


@pytest.mark.slow
@pytest.mark.preload("torch")
def test_two_jobs_that_name_the_rigs_in_opposite_order_both_run(rigs):
    a, b = rigs
    holders = a.hold("go", 2), b.hold("go")
    for hosts in ("a,b", "b,a"):
        assert a.ctl("run", "-d", RANKS, "--hosts", hosts, "--gpus", "all", "--", "plain").returncode == 0
    leaders = [each for each in psutil.Process().children() if "--hosts" in procfs.command(each.pid)]
    a.release("go", holders[0])
    b.release("go", holders[1])
    eventually(lambda: a.states() == b.states() == ["succeeded"] * 3, 120)
    # A leader that has yet to see the end would wait for the daemons to return, and keep its logins open.
    assert len(leaders) == 2
    eventually(lambda: not any(alive(leader.pid) for leader in leaders))


@pytest.mark.slow
@pytest.mark.preload("torch")
def test_a_card_that_fails_stops_the_job_everywhere(rigs):
    a, b = rigs
    with a.spawn("run", RANKS, "--hosts", "a,b", "--", "last") as leader:
        eventually(lambda: "rank 0 of 2" in leader.stdout.readline(), 90)
        b.sim("lost", 0)
        assert leader.wait(60) == 125
    assert a.job(1)["reason"] == "its part on b was stopped"
    eventually(lambda: a.column("state") == ["idle", "idle"])


@pytest.mark.slow
@pytest.mark.preload("torch")
def test_rigd_train_sizes_k_over_all_the_rigs(rigs):
    done = rigs[0].ctl(
        "run",
        EXAMPLE,
        "--hosts",
        "a,b",
        "--gpus",
        "all",
        "--json",
        "--compress",
        "int4",
        "--",
        "--steps",
        2,
        env={"RIGD_FAST": "1"},
    )
    assert done.returncode == 0, done.stderr
    plan = json.loads(done.stdout)["plan"]
    assert plan["global_batch"] == 3 * plan["accum"] * 32
    assert plan["compress"] == "int4" and "Shared host memory is not used" in done.stderr
    assert "On b: Cards: 1 x RTX 3090, limited to 280 W" in done.stderr and "Network: lo" in done.stderr


def test_plan_sizes_k_to_the_slowest_hop(rigs):
    a, b = rigs
    b.stop()
    b._sim = b.write("rig.toml", pair_toml("gen1 x1"))
    b.state = b.folder / "other"
    b.start()
    model = ("--gpus", "all", "--params", "10M", "--step-ms", 100, "--max-accum", 99)
    plan = a.json("plan", "--hosts", "a,b", *model)
    assert "the slowest hop is the PCIe links of b" in " ".join(plan["reasons"])
    assert plan["accum"] > b.json("plan", *model)["accum"] > a.json("plan", *model)["accum"]
    assert [len(part["gpus"]) for part in plan["parts"]] == [2, 2] and a.states() == []


def test_a_fabric_comes_before_faster_ethernet_and_shared_addresses_are_no_way():
    def rig(n):
        rows = [
            ("lo", "127.0.0.1/8", None, None),
            ("docker0", "172.17.0.1/16", None, 400_000),
            (f"wlan{n}", f"192.168.{n}.5/24", None, None),
            (f"eth{n}", f"10.0.0.{n}/24", None, 100_000),
            ("ib0", f"10.1.0.{n}/24", "InfiniBand", 56_000),
        ]
        return [dict(zip(("name", "address", "fabric", "mbit_per_s"), row, strict=True)) for row in rows]

    def ways(*wanted):
        return [[each["name"] for each in way] for way in network.candidates([rig(1), rig(2)], wanted)]

    assert ways()[:2] == [["ib0", "ib0"], ["eth1", "eth2"]] and len(ways()) == 3
    assert ways("wlan1", "wlan2") == [["wlan1", "wlan2"]]


def test_what_if_needs_no_daemon_and_follows_the_links(start):
    def layouts(*words):
        done = run(BIN / "rigctl", "plan", "--params", "350M", "--step-ms", 120, *words)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)["layouts"] if "--json" in words else done.stdout

    box, wide, slow, fast, *_ = layouts(
        "--json", "--layouts", "1x4,4x1", "--links", "x4,x8", "--networks", "10GbE,100Gb"
    )
    assert box["efficiency"] < wide["efficiency"] and slow["efficiency"] < box["efficiency"]
    assert (slow["slowest_hop"], fast["slowest_hop"]) == ("network", "pcie")
    same_rig = start("demo").json("plan", "--gpus", 4, "--params", "350M", "--step-ms", 120)
    assert box["efficiency"] == pytest.approx(same_rig["efficiency"], rel=0.01)
    (huge,) = layouts("--json", "--layouts", "512x8", "--networks", "1Gb", "--micro-batch", 8, "--accum", 1)
    assert huge["global_batch"] == 4096 * 8 and 1 < huge["pays_up_to_cards"] < 4096
    assert layouts("--layouts", "2x2").startswith("PREDICTION")
    assert_refused(run(BIN / "rigctl", "plan", "--layouts", "1x64"), 2, "no layout")
    assert_refused(run(BIN / "rigctl", "plan", "--layouts", "2x2", "--networks", "10GB"), 2, "in bits")


def test_a_shell_and_a_pipe_work_on_the_other_rig(rigs):
    a, b = rigs
    terminal = Terminal(a, "-H", "b", "shell")
    terminal.expect("(rigd 1: card 0)")
    terminal.type("exit 127\n")
    assert (terminal.end(), b.states()) == (127, ["failed"])
    assert a.ctl("-H", "b", "run", "-i", "--", "rev", input="abc\n").stdout == "cba\n"
