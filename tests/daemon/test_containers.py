"""What a job's `docker` and `podman` are really asked. tests/guest has the real engines."""

import json
import os
import shlex
import shutil

import psutil
import pytest

from rigd.runtime.supervisor import engine
from support.harness import alive, eventually

A, B, OTHER = (f"GPU-{letter * 8}-0000-0000-0000-000000000000" for letter in "abc")
# This stands in for an engine, and notes what it was asked.
ENGINE = """#!/bin/sh
cd {folder}
echo "$@" >> asked
case " $* " in
*" run "* | *" start "*) touch started; exec sleep 999 ;;
*" inspect "*) cat inspected ;;
*" ps "*) echo abc ;;
esac
"""


def rewritten(line, is_podman=False):
    """Returns the arguments without the labels and the variable that every container gets."""
    setting = {"is_podman": is_podman, "label": "rigd.job=1", "uuids": [A, B], "card_ids": ["5", "3"]}
    words = engine.rewrite_run(shlex.split(line), setting)
    own = [
        n
        for n, word in enumerate(words)
        if word.startswith("rigd.") or word == f"NVIDIA_VISIBLE_DEVICES={A},{B}"
    ]
    kept = [word for n, word in enumerate(words) if n not in own and n + 1 not in own]
    return " ".join(kept).replace(A, "A").replace(B, "B")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--rm --gpus all img --gpus 8", '--rm --gpus "device=A,B" img --gpus 8'),
        ("-itp 80:80 -eX=1 -e Y --gpus=all img", '-itp 80:80 -eX=1 -e Y --gpus "device=A,B" img'),
        ("--newer-flag --name --gpus 2 img", '--newer-flag --name --gpus "device=A,B" img'),
        ("--gpus 1 img", "--gpus device=A --env NVIDIA_VISIBLE_DEVICES=A img"),
        ("--gpus device=1 img", "--gpus device=B --env NVIDIA_VISIBLE_DEVICES=B img"),
        ("""--gpus '"device=5,3"' img""", '--gpus "device=A,B" img'),
        ("--gpus device=0,1 img", '--gpus "device=A,B" img'),
        ("""--gpus 'all,"capabilities=a,b"' img""", '--gpus "device=A,B","capabilities=a,b" img'),
        ("--device nvidia.com/gpu=all img", "--device nvidia.com/gpu=A --device nvidia.com/gpu=B img"),
        ("-e NVIDIA_VISIBLE_DEVICES=1 img", "-e NVIDIA_VISIBLE_DEVICES=1 --env NVIDIA_VISIBLE_DEVICES=B img"),
        ("-e NVIDIA_VISIBLE_DEVICES=void img", "-e NVIDIA_VISIBLE_DEVICES=void img"),
        ("--privileged img", "--privileged --env CUDA_VISIBLE_DEVICES=A,B img"),
        ("--device /dev/fuse -d img -e x", "--device /dev/fuse -d img -e x"),
    ],
)
def test_a_container_gets_the_jobs_cards(typed, meant):
    assert rewritten(typed) == meant


@pytest.mark.parametrize(
    "option", ["--gpus all", "--device nvidia.com/gpu=all", "-e NVIDIA_VISIBLE_DEVICES=all"]
)
def test_a_job_without_cards_gives_its_containers_none(option):
    setting = {"is_podman": False, "label": "rigd.job=1", "uuids": [], "card_ids": [""]}
    assert "NVIDIA_VISIBLE_DEVICES=" in engine.rewrite_run(["img"], setting)
    with pytest.raises(engine.Refusal, match="--gpus none"):
        engine.rewrite_run([*option.split(), "img"], setting)


def test_podman_gets_a_plain_list():
    assert rewritten("--gpus all img", is_podman=True) == "--gpus A,B img"


@pytest.mark.parametrize("option", ["--gpus 3", "--gpus device=2", f"--device nvidia.com/gpu={OTHER}"])
def test_another_jobs_card_is_refused(option):
    with pytest.raises(engine.Refusal, match="not one of this job's"):
        rewritten(f"{option} img")


@pytest.fixture
def run_with_engine(rig):
    rig.write("docker", ENGINE.format(folder=rig.folder)).chmod(0o755)
    path = {"PATH": f"{rig.folder}:{os.environ['PATH']}"}
    return lambda *words: rig.json("run", "-d", "--gpus", "2,", *words, env=path)["id"]


@pytest.mark.parametrize(
    ("options", "command", "context"),
    [
        ([], ["docker", "run", "--gpus", "all", "-e", "CUDA_VISIBLE_DEVICES=0", "image"], ""),
        (["--card-ids", "index"], ["sh", "-c", "cd /; docker container run --gpus all image"], ""),
        (
            [],
            ["docker", "--context", "create", "-D", "run", "--gpus", "all", "image"],
            "--context create -D ",
        ),
    ],
)
def test_a_jobs_containers_get_its_cards_and_end_with_it(rig, run_with_engine, options, command, context):
    job = run_with_engine(*options, "--", *command)
    eventually((rig.folder / "started").exists)
    rig.ctl("cancel", job)
    run, listing, stop = (rig.folder / "asked").read_text().splitlines()
    assert (
        f" --gpus device={rig.column('uuid')[2]} " in run and f"--label {listing.split('label=')[1]} " in run
    )
    assert stop == f"{context}stop -t 5 abc"


def test_start_takes_only_a_container_that_was_made_for_the_jobs_cards(rig, run_with_engine):
    def made_with(request):
        container = {"Id": "abc", "Name": "/old", "HostConfig": {"DeviceRequests": [request]}}
        rig.write("inspected", json.dumps([container]))
        return run_with_engine("--", "docker", "start", "-ai", "old")

    for request in ({"Count": -1}, {"DeviceIDs": [rig.column("uuid")[0]]}):
        job = rig.ended(made_with(request))
        assert job["exit_code"] == 125 and "'old' keeps the cards" in rig.output(job["id"])
    job = made_with({"DeviceIDs": [rig.column("uuid")[2]]})
    eventually((rig.folder / "started").exists)
    rig.ctl("cancel", job)
    assert (rig.folder / "asked").read_text().splitlines()[-2:] == [
        "ps --quiet --filter id=abc",
        "stop -t 5 abc",
    ]


def test_podmans_pause_process_is_left_alone(rig):
    shutil.copy(shutil.which("sleep"), rig.folder / "podman pause")
    job = rig.ended(rig.submit("'./podman pause' 170 >/dev/null 2>&1 & echo $!; sleep 0.2"))
    pid = int(rig.output(job["id"]))
    assert (job["state"], job["reason"], alive(pid)) == ("succeeded", None, True)
    psutil.Process(pid).kill()


def test_a_missing_card_is_not_among_those_that_a_job_checks_its_confinement_on(rig):
    rig.sim("missing", 0)
    job = rig.reboot().ended(rig.submit("true", "1,"))
    launch = json.loads((rig.state / "jobs" / str(job["id"]) / "launch.json").read_text())
    present = [card for card in rig.status()["gpus"] if card["state"] == "idle" and card["index"] != 1]
    assert launch["other_cards"] == [f"/dev/nvidia{card['minor']}" for card in present]
