"""Each mistake gets its cause and the next step in one or two lines, its exit code, and no job."""

import ctypes.util
import http.client
import json
import socket
import venv

import pytest

from support.harness import BIN, assert_refused, run


def rigd(folder, *options):
    return run(
        BIN / "rigd", "--state-dir", folder / "state", "--socket", folder / "sock", *options, cwd=folder
    )


@pytest.mark.skipif(ctypes.util.find_library("nvidia-ml"), reason="this machine has a driver")
def test_no_driver(folder):
    assert_refused(rigd(folder), 1, "driver is not installed", "--sim demo")
    assert not (folder / "sock").exists()


@pytest.mark.parametrize(
    "words", ["status", "jobs", "show 1", "wait 1", "power set 240", "top", "run -- true"]
)
def test_no_daemon(folder, words):
    assert_refused(
        run(BIN / "rigctl", "--socket", folder / "sock", *words.split()), 3, "no daemon", "sudo rigd"
    )


def test_mistakes_in_run(rig):
    rig.write("train.py", "")
    venv.create(rig.folder / "bare", symlinks=True)
    cases = {
        "trian.py": ["no script trian.py"],
        "state": ["is a folder"],
        "": ["nothing to run"],
        "train.py --gpus 0,7": ["no card 7", "0-3"],
        "train.py --gpus shelf9": ["no card 'shelf9'"],
        "train.py --gpus 0000:99:00.0": ["no card '0000:99:00.0'"],
        "train.py --gpus 5": ["5 cards were asked for, and this rig has 4", "--gpus all"],
        "train.py --gpus 0": ["--gpus 0,"],
        "train.py --gpus 3-1": ["1-3"],
        "train.py --gpus": ["--gpus"],
        "train.py --python bare/bin/python": ["has no torch", "--python"],
        "train.py --python /bin/false": ["does not work as Python"],
        "train.py --python nowhere": ["nowhere", "--python"],
        "train.py --accum 0": ["auto, off or a whole number"],
        "train.py --max-accum 0": ["max-accum cannot be 0"],
        "train.py --efficiency 90": ["0.9"],
        "train.py --efficiency nan": ["0.9"],
        "train.py --global-batch 64": ["--micro-batch"],
        "train.py --gpus 4 --global-batch 100 --micro-batch 8": ["96 or 128"],
        "train.py --wrap no-such-tool": ["nsys"],
        "train.py --compress int2": ["bf16", "int4"],
        "train.py --gpus 4 --lr 3e-4 -- -v": ["--lr", "rigctl run train.py --gpus 4 -- --lr 3e-4 -v"],
        "--epochs 4 train.py --gpus 4": ["rigctl run train.py --gpus 4 -- --epochs 4"],
        "train.py --gpu all": ["rigctl run train.py --gpus all"],
        "--launcher none -- no-such-program": ["no command no-such-program"],
    }
    for words, expected in cases.items():
        assert_refused(rig.ctl("run", *words.split()), 2, *expected)
    assert rig.json("jobs")["jobs"] == []
    assert list((rig.state / "jobs").iterdir()) == []


def test_mistakes_in_other_verbs(rig):
    rig.shell("true")
    for verb in ("show", "logs", "wait", "cancel"):
        assert_refused(rig.ctl(verb, 99), 2, "no job 99", "rigctl jobs")
    assert_refused(rig.ctl("show", "last"), 2, "ID")
    assert_refused(rig.ctl("logs", 1, "--rank", 5), 2, "no rank 5")
    assert_refused(rig.ctl("stauts"), 2, "Did you mean status?")
    assert_refused(rig.ctl("plan", "--params", "big", "--step-ms", 1), 2, "350M")
    assert_refused(rig.ctl("plan", "--global-batch", 64), 2, "--micro-batch")
    assert_refused(rig.ctl("plan", "--params", "1M"), 2, "--step-ms")


def test_a_torch_without_cuda_gets_a_warning(rig):
    (rig.folder / "torch").mkdir()
    rig.write("torch/__init__.py", "")
    rig.write("torch/version.py", "cuda = None")
    rig.write("train.py", "")
    result = rig.ctl("run", "train.py")
    assert result.returncode == 0
    assert "built without CUDA" in result.stderr


@pytest.mark.parametrize("option", ["--config", "--sim"])
def test_broken_toml(folder, option):
    (folder / "file.toml").write_text("[power]\n\nlimit = = 240\n")
    assert_refused(rigd(folder, "--sim", "demo", option, "file.toml"), 2, "file.toml", "line 3")
    assert_refused(rigd(folder, "--sim", "demo", option, "absent.toml"), 2, "absent.toml")
    assert not (folder / "state").exists()


def test_a_socket_or_state_folder_in_use(rig, folder):
    assert_refused(rigd(folder, "--sim", "demo", "--socket", rig.socket), 1, "in use", "--socket")
    assert_refused(rigd(folder, "--sim", "demo", "--state-dir", rig.state), 1, "another rigd", "--state-dir")
    assert len(rig.status()["gpus"]) == 4


def test_a_file_in_the_sockets_place_is_kept(folder):
    (folder / "sock").write_text("precious")
    assert_refused(rigd(folder, "--sim", "demo"), 2, "not a socket")
    assert (folder / "sock").read_text() == "precious"


def test_the_api_refuses_bad_requests_in_json(rig):
    for body in ("{", "[]", '{"command": "x"}', '{"command": ["a\\u0000"]}', '{"comand": []}', "{}"):
        connection = http.client.HTTPConnection("rig")
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect(str(rig.socket))
        connection.request("POST", "/v1/jobs", body)
        response = connection.getresponse()
        assert (response.status, sorted(json.load(response))) == (400, ["advice", "error"])
        connection.close()
    assert rig.json("jobs")["jobs"] == []
