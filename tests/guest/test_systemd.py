"""rigd under a real systemd, on simulated cards. It runs as root in the guest, in order, as one story."""

import json
import os
import re
import resource
import shutil
import signal
import socket
import stat
import subprocess
import sysconfig
import time
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

VENV = Path("/home/alice/venv")
NVIDIA_MAJOR = 195
SIM = "/var/lib/rigd/sim"
FANS = "[fans]\ncurve = [[0, 40]]\n"


def sh(script, user="root", check=True):
    command = ["setpriv", "--reuid", user, "--regid", user, "--init-groups", "sh", "-c", script]
    env = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin", "SECRET": f"hush-{user}"}
    done = subprocess.run(command, env=env, cwd="/tmp", capture_output=True, text=True, timeout=400)
    assert not (check and done.returncode), done.stdout + done.stderr + journal()[-3000:]
    return done.stdout.strip() if check else done


def journal():
    return subprocess.run(["journalctl", "--no-pager", "-o", "cat"], capture_output=True, text=True).stdout


def unit(name, key):
    return sh(f"systemctl show --value --property {key} {name}")


def eventually(probe, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (value := probe()):
        assert time.monotonic() < deadline, journal()[-3000:]
        time.sleep(0.5)
    return value


def submit(script, options="", user="alice"):
    return json.loads(sh(f"rigctl run -d --json {options} --launcher none -- sh -c '{script}'", user))["id"]


def show(job):
    return json.loads(sh(f"rigctl show --json {job}"))


def until(name):
    return f"while [ ! -e /tmp/{name} ]; do sleep 0.5; done"


def output(job):
    log = Path(f"/var/lib/rigd/jobs/{job}/job.log")
    return eventually(lambda: log.exists() and log.read_text())


def install():
    return sh(f"sudo {VENV}/bin/python -m rigd.cli install --without-torch", "alice", check=False)


def test_install_from_a_users_venv():
    sh("for name in alice bob eve; do useradd --create-home $name; done; groupadd lab; usermod -aG lab bob")
    Path("/etc/sudoers.d/alice").write_text("alice ALL=(ALL) NOPASSWD: ALL\n")
    site = sysconfig.get_path("purelib", "venv", {"base": VENV})
    sh(f"python3 -m venv --without-pip {VENV} && cp -a /payload/site/. {site} && chown -R alice: {VENV}")

    result = install()  # Neither the venv nor the system's Python has pip.
    assert (result.returncode, "needs pip" in result.stderr) == (1, True), result.stderr
    assert not list(Path("/opt").iterdir())
    sh(f"cp -a /payload/pip/. {site} && chown -R alice: {VENV}")
    # Under emulation, compiling every package would add minutes to each install.
    Path("/etc/pip.conf").write_text("[install]\ncompile = no\n")

    result = install()  # The guest has no driver, and no network.
    assert result.returncode == 1
    assert "installed, but did not start" in result.stderr and "driver is not installed" in result.stderr
    assert "Copying rigd" in result.stdout

    drop_in = Path("/etc/systemd/system/rigd.service.d/simulated.conf")
    drop_in.parent.mkdir()
    stop_post = re.search("ExecStopPost=.*", Path("/etc/systemd/system/rigd.service").read_text())[0]
    stop_post = stop_post.replace("--release-fans", "--release-fans --sim demo --state-dir /var/lib/rigd")
    drop_in.write_text(
        "[Service]\nExecStart=\nExecStart=/opt/rigd/bin/rigd --sim demo --state-dir /var/lib/rigd\n"
        f"ExecStopPost=\n{stop_post}\n"
    )
    result = install()
    assert (result.returncode, "up to date" in result.stdout) == (0, True), result.stderr
    assert sh("find /opt/rigd ! -type l '(' ! -user root -o ! -perm -004 -o -perm /022 ')'") == ""
    assert str(VENV) not in Path(f"/proc/{unit('rigd', 'MainPID')}/maps").read_text()
    assert sh("systemctl is-enabled rigd.service rigd.socket").split() == ["enabled"] * 2
    assert {"rigd", "rigd-admin"} <= set(sh("id -Gn alice").split())
    sh("usermod -aG rigd bob")


def test_it_is_ready_when_systemd_says_so():
    assert (unit("rigd", "Type"), unit("rigd", "StatusText")) == ("notify", "serving 4 simulated cards")
    assert json.loads(sh("rigctl status --json", "bob"))["supervision"] == "systemd"
    assert sh("systemd-analyze verify rigd.service rigd.socket 2>&1") == ""


def test_the_sandbox_scores_well(capsys):
    score = float(
        re.search(r"exposure level for rigd.service: ([0-9.]+)", sh("systemd-analyze security rigd"))[1]
    )
    with capsys.disabled():
        print(f"exposure {score}", end=" ")
    assert score <= 2.5


def test_init_and_reload():
    config = Path("/etc/rigd/rigd.toml")
    assert (sh("rigctl init", check=False).returncode, config.exists()) == (
        2,
        False,
    )  # The cards are simulated.
    config.parent.mkdir(exist_ok=True)
    good = (sh("rigctl init -") + "\n").replace("# limit = 240", "limit = 240", 1) + "[bench]\nauto = false\n"
    good = good.replace("# cancel_grace_s = 30", "cancel_grace_s = 3")
    good += '[[notify]]\ncommand = ["sh", "-c", "id -un > /dev/shm/notified"]\non = ["config"]\n'
    config.write_text(good)
    sh("systemctl reload rigd")
    assert eventually(lambda: sh("cat /dev/shm/notified || true")) == "nobody"
    config.write_text("[power]\nlimit = 240000\n")
    assert sh("systemctl reload rigd", check=False).returncode
    assert {card["limit_w"] for card in json.loads(sh("rigctl status --json"))["gpus"]} == {240}
    config.write_text(good)
    sh("rigctl reload", "alice")


def test_the_page_for_the_first_hour_can_be_followed():
    """The guest has no torch and no network, and `init` writes no file for simulated cards."""
    page, config = Path("/payload/start.md").read_text(), Path("/etc/rigd/rigd.toml")
    before, cards = config.read_text(), json.loads(sh("rigctl status --json"))["gpus"]
    sh("useradd --create-home housemate")
    config.write_text("")
    for language, block in re.findall(r"```(sh|toml)\n(.*?)```", page, re.DOTALL):
        if language == "toml":
            config.write_text(config.read_text() + re.sub(r"GPU-[^\"]*", cards[0]["uuid"], block))
        for line in block.splitlines() if language == "sh" else ():
            if "notify test" in line:
                assert "curl failed" in sh(line, "alice", check=False).stdout
            elif not re.search("install|init|sudoedit|bench|selftest|--load|[.]py", line):
                sh(line.replace("NAME", "housemate"), "alice")
    assert json.loads(sh("rigctl status --json", "housemate"))["gpus"][0]["name"] == "top-left"
    config.write_text(before)
    sh("rigctl reload")


def fans_percent():
    states = Path("/var/lib/rigd/sim/cards").glob("GPU-*[0-9a-f].json")
    return {json.loads(path.read_text()).get("fan_percent") for path in states}


def test_a_stopped_killed_or_hung_daemon_gives_the_fans_back():
    config, drop_in = Path("/etc/rigd/rigd.toml"), Path("/etc/systemd/system/rigd.service.d/down.conf")
    before = config.read_text()
    config.write_text(before + FANS)
    drop_in.write_text("[Service]\nRestart=no\n")  # A new daemon would take them again at once.
    sh("systemctl daemon-reload; rigctl reload")
    for end in (
        "systemctl kill -s STOP --kill-whom=main rigd",
        "systemctl kill -s KILL rigd",
        "systemctl stop rigd",
    ):
        eventually(lambda: fans_percent() == {40})
        sh(end)
        eventually(lambda: fans_percent() == {None}, 25 if "STOP" in end else 120)
        sh("systemctl kill -s CONT rigd; systemctl start rigd")
    drop_in.unlink()
    config.write_text(before)
    sh("systemctl daemon-reload; rigctl reload")


def test_a_probe_runs_as_nobody_and_ends_when_it_is_told_to():
    fake = Path("/usr/local/bin/slow-python")
    fake.write_text("#!/bin/sh\necho $$ $(id -un) $(head -c 1) > /tmp/probe\nexec sleep 1000\n")
    fake.chmod(0o755)
    config = Path("/etc/rigd/rigd.toml")
    config.write_text(config.read_text().replace("[bench]", f'[bench]\npython = "{fake}"'))
    sh("rigctl reload")
    for end in (lambda: bench.send_signal(signal.SIGINT), lambda: sh("systemctl kill -s KILL rigd")):
        with subprocess.Popen(["/usr/local/bin/rigctl", "bench", "--gpus", "0"]) as bench:
            pid, *said = eventually(lambda: sh("cat /tmp/probe && rm /tmp/probe || true")).split()
            assert said == ["nobody", "{"]
            end()
            eventually(lambda pid=pid: not Path(f"/proc/{pid}").exists(), 20)


def test_two_users_and_a_stranger():
    assert "group rigd" in sh("rigctl status", "eve", check=False).stderr
    job = submit(
        f"echo $(id -un) $(id -Gn) $SECRET $(ulimit -l) $(ulimit -n); touch ~bob/made; {until('one')}",
        user="bob",
    )
    assert sorted(output(job).split()) == sorted(
        ["bob", "bob", "lab", "rigd", "hush-bob", "unlimited", "65536"]
    )
    eventually(Path("/home/bob/made").exists)  # So the job is outside the daemon's sandbox
    hers = submit("sleep 1000")
    for command in (f"logs {hers}", f"cancel {hers}", "power set 200", "gpu drain 0"):
        assert sh(f"rigctl {command}", "bob", check=False).returncode == 1
    assert sh(f"rigctl logs {job}", "alice", check=False).returncode == 1
    public = sh(f"systemctl show '{show(job)['unit']}'; cat /proc/*/cmdline; rigctl jobs --json", "alice")
    assert "rigd.runtime.supervisor" in public and "hush" not in public + journal()
    assert "was cancelled" in sh(f"rigctl cancel {job} {hers}", "alice")


def test_the_ports_in_use_are_seen_from_inside_the_sandbox():
    resource.setrlimit(resource.RLIMIT_NOFILE, (10_000, 10_000))
    with ExitStack() as stack:
        for port in range(20_002, 28_000):
            stack.enter_context(socket.create_server(("", port)))
        assert sorted(show(submit("true"))["ports"]) == [20_000, 20_001]


def test_a_job_can_open_its_own_cards_and_no_others():
    for name, minor in (*((f"nvidia{minor}", minor) for minor in range(4)), ("nvidiactl", 255)):
        os.mknod(f"/dev/{name}", stat.S_IFCHR, os.makedev(NVIDIA_MAJOR, minor))
        os.chmod(f"/dev/{name}", 0o666)
    minors = [card["minor"] for card in json.loads(sh("rigctl status --json"))["gpus"]]
    script = f"echo $CUDA_VISIBLE_DEVICES; {until('reloaded')}; cat /dev/nvidia*"
    job = submit(script, "--gpus 3,1 --card-ids index")
    sh("systemctl daemon-reload; touch /tmp/reloaded")
    sh(f"rigctl wait {job}", check=False)
    # No driver is behind the nodes, so one that may be opened says that there is no such device.
    visible, *errors = output(job).splitlines()
    allowed = {line.split(": ")[1] for line in errors if "not permitted" not in line}
    assert (visible, len(errors)) == ("1,0", 5)
    assert allowed == {f"/dev/nvidia{minors[3]}", f"/dev/nvidia{minors[1]}", "/dev/nvidiactl"}


def test_a_job_without_cards_can_open_none():
    job = submit("cat /dev/nvidia[0-3]", "--gpus none")
    sh(f"rigctl wait {job}", check=False)
    assert output(job).count("not permitted") == 4


def test_cards_keep_their_numbers_where_systemd_does_not_confine():
    drop_in = Path("/run/systemd/system/rigd-job-.service.d/lxc.conf")
    drop_in.parent.mkdir()
    drop_in.write_text("[Service]\nDevicePolicy=auto\nDeviceAllow=\n")  # An unprivileged LXC has that effect.
    sh("systemctl daemon-reload")
    try:
        assert output(submit("echo $CUDA_VISIBLE_DEVICES", "--gpus 3,1 --card-ids index")) == "3,1\n"
    finally:
        shutil.rmtree(drop_in.parent)
        sh("systemctl daemon-reload")


def test_logind_is_told_not_to_suspend_while_a_job_runs():
    def is_inhibited():
        return re.search(r"rigd .* sleep +Jobs are running +block", sh("systemd-inhibit --list --no-pager"))

    job = submit(until("awake"))
    eventually(is_inhibited)
    sh(f"touch /tmp/awake; rigctl wait {job}")
    eventually(lambda: not is_inhibited())


def card_uuids():
    return [card["uuid"] for card in json.loads(sh("rigctl status --json"))["gpus"]]


def test_rootless_podman_gets_the_jobs_cards_and_leaves_nothing_running():
    uuids = card_uuids()
    devices = [{"name": uuid, "containerEdits": {"env": [f"CARD{n}=yes"]}} for n, uuid in enumerate(uuids)]
    Path("/etc/cdi").mkdir()
    Path("/etc/cdi/nvidia.json").write_text(
        json.dumps({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices})
    )
    Path("/tmp/containers.conf").write_text('[engine]\ncgroup_manager = "cgroupfs"\nevents_logger = "file"\n')
    setting = "export HOME=/home/bob CONTAINERS_CONF=/tmp/containers.conf STORAGE_DRIVER=vfs;"
    sh("modprobe tun; chmod 666 /dev/net/tun")
    sh(f"{setting} tar -C /usr --create bin/busybox | podman import - busybox; podman system migrate", "bob")
    run = "podman run --rm --device nvidia.com/gpu=all busybox /bin/busybox"
    done = json.loads(sh(f"{setting} rigctl run --json --gpus 3,1 -- {run} env", "bob"))
    assert (set(re.findall(r"CARD\d", output(done["id"]))), done["reason"]) == ({"CARD1", "CARD3"}, None)
    job = json.loads(
        sh(f"{setting} rigctl run -d --json -- {run} sh -c 'echo up; busybox sleep 999'", "bob")
    )["id"]
    eventually(lambda: "up\n" in output(job))
    assert sh(f"rigctl cancel {job}") == f"job {job} was cancelled"
    assert sh(f"{setting} podman ps --quiet", "bob") == ""


def test_docker_gets_the_jobs_cards_and_install_spares_its_containers():
    """A stand-in for NVIDIA's hook notes the cards that Docker asks it for."""
    hook = Path("/usr/bin/nvidia-container-runtime-hook")
    hook.write_text(
        "#!/bin/sh\ngrep -o 'NVIDIA_VISIBLE_DEVICES=[^\"]*' config.json | tail -n 1 > /tmp/hooked\n"
    )
    hook.chmod(0o755)
    Path("/etc/docker/daemon.json").write_text('{"iptables": false, "bridge": "none"}')
    sh("systemctl start docker; tar -C /usr --create bin/busybox | docker import - busybox")
    uuids, start = card_uuids(), "docker --context default start --attach kept"
    run = "docker --context default run --name kept --gpus all -e NVIDIA_VISIBLE_DEVICES=all busybox"
    job = submit(f"{run} /bin/busybox sleep 999", "--gpus 3,1 --card-ids index", "root")
    assert (
        eventually(lambda: sh("cat /tmp/hooked || true")) == f"NVIDIA_VISIBLE_DEVICES={uuids[3]},{uuids[1]}"
    )
    container = eventually(lambda: sh("docker ps --quiet"))
    pid = int(sh("docker inspect --format '{{.State.Pid}}' kept"))
    attach = f"h = Hardware('{SIM}'); h.attach(h.boards[3], {pid}, 2000)"
    sh(f'/opt/rigd/bin/python -c "from rigd.sim.hardware import Hardware; {attach}"')
    eventually(lambda: re.search(f"docker {container} .* sleep 999", sh("rigctl ps")))
    assert re.search(rf"docker {container} .* \[busybox\]", sh("rigctl ps", "bob"))
    assert json.loads(sh("rigctl report --json", "bob"))["recorded_s"] > 60
    reloads = journal().count("Reloading.")
    assert (install().returncode, journal().count("Reloading.")) == (0, reloads)
    Path("/etc/systemd/system/rigd.socket").write_text("# an earlier version\n")
    assert "uses a card: kept" in install().stdout and journal().count("Reloading.") == reloads + 1
    sh(f"rigctl cancel {job}")
    refused = sh(f"rigctl run --gpus 0, -- {start}", check=False)
    assert (refused.returncode, "keeps the cards" in refused.stdout, sh("docker ps --quiet")) == (
        125,
        True,
        "",
    )
    job = submit(start, "--gpus 1,3", "root")
    eventually(lambda: sh("docker ps --quiet"))
    sh(f"rigctl cancel {job}")
    assert sh("docker ps --quiet") == ""
    sh("systemctl stop docker.socket docker containerd")


def test_a_probe_is_confined_as_a_job_is_and_gets_no_pipe_of_the_daemons():
    Path("/usr/local/bin/slow-python").write_text(
        "#!/bin/sh\n(readlink /proc/$$/fd/0; cat /dev/nvidia[0-9]) > /tmp/opened 2>&1\n"
        "echo no torch; exit 3\n"
    )
    result = sh("rigctl bench --gpus 1,", check=False)
    assert "exited with code 3: no torch" in result.stdout + result.stderr
    given, *errors = Path("/tmp/opened").read_text().splitlines()
    minor = json.loads(sh("rigctl status --json"))["gpus"][1]["minor"]
    assert [line.split(": ")[1] for line in errors if "not permitted" not in line] == [f"/dev/nvidia{minor}"]
    assert (given.startswith("/run/rigd-children/"), os.listdir("/run/rigd-children")) == (True, [])


def test_jobs_run_on_through_a_restart_a_kill_and_an_upgrade():
    ending, lasting = (
        submit(f"echo $$; {until('two')}; exit 42"),
        submit(f"echo $$; {until('three')}; echo done"),
    )
    queued = submit("echo once", "--gpus all")
    pid = int(output(lasting))
    follower = subprocess.Popen(
        ["/usr/local/bin/rigctl", "logs", "-f", str(lasting)], stdout=subprocess.PIPE, text=True
    )
    assert follower.stdout.readline() == f"{pid}\n"
    sh("systemctl restart rigd")
    os.kill(int(unit("rigd", "MainPID")), signal.SIGKILL)
    Path("/tmp/two").touch()
    assert sh(f"rigctl wait {ending}", check=False).returncode == 42

    (errors,) = VENV.glob("lib/*/site-packages/rigd/errors.py")
    errors.write_text(errors.read_text() + "# a later version\n")
    assert install().returncode == 0
    assert "a later version" in sh("cat /opt/rigd/lib/*/site-packages/rigd/errors.py")
    assert Path(f"/proc/{pid}").exists() and show(lasting)["state"] == "running"
    Path("/tmp/three").touch()
    assert (follower.communicate()[0], follower.returncode) == ("done\n", 0)
    sh(f"rigctl wait {lasting} {queued}")
    assert output(queued) == "once\n"


def test_a_shell_has_a_terminal_and_its_cards_alone_and_a_service_steps_aside_for_it():
    service = submit("sleep 999", "--service --preemptible --gpus all")
    keyboard, device = os.openpty()
    command = "setpriv --reuid bob --regid bob --init-groups setsid --ctty rigctl shell --gpus 2"
    env = {"PATH": "/usr/local/bin:/usr/bin", "SHELL": "/bin/sh"}
    shell = subprocess.Popen(command.split(), env=env, cwd="/tmp", stdin=device, stdout=device, stderr=device)
    os.write(keyboard, b"tty > /tmp/its-tty; cat /proc/self/cgroup > /tmp/its-group; sleep 999\n")
    eventually(Path("/tmp/its-group").exists)
    assert show(service + 1)["unit"] in eventually(Path("/tmp/its-group").read_text)
    assert sh(f"echo x > {Path('/tmp/its-tty').read_text()}", "alice", check=False).returncode
    assert "denied" in sh(f"ls /var/lib/rigd/jobs/{service + 1}/terminal", "alice", check=False).stderr
    sh("systemctl restart rigd")
    os.write(keyboard, b"\x03")
    time.sleep(2)
    os.write(keyboard, b"exit 9\n")
    assert shell.wait(120) == 9
    eventually(lambda: (show(service)["state"], show(service)["attempt"]) == ("running", 2))
    sh(f"systemctl stop {show(service)['unit']}")  # A shutdown does that.
    eventually(lambda: (show(service)["state"], show(service)["attempt"]) == ("running", 3))
    sh(f"rigctl cancel {service}")


def test_the_watchdog_replaces_a_daemon_that_hangs_and_no_other():
    job, before = submit(until("four")), unit("rigd", "MainPID")
    assert "Watchdog timeout" not in journal()
    os.kill(int(before), signal.SIGSTOP)
    eventually(lambda: unit("rigd", "MainPID") not in (before, "0"))
    assert "Watchdog timeout" in journal()
    sh(f"touch /tmp/four; rigctl wait {job}")


def test_nothing_outlives_a_cancel_or_a_supervisor():
    script = 'trap "" TERM; (env -i setsid sleep 1000 & echo $!); sleep 1000'
    cancelled, orphaned = submit(script), submit(script)
    pids = [int(output(job)) for job in (cancelled, orphaned)]
    os.kill(int(unit(show(orphaned)["unit"], "MainPID")), signal.SIGKILL)
    sh(f"rigctl cancel {cancelled}")
    assert sh(f"rigctl wait {orphaned}", check=False).returncode == 125
    assert [pid for pid in pids if Path(f"/proc/{pid}").exists()] == []
    eventually(lambda: sh("systemctl list-units --all --no-legend 'rigd-job-*'") == "")


def test_a_supervisor_that_was_stopped_does_not_hold_up_a_cancel():
    job = submit("echo up; sleep 1000")
    output(job)
    os.kill(int(unit(show(job)["unit"], "MainPID")), signal.SIGSTOP)
    assert sh(f"rigctl cancel {job}", "alice") == f"job {job} was cancelled"


def test_ctrl_c_reaches_a_script_behind_a_shell_and_a_rank_can_end_its_job():
    script = "import time\ntry: print('up'); time.sleep(1000)\nexcept KeyboardInterrupt: print('saved')\n"
    Path("/tmp/saves.py").write_text(script)
    job = submit("python3 /tmp/saves.py; echo went on")
    output(job)
    cancel = f"Client().call('POST', 'jobs/{job}/cancel', dict(ctrl_c=True))"
    sh(f'{VENV}/bin/python -c "from rigd.client import Client; {cancel}"', "alice")
    assert (sh(f"rigctl wait {job}", check=False).returncode, output(job)) == (130, "up\nsaved\n")
    Path("/tmp/refuses.py").write_text(
        "from rigd.runtime import job\njob.refuse(job.read_brief(), 'no', '')\n"
    )
    job = submit("python3 /tmp/refuses.py; echo went on")
    assert (sh(f"rigctl wait {job}", check=False).returncode, "went on" in output(job)) == (125, False)


def test_the_kernel_holds_a_job_to_its_memory_and_a_stop_leaves_time_for_a_checkpoint():
    job = submit(
        "cat /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/memory.max; exec tail /dev/zero", "--mem 100M"
    )
    result = sh(f"rigctl wait {job}", check=False)
    assert (result.returncode, "--mem of 100 MiB" in result.stdout, int(output(job))) == (
        137,
        True,
        100 * 2**20,
    )
    job = submit('trap "echo saved; exit" TERM; echo up; while :; do sleep 0.2; done')
    output(job)
    sh(f"systemctl stop {show(job)['unit']}")
    eventually(lambda: show(job)["state"] == "held")
    assert output(job) == "up\nsaved\n"


def test_a_kill_for_memory_behind_a_launcher_is_read_from_the_cgroup_and_from_the_kernel_log():
    # The supervisor's own watch over --mem must not come first.
    fills = "sleep 3; kill -STOP $PPID; (sleep 1; exec tail /dev/zero); kill -CONT $PPID; exit 1"
    result = sh(f"rigctl wait {submit(fills, '--mem 100M')}", check=False)
    assert "out of memory at its --mem of 100 MiB, and the kernel killed one of" in result.stdout
    kills = "from rigd.host.kernellog import *; log = KernelLog('/dev/kmsg', 'boot'); " + (
        "print([e.entry.oom_kill for _ in range(9) for e in log.read() if e.entry.oom_kill][-1])"
    )
    found = re.search(r"used_bytes=(\d+), shortage='limit'", sh(f'/opt/rigd/bin/python -c "{kills}"'))
    assert 60 * 2**20 < int(found[1]) < 100 * 2**20


def test_metrics_reach_a_tcp_address_although_the_service_has_no_network():
    with open("/etc/rigd/rigd.toml", "a") as file:
        file.write('\n[metrics]\nlisten = "127.0.0.1:9835"\n')
    sh("rigctl reload")
    assert "run `sudo rigctl install`" in sh("rigctl status")
    assert install().returncode == 0
    assert b"rigd_gpu_power_watts" in urllib.request.urlopen("http://127.0.0.1:9835/metrics").read()
    assert "[metrics]" not in sh("rigctl status")


def test_a_scrape_does_not_start_a_daemon_that_was_stopped():
    def scrape():
        with suppress(OSError):
            return urllib.request.urlopen("http://127.0.0.1:9835/metrics").read()

    sh("systemctl stop rigd")
    assert (scrape(), unit("rigd", "ActiveState")) == (None, "inactive")
    for command in ("start rigd", "restart rigd", "kill -s KILL rigd"):
        sh(f"systemctl {command}")
        eventually(scrape)


def limits_w():
    """Returns what the simulated cards hold, without asking the daemon."""
    states = Path("/var/lib/rigd/sim/cards").glob("GPU-*[0-9a-f].json")
    return [json.loads(path.read_text())["limit_w"] for path in states]


def boot_after(damage):
    """Makes the cards forget their limits, does the damage, and has systemd start rigd as at a boot."""
    sh("systemctl stop rigd.socket rigd-metrics.socket rigd.service")
    cycle = "from rigd.sim.hardware import Hardware; Hardware('/var/lib/rigd/sim').power_cycle()"
    sh(f'{VENV}/bin/python -c "{cycle}"')
    assert limits_w() == [350] * 4
    damage()
    sh("systemctl start rigd.socket rigd-metrics.socket rigd.service")


def failures():
    findings = json.loads(sh("rigctl health --json", check=False).stdout)["findings"]
    return [finding["check"] for finding in findings if finding["severity"] == "fail"]


def test_a_boot_with_a_broken_configuration_has_its_caps():
    config = Path("/etc/rigd/rigd.toml")
    good = config.read_text()
    sh("rigctl power set 220")
    boot_after(lambda: config.write_text(good.replace("limit = 240", "limt = 240")))
    assert (limits_w(), unit("rigd", "ActiveState"), failures()) == ([220] * 4, "active", ["config"])
    job = submit("true")
    assert show(job)["state"] == "queued"
    config.write_text(good)
    sh(f"rigctl wait {job}")
    assert (failures(), unit("rigd", "NRestarts")) == ([], "0")


def test_a_boot_on_a_full_disk_has_its_caps():
    fill = "rm -r /var/lib/rigd/lib; for _ in 1 2; do cat /dev/zero >> /filler; sync; done"
    try:
        boot_after(lambda: sh(fill, check=False))
        assert (limits_w(), failures()) == ([220] * 4, ["state"])
    finally:
        Path("/filler").unlink()
    eventually(lambda: not failures())
    sh(f"rigctl wait {submit('true')}; systemctl restart rigd")


def test_uninstall_keeps_the_data_and_running_jobs():
    job = submit(f"{until('five')}; exit 5")
    shutil.move("/etc/systemd/system/rigd.service.d", "/root/drop-in")
    with open("/etc/rigd/rigd.toml", "a") as config:
        config.write(FANS)
    sh("rigctl reload")
    assert fans_percent() == {40}
    sh("rigctl uninstall")
    assert fans_percent() == {None}
    assert sh("ls -d /opt/rigd /usr/local/bin/rigctl /run/rigd/* /etc/systemd/system/*/rigd* || true") == ""
    assert (unit("rigd", "LoadState"), unit("rigd", "MainPID")) == ("not-found", "0")
    Path("/tmp/five").touch()
    shutil.move("/root/drop-in", "/etc/systemd/system/rigd.service.d")
    assert install().returncode == 0
    assert sh(f"rigctl wait {job}", check=False).returncode == 5
    assert "limit = 240" in Path("/etc/rigd/rigd.toml").read_text()
    assert "Traceback" not in journal()
