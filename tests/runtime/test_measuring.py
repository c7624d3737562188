"""{accum}: the measuring run leaves no trace, and the batch that is reported is the one that was counted."""

import json
import re

import pytest

from support.harness import pair_toml

pytestmark = pytest.mark.slow

AUTO = ("--gpus", 2, "--max-accum", 3, "--efficiency", 0.9999)
LOOP = """
    import os, sys, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    k, first, leads = int(sys.argv[1]), 0, dist.get_rank() == 0
    size = dist.get_world_size()
    def after(step): pass
{}
    for step in range(first, first + 6):
        for _ in range(k):
            (model(torch.randn(4, 8)).square().mean() / k).backward()
        optimizer.step()
        optimizer.zero_grad()
        after(step + 1)
    print(f"batch {{size * k * 4}}, from step {{first}} to {{model.module.weight.sum():.6f}}")
    dist.barrier()
    time.sleep(0.3)
"""
DIVIDES = """
    assert k % dist.get_world_size() == 0
    k //= dist.get_world_size()
"""
BUSY = """
    import logging, pathlib, shutil
    if os.path.exists("state.pt"):
        first, weights = torch.load("state.pt")
        model.load_state_dict(weights)
    dist.barrier()
    logging.basicConfig(filename="log", level=logging.INFO, format="%(message)s")
    def after(step):
        if leads:
            logging.info(f"step {step} with k = {k}, né")
            torch.save((step + 1, model.state_dict()), "state.tmp")
            os.replace("state.tmp", "state.pt")
    if leads:
        os.makedirs("runs/one")
        pathlib.Path("runs/one/settings").write_text(f"k = {k}")
        os.symlink("one", "runs/latest")
        os.rename("input", "input.taken")
        shutil.rmtree("scratch")
        with open("count", "r+") as file:
            count = int(file.read()); file.seek(0); file.write(str(count + 1))
        print(k, file=open("new.csv", "a"))
    after(first)
"""


@pytest.fixture
def rig(start):
    return start(pair_toml("gen3 x1"))


def tree(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pt")
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def results(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return re.findall(r"^batch .*", done.stdout, re.MULTILINE)


def test_the_real_run_is_the_same_as_with_no_measuring_run(rig):
    script = rig.write("train.py", LOOP.format(BUSY))
    shell = rig.write("train.sh", f"python {script} $1\n[ $RANK = 1 ] || echo finished >> log")
    said = {}
    for name, options in (("measured", AUTO), ("fixed", ("--gpus", 2, "--accum", 3))):
        folder = rig.folder / name
        (folder / "scratch/deep").mkdir(parents=True)
        for file, content in {"input": "a", "count": "1", "log": "old\n", "scratch/deep/x": "b"}.items():
            (folder / file).write_text(content)
        said[name] = results(rig.ctl("run", shell, *options, "--", "{accum}", cwd=folder))
    assert (rig.job(1)["attempt"], rig.job(2)["attempt"]) == (2, 1)
    assert said["measured"] == said["fixed"] and said["fixed"][0].startswith("batch 24, from step 0")
    assert tree(rig.folder / "measured") == tree(rig.folder / "fixed")
    assert not {"journal", "saved"} & {path.name for path in (rig.state / "jobs/1").iterdir()}


def test_what_another_program_has_written_meanwhile_is_never_undone(rig):
    others = """
    if leads and os.environ["RIGD_ATTEMPT"] == "1":
        os.mkdir("runs")
        print("ours", file=open("shared.csv", "a"))
        os.system("echo theirs >> shared.csv; touch runs/theirs")
    """
    done = rig.ctl("run", rig.write("train.py", LOOP.format(others)), *AUTO, "--", "{accum}")
    assert results(done) and "shared.csv could not be undone" in done.stdout
    assert (rig.folder / "shared.csv").read_text() == "ours\ntheirs\n" and (
        rig.folder / "runs/theirs"
    ).exists()


def test_a_script_that_divides_it_among_its_ranks_is_measured_sized_and_retried_as_such(rig):
    script = rig.write("train.py", LOOP.format(DIVIDES))
    done = rig.ctl("run", script, *AUTO, "--micro-batch", 4, "--", "{accum}")
    plan = rig.job(1)["plan"]
    assert (results(done)[0][:8], plan["accum"], plan["global_batch"], plan["accum_argument"]) == (
        "batch 24",
        3,
        24,
        6,
    )
    assert rig.json("plan", script, *AUTO, "--micro-batch", 4, "--", "{accum}")["accum_argument"] == 6
    rig.json("retry", 1)
    assert rig.ended(1)["plan"]["global_batch"] == 24 and "batch 24" in rig.output(1)


def test_a_given_k_is_filled_in_as_it_is_and_the_batch_is_reported_as_counted(rig):
    script = rig.write("train.py", LOOP.format(DIVIDES))
    done = rig.ctl(
        "run", script, "--gpus", 2, "--global-batch", 32, "--micro-batch", 4, "--no-observe", "--", "{accum}"
    )
    assert (results(done)[0][:8], rig.job(1)["plan"]["global_batch"]) == ("batch 16", 16)
    assert "give --accum 8" in done.stdout


def test_exec_measures_and_undoes_too(rig):
    script = rig.write("train.py", LOOP.format(DIVIDES + '    if leads: os.mkdir("run")'))
    done = rig.ctl("exec", "--json", script, *AUTO, "--", "{accum}", env={"CUDA_VISIBLE_DEVICES": "0,1"})
    job = json.loads(done.stdout)
    assert (job["exit_code"], job["attempt"], job["plan"]["accum"]) == (0, 2, 3), done.stderr
    assert "batch 24" in done.stderr


def test_a_job_that_never_reaches_the_number_in_accum_does_not_succeed(rig):
    source = (
        LOOP.format("")
        .replace("range(k):", "range(3):")
        .replace("optimizer.step()", "k > 18 or optimizer.step()")
    )
    script = rig.write("train.py", source)
    assert rig.ctl("run", script, "--gpus", 2, "--accum", 19, "--", "{accum}").returncode == 125
    assert "never updated" in rig.job(1)["reason"]
