"""A job's step, total, loss and time left, and a run that goes NaN."""

import io
import json
import math
import re

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm

from rigd.runtime.unedited.progress import bars, loss
from rigd.runtime.unedited.progress.history import MOST_POINTS, History
from support.harness import EXAMPLE, SCRIPTS, eventually, pair_toml, run

preload = pytest.mark.preload
pytestmark = preload("torch")

LOSSES = (SCRIPTS / "losses.py", "--gpus", 2)
TROUBLED = (SCRIPTS / "troubled.py", "--gpus", 2)


@pytest.mark.parametrize(
    ("prepare", "passes"),
    [
        (lambda each: each, 1),
        (lambda each: each, 4),
        (lambda each: each / 4, 4),
        (lambda each: 0.25 * each, 4),
        (lambda each: each.clone().div_(4), 4),
        (lambda each: each / 4, 3),  # the short last step of an epoch
        (lambda each: each * torch.tensor(0.25), 4),
        (lambda each: (each * 100) / torch.tensor(400), 4),  # a sum over tokens, and the step's tokens
        (lambda each: each / 4 * torch.tensor(65536.0), 4),
        (lambda each: torch.tensor(3.0) * each / 4, 4),
        (lambda each: each * torch.tensor(0.5), 1),  # a scale that has backed off
        (lambda each: each / 4 * 1024, 4),
        (lambda each: each.bfloat16()[None] / 4, 4),
    ],
)
def test_the_loss_is_corrected_for_accumulation_and_scaling(prepare, passes):
    values = [torch.tensor(float(value), requires_grad=True) + 0 for value in (2, 4, 9, 1)[:passes]]
    calls = [loss.read(prepare(value)) for value in values]
    mean = sum(value.item() for value in values) / passes
    assert loss.of_step(calls, 4 if passes > 1 else 1, are_shares=False) == pytest.approx(mean)


def test_a_weight_that_belongs_to_the_loss_stays_and_reading_runs_no_checkpoint_again():
    start, runs = torch.tensor(2.0, requires_grad=True), []
    assert loss.of_step([loss.read(start * 10)], 1, False) == 20
    assert loss.of_step([loss.read(start * (start + 1))], 1, False) == 6
    inner = checkpoint(lambda value: runs.append(1) or value * torch.tensor(3.0), start, use_reentrant=False)
    assert (loss.of_step([loss.read(inner)], 1, False), len(runs)) == (6, 1)


READS_WITHOUT_WAITING = """
import math, sys, torch
from rigd.runtime.unedited.progress import loss
device = torch.device(sys.argv[1], 0) if sys.argv[1] == "cuda" else torch.device("cpu")
weights = torch.tensor([2.0, math.nan], device=device, requires_grad=True)
scaled = weights[0] / 4 * torch.tensor(8.0, device=device)
if device.type == "cuda":
    torch.cuda.set_sync_debug_mode("error")
call, largest = loss.read(scaled), loss.fetch_largest_weight([weights], device)
if device.type == "cuda":
    torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
print(loss.of_step([call] * 4, 4, False), float(largest))
"""


def test_the_loss_and_the_weights_are_read_without_waiting_for_the_card(device):
    done = run("python", "-c", READS_WITHOUT_WAITING, device)
    assert done.stdout == "2.0 nan\n", done.stderr


def follow(loop):
    """Returns the step and the total after each step of a loop that yields at each."""
    watch, seen = bars.BarWatch(), []
    for step, _ in enumerate(loop(), 1):
        earlier, total = watch.observe(step, bars.open_bars())
        seen.append((earlier + step, total))
    return seen


def bar(count, **options):
    return tqdm(
        range(count) if isinstance(count, int) else count, file=io.StringIO(), mininterval=0, **options
    )


def by_samples():
    with bar(None, total=640) as shown:
        for _ in range(20):
            shown.update(32)
            yield


def beside_a_download():
    with bar(None, total=1000, unit="B") as download:
        for _ in bar(20):
            download.update(7)
            yield


@pytest.mark.parametrize(
    ("loop", "early", "last"),
    [
        (lambda: bar(20), (3, 20), (20, 20)),
        (lambda: (each for each in bar(80) if each % 4 == 3), (3, 20), (20, 20)),
        (by_samples, (3, 20), (20, 20)),
        (beside_a_download, (3, 20), (20, 20)),
        (lambda: (each for _ in bar(4) for each in bar(5)), (3, 20), (20, 20)),
        (lambda: (each for _ in bar(4) for each in range(5)), (3, None), (20, 20)),
        (lambda: bar(range(10, 30), initial=10, total=30), (13, 30), (30, 30)),
        (lambda: (each for n in range(4) for each in bar(5, desc=f"Epoch {n + 1}/4")), (3, 20), (20, 20)),
        (lambda: (each for n in range(4) for each in bar(5, desc=f"epoch {n} of 4")), (3, 20), (20, 20)),
        (lambda: (each for n in range(4) for each in bar(5, desc=f"Epoch {n}")), (3, None), (20, None)),
        (lambda: (each for _ in range(4) for each in bar(5)), (3, 5), (20, None)),
        (lambda: bar(iter(range(20))), (3, None), (20, None)),
    ],
)
def test_a_bar_gives_the_total_in_steps_whatever_it_counts(loop, early, last):
    seen = follow(loop)
    assert (seen[2], seen[-1]) == (early, last)


def test_the_history_stays_small_and_times_the_later_half():
    history = History()
    for step in range(1, 100_001):
        history.add(step, step if step < 1000 else 2 * step, math.nan if step == 50_000 else 1 / step)
    curve = history.curve
    assert MOST_POINTS / 2 <= len(curve) <= MOST_POINTS and curve[-1][0] == 100_000
    assert history.step_s == 2 and [each for _, each in curve].count(None) == 1


@pytest.mark.parametrize(
    ("style", "options"), [("divided", ()), ("undivided", ("--accum", 2)), ("scaled", ())]
)
def test_an_unedited_script_has_its_true_loss_and_its_total(rig, style, options):
    done = rig.ctl("run", *LOSSES, *options, "--", style)
    true_loss, scale = map(float, re.search(r"true loss (\S+) at scale (\S+)", done.stdout).groups())
    progress = rig.job(1)["progress"]
    assert (progress["step"], progress["total"], progress["eta_s"]) == (12, 12, None)
    assert progress["loss"] == pytest.approx(true_loss, rel=1e-5)
    assert (scale < 2**127 and scale != 1) == (
        style == "scaled"
    )  # It has skipped steps, and has not gone NaN.
    assert (progress["nan_step"], rig.events("nan"), "NaN" in done.stdout + done.stderr) == (None, [], False)


def test_progress_shows_while_a_job_runs_and_gives_the_next_its_start(rig):
    running = rig.json("run", "-d", *LOSSES, "--", "divided", 1)["id"]
    waiting, behind = rig.submit("true", "all"), rig.submit("true", "all")
    start_unix_s = eventually(lambda: rig.job(waiting)["expected_start_unix_s"])
    listing, shown, metrics = (
        rig.ctl("jobs").stdout,
        rig.ctl("show", running).stdout,
        b"".join(rig.client.stream("metrics")),
    )
    assert re.search(r"STEP +LOSS +LEFT", listing) and re.search(r" \d+/12 +\d\.\d{3} +\d s", listing)
    assert listing.count("expected to start") == 1 and rig.job(behind)["expected_start_unix_s"] is None
    assert re.search(
        r"Step: +\d+ of 12, going by its progress bar\nLoss: .*backward.*\nTime left: about", shown
    )
    for name in (b"progress_steps", b"progress_total_steps", b"loss", b"eta_seconds"):
        assert b"rigd_job_%s{" % name in metrics
    assert rig.ended(waiting)["started_unix_s"] == pytest.approx(start_unix_s, abs=6)
    points = rig.client.call("GET", f"jobs/{running}/loss")["points"]
    assert [step for step, _ in points] == list(range(1, 13)) and min(each for _, each in points) >= 5


def test_a_sweep_lists_each_jobs_last_loss_and_a_plain_command_has_no_progress(rig):
    rig.ended(rig.submit("true"))
    assert set(rig.job(1)["progress"].values()) == {None} and "LOSS" not in rig.ctl("jobs").stdout
    source = LOSSES[0].read_text().replace("+ 5", "+ float(sys.argv[1])")
    done = rig.ctl("run", rig.write("train.py", source), "--sweep", "floor=100,900", "--", "{floor}")
    assert re.fullmatch(
        r"job 2 succeeded \(last loss 10\d\.\d\)\njob 3 succeeded \(last loss 90\d\.\d\)\n", done.stdout
    )
    assert re.search(r"floor=900.* 12/12 +90\d\.\d", rig.ctl("jobs").stdout)


@pytest.mark.slow
@pytest.mark.xdist_group("frameworks")
@pytest.mark.parametrize(
    ("framework", "source"),
    [
        pytest.param("accelerate", None, marks=preload("accelerate")),
        pytest.param("transformers", "Trainer", marks=preload("transformers")),
        pytest.param("lightning", "Lightning", marks=preload("lightning")),
    ],
)
def test_a_framework_gives_its_total_and_its_accumulation_is_undone(rig, framework, source):
    source_code = (SCRIPTS / "framework.py").read_text().replace(".square().mean()}", ".mean() * 0 + 7}")
    # Twelve batches a rank make two steps of five, and a short one.
    done = rig.ctl("run", rig.write("train.py", source_code), "--gpus", 2, "--", framework, 5, "out.pt")
    progress = rig.job(1)["progress"]
    assert (progress["step"], progress["total"], progress["total_source"]) == (3, source and 3, source), (
        done.stdout
    )
    assert [each for _, each in rig.client.call("GET", "jobs/1/loss")["points"]] == pytest.approx([7] * 3)


TOKENS = """
    import torch, transformers
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    texts = torch.randint(64, (32, 8))
    data = [{"input_ids": ids, "labels": ids.masked_fill(ids < n, -100)} for n, ids in enumerate(texts)]
    settings = transformers.TrainingArguments(
        "out", use_cpu=True, per_device_train_batch_size=2, gradient_accumulation_steps=2, num_train_epochs=1,
        logging_steps=1, report_to=[], ddp_backend="gloo", save_strategy="no", disable_tqdm=True,
    )
    trainer = transformers.Trainer(transformers.LlamaForCausalLM(config), settings, train_dataset=data)
    trainer.train()
    print("logged", trainer.state.log_history[-2]["loss"])
"""


@pytest.mark.slow
@pytest.mark.xdist_group("frameworks")
@preload("transformers")
def test_a_language_models_loss_is_the_one_that_trainer_logs(rig):
    done = rig.ctl("run", rig.write("train.py", TOKENS), "--gpus", 2)
    assert done.returncode == 0, done.stdout
    logged = float(re.search(r"logged (\S+)", done.stdout)[1])
    assert rig.job(1)["progress"]["loss"] == pytest.approx(logged, rel=1e-3)


LOOP = """
    import sys, torch, rigd.train
    model = torch.nn.Linear(4, 1)
    loop = rigd.train.Loop(model, lambda batch: model(batch).square().mean(), accum=2, **eval(sys.argv[1]))
    optimizer, batches = torch.optim.SGD(model.parameters(), 0.1), list(torch.ones(10, 2, 4))
    for epoch in range(3):
        for step in loop.steps(batches):
            optimizer.step()
            if step.number == int(sys.argv[2]):
                sys.exit(print("loss", step.loss))
"""


@pytest.mark.parametrize(
    ("given", "last_step", "total", "source"),
    [("{'epochs': 3}", 4, 9, "rigd.train"), ("{}", 2, 3, "epoch"), ("{}", 4, None, None)],
)
def test_rigd_train_gives_its_own_step_loss_and_total(rig, given, last_step, total, source):
    done = rig.ctl("run", rig.write("train.py", LOOP), "--gpus", 2, "--", given, last_step)
    progress = rig.job(1)["progress"]
    assert (progress["step"], progress["total"], progress["total_source"]) == (last_step, total, source)
    assert progress["loss"] == pytest.approx(float(re.search(r"loss (\S+)", done.stdout)[1]))


@pytest.mark.slow
def test_the_example_goes_on_counting_after_a_resume(rig):
    for steps in (4, 6):
        assert rig.ctl("run", EXAMPLE, "--", "--steps", steps, "--checkpoint", "saved.pt").returncode == 0
    assert [step for step, _ in rig.client.call("GET", "jobs/2/loss")["points"]] == [5, 6]
    assert rig.job(2)["progress"]["total"] == 6


@pytest.mark.parametrize(
    ("options", "step"),
    # Under --accum 2 the bad batch reaches the weights with step 14.
    [((), 13), (("--fast", "--compress", "int4"), 13), (("--accum", 2), 15)],
)
def test_a_run_that_goes_nan_is_reported_with_its_step_and_runs_on(start, folder, options, step):
    folder.chmod(0o777)
    rig = start(config=f'[[notify]]\ncommand = ["sh", "-c", "cat >> {folder}/alerts"]')
    done = rig.ctl("run", *TROUBLED, *options, "--", "nan")
    assert (done.returncode, done.stdout.count("finished")) == (0, 2), done.stdout
    assert f"NaN or infinite since step {step}" in done.stdout and f"became NaN at step {step}" in done.stderr
    assert (rig.job(1)["progress"]["nan_step"], rig.job(1)["progress"]["loss"]) == (step, None)
    assert re.search(r"30/\? +NaN", rig.ctl("jobs").stdout) and len(rig.events("nan")) == 1
    alert = json.loads(eventually(lambda: (folder / "alerts").exists() and (folder / "alerts").read_text()))
    assert (alert["kind"], alert["job_id"]) == ("nan", 1) and f"step {step}" in alert["message"]


GROWS = """
    import sys, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2**15, 1, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(160):
        model((torch.nan if step == int(sys.argv[1]) else 1) + 30 * torch.randn(2**15)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.barrier()
"""


@pytest.mark.slow
def test_accum_auto_does_not_adapt_to_nan_weights(start):
    rig = start(pair_toml("gen3 x1"))
    source = rig.write("train.py", GROWS)
    sound, broken = (rig.json("run", source, "--gpus", 2, "--accum", "auto", "--", step) for step in (-1, 20))
    assert (sound["plan"]["accum"] > 1, broken["plan"]["accum"], broken["progress"]["nan_step"]) == (
        True,
        1,
        21,
    )
