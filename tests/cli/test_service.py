"""Reloading, systemd's protocols, installing, and limits on requests. tests/guest has a real systemd."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path

import pytest

from rigd.base import paths
from rigd.cli.install import home, trust, wheels
from rigd.cli.verbs import init
from rigd.daemon.api import requestlimits
from rigd.errors import BadInput, RigError
from support.harness import BIN, assert_refused, cards_toml, environment, eventually, run, until

CIRCUIT = """
[[circuit]]
name = "a"
volts = 100
amps = 5
derate = 1
efficiency = 1
gpus = ["01:00.0", "02:00.0"]
"""


def test_reload_applies_a_good_file_and_keeps_the_old_one_over_a_bad_one(start):
    rig = start(cards_toml(2), "[power]\nlimit = 300")
    job = rig.submit(until("go"), "0,")
    heard = rig.folder / "heard"
    heard.touch(0o666)
    notify = f'[[notify]]\ncommand = ["tee", "{heard}"]\non = ["config"]\nuser = "root"\n'
    rig.configure(f'[power]\nlimit = 280\n{CIRCUIT}{notify}[[gpu]]\nid = "02:00.0"\nname = "right"')
    assert "is in force" in rig.ctl("reload").stdout
    assert (rig.true_limits_w(), rig.column("name")) == ([280, 100], [None, "right"])
    eventually(lambda: "reloaded" in heard.read_text())

    rig.configure("[power]\nlimt = 200")
    assert_refused(rig.ctl("reload"), 2, "rigd.toml", "'limit'", "earlier configuration stays")
    (rig.folder / "rigd.toml").unlink()
    os.kill(rig.process.pid, signal.SIGHUP)
    eventually(lambda: "cannot read" in " ".join(rig.status()["warnings"]))
    assert (rig.true_limits_w(), rig.job(job)["state"]) == ([280, 100], "running")

    rig.configure("")  # the idle card is left neither at its floor nor above what the circuit gave
    os.kill(rig.process.pid, signal.SIGHUP)
    eventually(lambda: rig.column("name") == [None, None])
    assert (rig.true_limits_w(), rig.status()["warnings"]) == ([250, 250], [])


def test_it_takes_systemds_socket_and_reports_ready_alive_and_stopping(folder):
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager,
        socket.create_server(str(folder / "sock"), family=socket.AF_UNIX) as listener,
    ):
        manager.bind(f"\0{folder}")
        manager.settimeout(60)
        script = (
            f'LISTEN_PID=$$ exec "$0" --sim demo --state-dir state --socket unused 3<&{listener.fileno()}'
        )
        env = environment(LISTEN_FDS="1", NOTIFY_SOCKET=f"@{folder}")
        with subprocess.Popen(
            ["bash", "-c", script, BIN / "rigd"], cwd=folder, env=env, pass_fds=[listener.fileno()]
        ) as daemon:
            try:
                assert run(BIN / "rigctl", "--socket", folder / "sock", "status").returncode == 0  # It waits.
                said = [manager.recv(100) for _ in range(2)]
            finally:
                daemon.terminate()
            assert said == [b"READY=1\nSTATUS=serving 4 simulated cards", b"WATCHDOG=1"]
            eventually(lambda: manager.recv(100) == b"STOPPING=1")
    assert ((folder / "sock").exists(), (folder / "unused").exists()) == (True, False)


def test_init_writes_a_file_that_changes_nothing_until_its_comments_are_taken_off(start):
    rig = start("mixed7")
    before_w = rig.true_limits_w()
    assert_refused(rig.ctl("init"), 2, "rigd.toml exists")
    (rig.folder / "rigd.toml").unlink()
    assert "for 7 cards" in rig.ctl("init").stdout
    rig.json("reload")
    assert rig.true_limits_w() == before_w
    written = (rig.folder / "rigd.toml").read_text()
    settings = [
        line for line in written.splitlines() if not line.startswith("# ") or "=" in line or line[2] in "[] "
    ]
    rig.write("edited.toml", "\n".join(line.removeprefix("# ") for line in settings))
    understood = rig.json("config", "check", "edited.toml")
    assert [gpu["id"] for gpu in understood["gpu"]] == understood["circuit"][0]["gpus"] == rig.column("uuid")
    assert "# RTX 3090 at 0000:01:00.0, limits from 100 to 350 W" in written
    rig.configure((rig.folder / "edited.toml").read_text())
    rig.json("reload")
    assert len(rig.ended(rig.submit("true", "all"))["gpus"]) == 7
    assert all(cap["ceiling_w"] < limit_w for cap, limit_w in zip(rig.column("cap"), before_w, strict=True))


def test_config_check_says_what_it_understood_and_warns_when_no_job_could_run(start):
    rig = start(cards_toml(2))
    barred = '[[gpu]]\nid = "0{}:00.0"\nschedulable = false\nlimit = 350\n'.format
    base = 'power.limit = 240\nfans.curve = [["30%", "50 C"]]\n'
    done = rig.ctl("config", "check", rig.write("one.toml", base + barred(1)))
    assert "fans: 30% at 50 C" in done.stdout and "0000:01:00.0: cap 350 W, takes no jobs" in done.stdout
    assert "higher [[gpu]] limit" in done.stderr and "no card" not in done.stderr
    rig.configure(base + barred(1) + barred(2))
    assert "No card can take a job" in rig.ctl("reload").stdout + rig.ctl("status").stdout
    assert "no card can take a job" in rig.ctl("config", "check", "rigd.toml", "--json").stderr
    rig.stop()
    assert "can take a job" in rig.ctl("config", "check", "rigd.toml").stderr
    quiet = rig.write("quiet.toml", '[[schedule]]\nfrom = "7:00"\nto = "7:00"\nstart_jobs = false')
    assert "no job can ever start" in rig.ctl("config", "check", quiet).stderr


def test_init_never_gives_the_real_rig_simulated_cards(rig, monkeypatch):
    real = rig.folder / "etc/rigd.toml"
    monkeypatch.setattr(paths, "SYSTEM_CONFIG", str(real))
    with pytest.raises(BadInput, match="this rig is simulated"):
        init.main(["--socket", str(rig.socket), str(real)])
    assert not real.parent.exists()


def test_without_a_daemon_init_reads_the_drivers_list(folder):
    (folder / "0000:C1:00.0").mkdir()
    (folder / "0000:C1:00.0/information").write_text("Model: \t\t NVIDIA GeForce RTX 3090\nIRQ:   \t\t 99\n")
    assert '# RTX 3090 at 0000:c1:00.0\n[[gpu]]\nid = "0000:c1:00.0"' in init.content(
        init.from_driver(folder)
    )
    uuid = "GPU-0a1b2c3d-0000-1111-2222-333344445555"
    for told, expected in ((uuid, uuid), (re.sub("[0-9a-f]", "?", uuid), "0000:c1:00.0")):
        (folder / "0000:C1:00.0/information").write_text(f"GPU UUID: \t {told}\n")
        assert f'id = "{expected}"' in init.content(init.from_driver(folder))


needs_root_and_the_same_python = pytest.mark.skipif(
    os.geteuid() != 0 or trust.inspect(Path("/usr/bin/python3")).version != sys.version_info[:2],
    reason="needs root, and a system Python of this version",
)


@needs_root_and_the_same_python
@pytest.mark.slow
def test_install_makes_its_own_copy_once_and_uninstall_keeps_the_data(folder):
    def install():
        # The user's own settings for pip must not send the packages elsewhere, and no index is asked.
        env = environment(PIP_TARGET=str(folder / "elsewhere"), PIP_INDEX_URL=(folder / "none").as_uri())
        return run(BIN / "rigctl", "install", "--root", folder, "--without-torch", umask=0o077, env=env)

    (folder / "etc/rigd").mkdir(parents=True)
    (folder / "etc/rigd/rigd.toml").write_text("limit = 240")
    assert_refused(install(), 2, "rigd.toml")
    (folder / "etc/rigd/rigd.toml").write_text("")
    assert install().returncode == 0
    assert "up to date" in install().stdout
    assert "ExecStart=/opt/rigd/bin/rigd\n" in (folder / "etc/systemd/system/rigd.service").read_text()
    as_stranger = {"user": 61001, "group": 61001, "extra_groups": [], "cwd": "/"}
    folder.chmod(0o755)
    check = "import rigd.daemon.main, rigd_tui.app; print(rigd.__file__)"
    assert run(folder / "opt/rigd/bin/python", "-I", "-c", check, **as_stranger).stdout.startswith(
        str(folder)
    )
    site = next(folder.glob("opt/rigd/lib/*/site-packages"))
    versions = {each.name: each.version for each in metadata.distributions(path=[str(site)])}
    assert {"rigd", "aiohttp", "multidict"} <= versions.keys() and "torch" not in versions
    assert list(site.glob("textual/__pycache__/app.*.pyc"))  # Other users could not compile it there.
    assert versions == {name: metadata.version(name) for name in versions}
    assert run(BIN / "rigctl", "uninstall", "--root", folder).returncode == 0
    assert [path.name for path in folder.rglob("*") if not path.is_dir()] == ["rigd.toml"]


@needs_root_and_the_same_python
@pytest.mark.parametrize(
    ("owner", "name", "stand_in", "said"),
    [
        (home, "OLDEST_PIP", "9999", "needs pip 9999.*pip install -U pip"),
        (wheels, "installed", lambda _: None, "No matching distribution.*PIP_FIND_LINKS"),  # as under conda
    ],
)
def test_an_install_that_cannot_work_says_why_and_keeps_the_earlier_one(
    folder, monkeypatch, owner, name, stand_in, said
):
    (earlier := folder / "opt/rigd").mkdir(parents=True)
    (earlier / home.STAMP).write_text("earlier")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(folder))
    monkeypatch.setattr(owner, name, stand_in)
    with pytest.raises(RigError, match=said):
        home.make(earlier, home.system_python(), False, print)
    assert sorted((folder / "opt").rglob("*")) == [earlier, earlier / home.STAMP]
    assert (earlier / home.STAMP).read_text() == "earlier"


def test_a_build_that_no_index_has_reaches_the_new_installation_as_it_is(folder):
    info = "My.Torch-2.6.0+cu118.dist-info"
    contents = {
        "mytorch/a, b.py": "changed = True",
        "mytorch/bin/tool": "",
        f"{info}/METADATA": "Metadata-Version: 2.1\nName: My.Torch\nVersion: 2.6.0+cu118\nRequires-Dist: x\n",
    }
    listed = [*contents, f"{info}/RECORD", "../outside", "mytorch/deleted.py"]
    record = "".join(f'"{name}",,\n' for name in listed)
    for name, content in {**contents, f"{info}/RECORD": record, "../outside": ""}.items():
        (folder / "from" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "from" / name).write_text(content)
    (folder / "from/mytorch/bin/tool").chmod(0o700)
    build = metadata.Distribution.at(folder / "from" / info)
    wheel = wheels.pack(build, wheels.listed_files(build), folder)
    done = run(sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "-t", folder / "to", wheel)
    assert done.returncode == 0, done.stderr
    assert {name: (folder / "to" / name).read_text() for name in contents} == contents
    assert (folder / "to/mytorch/bin/tool").stat().st_mode & 0o111 == 0o111


def test_code_that_a_user_could_change_is_not_fit_for_the_service(folder):
    assert trust.flaw(Path("/usr/bin/env")) is None
    assert trust.flaw(folder) is not None  # /tmp above it is reason enough.


def test_stuck_clients_delay_nobody_and_requests_have_limits(rig):
    requestlimits.raise_file_limit()
    job = rig.submit(until("go"))
    with ExitStack() as stack:

        def connect(sent):
            stack.enter_context(connection := socket.socket(socket.AF_UNIX)).connect(str(rig.socket))
            connection.sendall(sent)
            return connection

        upload = b"POST /v1/jobs HTTP/1.0\r\nContent-Length: %d\r\n\r\n"
        silent = [connect(sent) for sent in (b"", b"GET /v1/sta", upload % 9) * 400]
        assert rig.ctl("status").returncode == 0
        assert silent[0].recv(1) == b""  # It was dropped, as the oldest.
        assert b" 413 " in connect(upload % (2**24 + 9) + b" " * (2**24 + 9)).recv(99)
        for _ in range(requestlimits.MOST_UPLOADS):
            connect(upload % 2**20)
        assert b" 429 " in connect(upload % 2**20).recv(99)
        assert rig.ended(rig.submit("true"))["state"] == "succeeded"
        waiting = [
            connect(b"GET /v1/jobs/%d/wait HTTP/1.0\r\n\r\n" % job)
            for _ in range(requestlimits.MOST_REQUESTS)
        ]
        assert rig.ctl("status").returncode == 0
        assert b" 429 " in connect(b"GET /v1/jobs/%d/wait HTTP/1.0\r\n\r\n" % job).recv(99)
        rig.write("go", "")
        assert all(b" 200 " in connection.recv(99) for connection in waiting)
    assert "Traceback" not in rig.log
