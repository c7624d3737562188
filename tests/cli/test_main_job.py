"""The example model, trained for real through the daemon."""

import re
import signal
import subprocess

import pytest
import torch

from support.harness import BIN, EXAMPLE, environment, eventually, pair_toml, run

pytestmark = pytest.mark.preload("torch")

SMALL = ("--width", 32, "--context", 32)


WIDE = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 512))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
torch.manual_seed(1 + dist.get_rank())
for _ in range(6):
    model(torch.randn(8, 256)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
print("weights", model.module.weight.double().sum().item())
dist.barrier()
"""


def losses(output):
    return [float(loss) for loss in re.findall(r"^step .* loss (\S+)$", output, re.MULTILINE)]


def test_the_demo_caps_trains_and_cleans_up(folder):
    result = run(BIN / "rigctl", "demo", cwd=folder, env=environment(TMPDIR=str(folder)))
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("240 W  held") == 4
    for line in (
        r"Cards: 4 x RTX 3090, limited to 240 W",
        r"Slowest link: Gen4 x4",
        r"Predicted: \d+% efficiency",
        r"--fast would reach the same loss about",
        r"With --fast it ran (?!0)\d\.\d x as fast",
        r"Measured over \d+ steps: \d+% efficiency \(predicted \d+%\)",
    ):
        assert re.search(r"^rigd \(simulated\): " + line, result.stdout, re.MULTILINE), line
    sized = r"k = (\d+), the smallest that reaches 75% efficiency \(k = 1 gives (\d+)%\)"
    accum, percent_at_one = map(int, re.search(sized, result.stdout).groups())
    assert accum > 1 and accum == pytest.approx(3 * (100 / percent_at_one - 1), rel=0.1, abs=1.2)
    assert f"Global batch: {4 * accum * 32:,} samples" in result.stdout
    assert losses(result.stdout)[-1] < 0.6 * losses(result.stdout)[0]
    assert [path.name for path in folder.iterdir() if not path.name.startswith("torchinductor")] == []


@pytest.mark.slow
def test_fast_without_compression_gains_from_the_host_buffer_and_plan_expects_it(start, folder):
    rig, script = start(pair_toml("gen3 x1")), folder / "wide.py"
    script.write_text(WIDE)
    bench = rig.json("bench")["allreduce"]
    assert bench["host_busbw_gb_per_s"] / bench["busbw_gb_per_s"] == pytest.approx(1.5, abs=0.11)
    assert "Through shared host memory: 0.7" in rig.ctl("bench", "--stored").stdout
    model, exact = (
        ("--gpus", 2, "--params", "350M", "--step-ms", 100, "--accum", "off"),
        ("--compress", "off"),
    )
    ways = (), exact, ("--compress", "bf16"), ("--fast", *exact)
    plain, alone, named, planned = (rig.json("plan", *model, *way) for way in ways)
    assert [plan["host_buffer"] for plan in (plain, alone, named, planned)] == [False, False, False, True]
    assert planned["compress"] is None and planned["step_s"] < plain["step_s"] / 1.3 < alone["step_s"]

    runs = [rig.ctl("run", script, "--gpus", 2, *way) for way in ((), ("--fast", *exact))]
    assert len({re.search(r"^weights .*", done.stdout, re.MULTILINE)[0] for done in runs}) == 1
    assert ["shared host memory" in done.stdout + done.stderr for done in runs] == [False, True]
    assert [(job["plan"]["compress"], job["plan"]["host_buffer"]) for job in rig.json("jobs")["jobs"]] == [
        (None, False),
        (None, True),
    ]
    assert "as fast as NCCL, measured by job 2" in rig.ctl("plan", script, "--gpus", 2, "--fast").stdout


def test_an_interrupted_demo_cleans_up(folder):
    command, env = [BIN / "rigctl", "demo"], environment(TMPDIR=str(folder))
    with subprocess.Popen(
        command, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as demo:
        next(line for line in demo.stdout if "job 1 started" in line)
        demo.send_signal(signal.SIGINT)
        assert "Traceback" not in demo.stdout.read()
    assert demo.returncode == 130
    assert list(folder.glob("rigd-demo-*")) == []


@pytest.mark.slow
def test_a_job_on_slower_links_chooses_a_larger_k_and_plan_learns_from_it(start):
    chosen = []
    for link in ("gen4 x16", "gen3 x1"):
        rig = start(pair_toml(link))
        job = (EXAMPLE, "--gpus", "all", "--max-accum", 1000, "--efficiency", 0.6, "--", *SMALL, "--steps", 1)
        assert rig.json("plan", *job)["busbw_source"] == "link_rates"
        plan = rig.json("run", *job)["plan"]
        chosen.append(plan["accum"])
        assert plan["global_batch"] == 2 * plan["accum"] * 32

        later = rig.json("plan", *job)
        assert (later["accum"], later["busbw_source"]) == (plan["accum"], "measured")
        assert "measured by job 1" in "".join(later["reasons"])
    assert chosen[1] > 2 * chosen[0]


@pytest.mark.slow
def test_two_jobs_train_side_by_side_on_different_cards(rig):
    job = ("-d", EXAMPLE, "--gpus", 2, "--accum", 2, "--", *SMALL, "--steps", 100_000)
    ids = [rig.json("run", *job)["id"] for _ in range(2)]
    eventually(lambda: all(len(losses(rig.output(job_id))) > 2 for job_id in ids), 120)
    eventually(lambda: all(rig.column("processes")))
    assert rig.column("job_id") == [1, 1, 2, 2]
    assert len({processes[0]["pid"] for processes in rig.column("processes")}) == 4

    # The cards of a job that has just ended are not taken for foreign.
    assert rig.json("cancel", ids[0])["state"] == "cancelled"
    assert rig.column("state") == ["idle", "idle", "busy", "busy"]
    done = len(losses(rig.output(ids[1])))
    eventually(lambda: len(losses(rig.output(ids[1]))) > done)


@pytest.mark.slow
def test_cancel_saves_a_checkpoint_and_the_resumed_run_keeps_its_batch(rig):
    script = ("--", *SMALL, "--checkpoint", "run.pt", "--steps")
    rig.json("run", "-d", EXAMPLE, "--gpus", 2, "--global-batch", 48, "--micro-batch", 8, *script, 100_000)
    eventually(lambda: len(losses(rig.output(1))) > 2, 120)
    rig.json("cancel", 1)
    assert rig.ctl("wait", 1).returncode == 130
    assert "Traceback" not in rig.output(1)
    saved = torch.load(rig.folder / "run.pt")["loop"]["step"]
    assert saved == len(losses(rig.output(1)))
    assert re.search(r"Measured over \d+ steps", rig.ctl("show", 1).stdout)

    result = rig.ctl("run", EXAMPLE, "--gpus", 1, "--micro-batch", 8, *script, saved + 2)
    assert f"resumed run.pt after step {saved}" in result.stdout
    assert "k = 6, to keep the checkpoint's global batch" in result.stdout
    assert len(losses(result.stdout)) == 2
    assert [rig.job(job)["plan"]["global_batch"] for job in (1, 2)] == [48, 48]


@pytest.mark.slow
def test_the_example_runs_alike_under_python_and_torchrun(folder):
    script = (EXAMPLE, *SMALL, "--steps", 5)
    alone = run("python", *script, cwd=folder, env=environment(RIGD_ACCUM="2"))
    pair = run(
        "torchrun", "--standalone", "--nproc-per-node=2", *script, cwd=folder, env=environment(RIGD_ACCUM="1")
    )
    assert (alone.returncode, pair.returncode) == (0, 0), alone.stderr + pair.stderr
    assert len(losses(alone.stdout)) == 5
    torch.testing.assert_close(losses(alone.stdout), losses(pair.stdout), atol=2e-3, rtol=0)
    assert "simulated" not in pair.stdout
