"""The order of the queue, and what a job can ask of it."""

import json
import socket

import pytest

from support.harness import assert_refused, cards_toml, eventually, until

pytestmark = pytest.mark.virtual

NONE = ("--launcher", "none")
GIB = 2**30


def test_priorities_holds_and_dependencies_decide_the_order(start):
    rig = start(cards_toml(1))
    first = rig.submit(until("go"))

    def submit(name, *options):
        return rig.shell(f"echo {name} >> order", 1, "--name", name, *options)

    plain, held, low, urgent, raised = (
        submit("plain"),
        submit("held", "--priority", 9),
        submit("low", "--priority", -1),
        submit("urgent", "--priority", 5),
        submit("raised"),
    )
    follower = submit("follower", "--after", f"{first},{low}", "--priority", 100)
    assert rig.json("hold", held)["state"] == "held"
    assert rig.json("priority", raised, 3)["priority"] == 3
    assert_refused(rig.ctl("hold", first), 1, "not waiting", "cancel")
    assert_refused(rig.ctl("retry", plain), 1, "queued already")
    rig.stop(kill=True)
    rig.start()
    assert rig.job(follower)["reason"] == f"waiting for jobs {first},{low} to succeed"
    table = rig.ctl("jobs").stdout
    assert "PRIORITY" in table and f"held by {rig.job(urgent)['user']}; `rigctl release {held}`" in table
    rig.write("go", "")
    assert rig.ended(follower)["state"] == "succeeded"
    assert rig.ctl("release", held).returncode == rig.ctl("wait", f"{first}-{follower}").returncode == 0
    assert (rig.folder / "order").read_text().split() == [
        "urgent",
        "raised",
        "plain",
        "low",
        "follower",
        "held",
    ]


@pytest.mark.real
def test_a_failure_cancels_what_follows_it_and_a_retry_brings_all_back(rig):
    first = rig.submit(f"{until('go')}; echo run $RIGD_ATTEMPT; test -e mended")
    second = rig.submit("true", after=[first])
    third = rig.submit("true", after=[second])
    rig.write("go", "")
    result = rig.ctl("wait", third)
    assert (result.returncode, result.stdout) == (
        130,
        f"job {third} was cancelled: job {second}, which it was to follow, did not succeed\n",
    )
    assert_refused(rig.ctl("run", "--after", first, *NONE, "--", "true"), 2, "did not succeed", "retry")
    assert_refused(rig.ctl("run", "--after", 99, *NONE, "--", "true"), 2, "no job 99")
    rig.write("mended", "")
    assert [job["attempt"] for job in rig.json("retry", f"{first}-{third}")["jobs"]] == [2, 1, 1]
    assert rig.ended(third)["state"] == "succeeded"
    assert [rig.ctl("logs", first, "--attempt", n).stdout for n in (1, 2)] == ["run 1\n", "run 2\n"]
    assert "Attempt 1: the command exited with code 1." in rig.ctl("show", first).stdout


def test_a_short_job_fills_the_gap_before_a_large_one_and_no_other_does(rig):
    running = rig.shell(until("go"), 1, "--time-limit", "2h")
    everything = rig.submit("true", "all")
    endless, too_long = rig.submit("true"), rig.submit("true", time_limit_s=3 * 3600)
    short = rig.ctl("run", "--time-limit", "1h30m", *NONE, "--", "true")
    assert (short.returncode, f"It goes ahead of job {everything}" in short.stderr) == (0, True)
    assert rig.states() == ["running", "queued", "queued", "queued", "succeeded"]
    rig.release("go", running)
    started = [rig.ended(job)["started_unix_s"] for job in (everything, endless, too_long)]
    assert started == sorted(started)


@pytest.mark.real
def test_a_time_limit_holds_without_the_daemon_and_leaves_time_for_a_checkpoint(rig):
    script = "trap 'echo saved; exit 0' TERM; while :; do sleep 0.05; done"
    job = rig.shell(script, 1, "--time-limit", "1s", "--retries", 1)
    rig.stop(kill=True)
    eventually((rig.state / "jobs/1/outcome.json").exists)
    result = rig.start().ctl("wait", job)
    assert (result.returncode, result.stdout) == (
        124,
        "job 1 timed out: it reached its --time-limit of 1.00 s\n",
    )
    assert (rig.job(job)["state"], rig.output(job)) == ("timed_out", "saved\n")
    assert rig.json("retry", job, "--time-limit", "1d")["time_limit_s"] == 86_400


@pytest.mark.real
def test_an_attached_run_follows_its_retries(rig):
    result = rig.ctl(
        "run", "--retries", 5, *NONE, "--", "sh", "-c", "printf try$RIGD_ATTEMPT; [ $RIGD_ATTEMPT = 3 ]"
    )
    assert (result.returncode, result.stdout) == (0, "try1\ntry2\ntry3")
    assert "exited with code 1. Attempt 3 follows." in result.stderr
    assert rig.ctl("run", "--retries", 1, *NONE, "--", "sh", "-c", "exit 9").returncode == 9
    assert [(job["attempt"], job["retries_left"]) for job in rig.json("jobs")["jobs"]] == [(3, 3), (2, 0)]


@pytest.mark.real
def test_a_retry_avoids_a_quarantined_card_and_keeps_its_batch_or_says_that_it_cannot(rig):
    def fail_a_card_under(job, index):
        eventually(lambda: rig.output(job).endswith("up\n"))
        rig.sim("xid", index, 120)
        rig.sim("xid", index, 62)
        return rig.ended(job)

    script = "echo {world_size} {accum} up; [ $RIGD_ATTEMPT = 2 ] || sleep 100"
    job = fail_a_card_under(rig.shell(script, "all", "--retries", 1, "--accum", 2, "--micro-batch", 8), 1)
    assert (job["state"], len(job["gpus"]), job["plan"]["global_batch"]) == ("succeeded", 2, 64)
    assert 1 not in job["gpu_indices"]
    assert rig.output(1).endswith("2 4 up\n") and "keeps its global batch on 2 of its 4 cards" in rig.output(
        1
    )

    plain = "echo up; [ $RIGD_ATTEMPT = 2 ] || sleep 100"
    assert fail_a_card_under(rig.submit(plain, "0,2", retries=1), 2)["gpu_indices"] == [0, 3]
    job = fail_a_card_under(rig.submit(plain, "all", retries=1), 3)
    assert (job["state"], job["exit_code"], job["attempt"]) == ("failed", 125, 1)
    assert "not retried, as it cannot keep its global batch without 2 cards" in job["reason"]
    assert_refused(rig.ctl("retry", 3), 1, "card 3", "quarantined", "--gpus all")
    assert rig.json("retry", 3, "--gpus", "all")["gpu_indices"] == [0]


def test_a_sweep_is_a_job_for_each_combination(rig):
    command = ["--", "sh", "-c", 'echo "$0 $1"; [ $1 != 2 ]', "{model}", "{seed}"]
    result = rig.ctl("run", *NONE, "--sweep", 'model=$(a),"b,{seed}"', "--sweep", "seed=1,2", *command)
    assert (result.returncode, len(result.stdout.splitlines())) == (1, 4)
    assert [rig.output(job) for job in range(1, 5)] == [
        "$(a) 1\n",
        "$(a) 2\n",
        "b,{seed} 1\n",
        "b,{seed} 2\n",
    ]
    assert rig.job(2)["name"] == "sh model=$(a) seed=2"
    held = ["run", "-d", "--hold", "--name", "try-{x}", *NONE, "--sweep", "x=1,2", "--", "echo"]
    assert rig.ctl(*held, "{x}").stdout == "5\n6\n"
    assert [job["name"] for job in rig.json("cancel", "5-6")["jobs"]] == ["try-1", "try-2"]
    assert_refused(rig.ctl(*held), 2, "no {x}")
    many = ",".join(map(str, range(40)))
    assert_refused(
        rig.ctl("run", *NONE, f"--sweep=x={many}", f"--sweep=y={many}", "--", "echo", "{x}{y}"), 2, "1,000"
    )
    assert len(rig.states()) == 6


def test_what_can_never_fit_is_refused_and_large_cards_are_chosen(start):
    rig = start("mixed7", "[jobs]\nmemory_gib = 10")
    sizes = rig.column("memory_total_bytes")
    large = [index for index, size in enumerate(sizes) if size > 23 * GIB]
    small = sizes.index(min(sizes))
    for options, words in {
        "--min-vram 48G": ["no card is large enough", "24 GiB"],
        f"--min-vram 24G --gpus {len(large) + 1}": [f"{len(large)} can take this job"],
        f"--min-vram 24G --gpus {small},": [f"card {small}", "--min-vram"],
        "--share 30G": ["no card is large enough"],
        "--share 6": ["6G"],
        "--share 10M": ["1 GiB or more"],
        "--share 6G --power 200": ["Leave out --share"],
        "--mem 11G": ["never start", "10 GiB"],
        "--time-limit soon": ["30m"],
        "--priority 5000": ["1000"],
    }.items():
        assert_refused(rig.ctl("run", *options.split(), *NONE, "--", "true"), 2, *words)
    assert rig.states() == []
    job = rig.json("run", "--gpus", "all", "--min-vram", "24G", *NONE, "--", "true")
    assert job["gpu_indices"] == large
    assert "and --min-vram asks for 24 GiB" in job["notes"][0]


@pytest.mark.real
def test_host_memory_is_reserved_and_enforced(start):
    rig = start(config="[jobs]\nmemory_gib = 10")
    first, second = rig.shell(until("go"), 1, "--mem", "6G"), rig.shell("true", 1, "--mem", "6G")
    small, unsaid = rig.submit("true", memory_bytes=GIB), rig.submit("true")
    assert rig.job(second)["reason"] == f"waiting for 6 GiB of host memory, behind job {first}"
    assert (rig.ended(unsaid)["state"], rig.job(small)["state"]) == ("succeeded", "queued")
    rig.release("go", first)
    forks = "import os, time; held = b'x' * 80 * 2**20; os.fork(); os.fork(); time.sleep({})"
    greedy = rig.json("run", "-d", "--mem", "64M", *NONE, "--", "python", "-c", forks.format(100))["id"]
    assert rig.ctl("run", "--mem", "160M", *NONE, "--", "python", "-c", forks.format(1.5)).returncode == 0
    job = rig.ended(greedy)
    assert (job["exit_code"], job["reason"]) == (137, "killed for using more than its --mem of 64 MiB")


def test_sharing_goes_by_reservation_and_does_not_starve_a_whole_card_job(start):
    rig = start(cards_toml(2))
    jobs = [rig.shell(until(f"go{n}"), 1, "--share", "10G") for n in range(3)]
    assert rig.column("job_ids") == [jobs[:2], jobs[2:]]
    assert rig.column("reserved_bytes") == [20 * GIB, 10 * GIB]
    assert "shared with job 1" in rig.job(2)["notes"][0]
    assert rig.ctl("status").stdout.splitlines()[2].endswith("1-2")
    whole, late = rig.submit("true"), rig.submit("true", share_bytes=2 * GIB)
    assert rig.job(late)["reason"] == "waiting for 2 GiB on 1 card, behind jobs 1-4"
    eventually(lambda: (rig.job(2)["energy_j"] or 0) > 20)
    rig.release("go2", jobs[2])
    assert rig.ended(whole)["gpu_indices"] == [1]
    assert rig.job(3)["energy_j"] > 1.5 * rig.job(2)["energy_j"] - 25  # which pays for half of its card
    rig.sim("xid", 0, 62)
    assert [rig.ended(job)["exit_code"] for job in jobs[:2]] == [125, 125]


@pytest.mark.real
def test_mps_is_used_by_jobs_that_share_and_by_no_other(start, folder):
    rig = start(cards_toml(1), f'[jobs]\nmps_folder = "{folder}"')
    show = 'echo "$CUDA_MPS_PIPE_DIRECTORY $CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"'

    def seen(**fields):
        return rig.output(rig.ended(rig.submit(show, **fields))["id"]).splitlines()

    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as control:
        control.bind(str(folder / "control"))
        control.listen()
        assert seen(share_bytes=6 * GIB) == [
            "rigd (simulated): It shares through NVIDIA MPS.",
            f"{folder} 0=6144M",
        ]
        assert seen()[0].endswith("/no-mps ")
    assert seen(share_bytes=6 * GIB) == [" "]  # its socket is still there, and dead


@pytest.mark.real
@pytest.mark.preload("torch")
def test_torch_is_held_to_its_share_and_its_rendezvous_to_loopback(rig):
    rig.write(
        "look.py",
        """
        import contextlib, json, os, types, psutil, torch, torch.distributed as dist

        dist.init_process_group("gloo")
        dist.all_reduce(torch.ones(1))
        listening = [each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"]
        # There is no card, so this does what torch does when CUDA starts.
        torch.cuda.device_count = lambda: 2
        torch.cuda.device = contextlib.nullcontext
        torch.cuda.get_device_properties = lambda device: types.SimpleNamespace(total_memory=24 * 2**30)
        torch.cuda.set_per_process_memory_fraction = lambda *given: limits.append(given)
        limits = []
        for call, _ in torch.cuda._queued_calls:
            call() if call.__module__.startswith("rigd") else None
        env = os.environ
        print(json.dumps([listening, limits, int(env["MASTER_PORT"]), env["CUDA_VISIBLE_DEVICES"]]))
        dist.barrier()
        dist.destroy_process_group()
        """,
    )
    assert rig.ctl("run", "look.py", "--gpus", "3,1", "--share", "6G", "--card-ids", "index").returncode == 0
    for rank in (1, 0):
        last_line = rig.ctl("logs", 1, "--rank", rank).stdout.splitlines()[-1]
        listening, limits, port, visible = json.loads(last_line)
        assert {address for address, _ in listening} == {"127.0.0.1"}
        assert (limits, visible) == ([[(6144 - 600) / 24576, rank]], "3,1")
    assert ["127.0.0.1", port] in listening


@pytest.mark.preload("torch")
@pytest.mark.real
def test_a_job_that_fills_its_share_is_told_of_it(rig):
    rig.write("full.py", "import torch\nraise torch.cuda.OutOfMemoryError('CUDA out of memory.')")
    shared, alone = (rig.ctl("run", "full.py", *flags).stderr for flags in (("--share", "2G"), ("--gpus", 1)))
    assert "code 1, and may need a larger --share than 2 GiB: torch.OutOfMemoryError" in shared
    assert "code 1: torch.OutOfMemoryError" in alone


def test_placement_says_what_it_passed_over_and_names_the_other_program(start, stranger):
    rig = start(cards_toml(4) + '[[card]]\nbus_id = "09:00.0"\nmodel = "RTX 4090"\nlink = "gen4 x4"\n')
    rig.occupy(0, stranger.pid)
    rig.sim("link", 1, "gen4 x1")
    eventually(lambda: rig.column("state")[0] == "foreign" and rig.column("wires")[1][-1]["width"] == 1)
    said = rig.ctl("run", "--gpus", 2, *NONE, "--", "true").stderr
    assert f"Avoided: card 0 (0000:01:00.0) is foreign: sleep (pid {stranger.pid}" in said
    assert "Placement: cards 2-3 of the 4 free, all of one model" in said
    assert "card 1 (0000:02:00.0) for a slower link; card 4 (0000:09:00.0) for being of another model" in said
