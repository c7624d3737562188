"""Ctrl-C reaches each script once, as under torchrun, and every kind of script gets to save."""

import shlex
import signal
import sys

import pytest

from support.harness import TOOLS, eventually, needs_tools

SCRIPT = """
    import os, pathlib, signal, sys, time
    style, rank, stopping = sys.argv[1], os.environ["RANK"], []

    def save(how):
        time.sleep(0.3 + 0.7 * int(rank))  # A second signal would cut this short.
        with open(f"saved{rank}", "a") as file:
            file.write(how)

    def train():
        batches = iter(int, 1)
        if "loader" in style:
            import torch
            batches = iter(torch.utils.data.DataLoader(range(10**9), num_workers=1))
        next(batches)
        pathlib.Path(f"ready{rank}").touch()
        while len(stopping) < 10:  # It finishes a few batches after it is told to stop.
            next(batches)
            time.sleep(0.02)
            stopping.extend(stopping[:1])
        save(stopping[0])

    def train_and_catch():
        try:
            train()
        except KeyboardInterrupt:
            save("except")
"""
MAIN = """
    from script import *
    if "term" in style:
        signal.signal(signal.SIGTERM, lambda *_: stopping.append("term"))
    if "int" in style:
        signal.signal(signal.SIGINT, lambda *_: stopping.append("int"))
    try:
        train_and_catch() if "except" in style else train()
    finally:
        save(" finally")
"""
slow = pytest.mark.slow


def interrupt(rig, *words, **env):
    rig.write("script.py", SCRIPT)
    rig.write("main.py", MAIN)
    rig.write("rank.sh", 'trap "rm script.py" EXIT\npython main.py $1 | cat\ntouch went-on')
    rig.write("ranks.sh", "torchrun --nproc-per-node 2 main.py $1\ntouch went-on")
    rig.write("background.sh", "python main.py $1 &\nwait")
    with rig.spawn(*words, VIRTUAL_ENV=sys.prefix, **env) as process:
        eventually(lambda: all((rig.folder / f"ready{rank}").exists() for rank in "01"), 120)
        process.send_signal(signal.SIGINT)
        said = process.stdout.read()
    assert process.returncode == 130, said
    assert not (rig.folder / "went-on").exists()
    return [file.read_text() for file in sorted(rig.folder.glob("saved?"))]


@pytest.mark.parametrize(
    ("command", "saved"),
    [
        ("python main.py plain", " finally"),
        ("python main.py except", "except finally"),
        ("python main.py term", "term finally"),
        ("python main.py term,int", "int finally"),
        ("python main.py term,except", "except finally"),
        ("python -E main.py except", "except finally"),
        ("python -E main.py term", "term finally"),
        ("bash rank.sh except", "except finally"),
        ("bash background.sh term", "term finally"),
        ("uv run --no-project --offline main.py except", "except finally"),
        pytest.param(
            f"{TOOLS}/conda/bin/conda run python main.py except", "except finally", marks=[slow, needs_tools]
        ),
        pytest.param("python main.py term,loader", "term finally", marks=slow),
        pytest.param("bash ranks.sh except", "except finally", marks=slow),
        pytest.param("torchrun --nproc-per-node 2 main.py term,loader", "term finally", marks=slow),
    ],
)
def test_each_rank_saves_in_its_own_way(rig, command, saved):
    launcher = ("--launcher", "ddp") if "rank.sh" in command or "background.sh" in command else ()
    assert interrupt(rig, "run", "--gpus", 2, *launcher, "--", *shlex.split(command)) == [saved] * 2
    assert rig.job(1)["state"] == "cancelled"


def test_exec_passes_it_on_too(rig):
    assert (
        interrupt(rig, "exec", "main.py", "--", "except", CUDA_VISIBLE_DEVICES="0,1")
        == ["except finally"] * 2
    )


def test_cancel_still_sends_sigterm(rig):
    rig.write("script.py", SCRIPT)
    job = rig.json("run", "-d", rig.write("main.py", MAIN), "--", "term,int")["id"]
    eventually((rig.folder / "ready0").exists)
    rig.json("cancel", job)
    assert (rig.folder / "saved0").read_text() == "term finally"
