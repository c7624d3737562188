"""Jupyter and llama.cpp's server as services, and ntfy for notifications, by the manual's recipes."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import urllib.request
from contextlib import suppress

import pytest

from support.harness import ROOT, eventually

PATH = os.pathsep.join((f"{sys.prefix}/bin", os.environ["PATH"], f"{sys.prefix}/tools/servers/bin"))
LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def post(port, path, body):
    request = urllib.request.Request(f"http://127.0.0.1:{port}/{path}", json.dumps(body).encode())
    with suppress(OSError), LOCAL.open(request, timeout=30) as answer:
        return json.load(answer)


def write_model(path, width=64):
    """Writes a llama of one layer with random weights, whose tokens are bytes."""
    gguf, numpy = pytest.importorskip("gguf"), pytest.importorskip("numpy")
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(256)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_block_count(1)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types([2, 3, 3, *[6] * 256])
    squares = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes = {f"blk.0.{name}": (width, width) for name in squares}
    shapes |= dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), (width,))
    shapes |= dict.fromkeys(("token_embd", "output"), (len(tokens), width))
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", numpy.random.default_rng(0).normal(size=shape).astype("float32"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.skipif(not shutil.which("llama-server", path=PATH), reason="needs llama.cpp")
def test_llama_cpp_answers_before_and_after_it_steps_aside(rig, port):
    write_model(rig.folder / "model.gguf")
    server = "llama-server", "-m", "model.gguf", "--port", port
    job = rig.json(
        "run", "-d", "--service", "--preemptible", "--gpus", "3,", "--", *server, env={"PATH": PATH}
    )["id"]

    def answer():
        asked = {"prompt": "hello", "n_predict": 8, "temperature": 0, "grammar": "root ::= [a-z]{6}"}
        return (post(port, "completion", asked) or {}).get("content")

    before = eventually(answer, 60)
    night = rig.hold("dawn", "all")
    eventually(lambda: rig.job(night)["state"] == "running")
    assert (answer(), len(rig.job(night)["gpus"])) == (None, 4)
    rig.release("dawn", night)
    assert (eventually(answer, 60), rig.job(job)["attempt"]) == (before, 2)


@pytest.mark.skipif(not shutil.which("jupyter-server", path=PATH), reason="needs Jupyter")
def test_jupyters_kernels_have_its_cards_and_end_with_it(rig, port):
    websocket = pytest.importorskip("websocket")
    server = "jupyter", "server", "--port", port, "--allow-root"
    env = {"PATH": PATH, "HOME": str(rig.folder), "JUPYTER_TOKEN": "t"}
    job = rig.json("run", "-d", "--service", "--gpus", "1,", "--", *server, env=env)["id"]
    kernel = eventually(lambda: post(port, "api/kernels?token=t", {}), 60)["id"]
    channel = websocket.create_connection(f"ws://127.0.0.1:{port}/api/kernels/{kernel}/channels?token=t")
    header = {"msg_id": "1", "session": "1", "msg_type": "execute_request", "version": "5.3"}
    content = {"code": "import os; print(os.getpid(), os.environ['CUDA_VISIBLE_DEVICES'])", "silent": False}
    channel.send(
        json.dumps(
            {"header": header, "parent_header": {}, "metadata": {}, "content": content, "channel": "shell"}
        )
    )
    pid, cards = eventually(lambda: json.loads(channel.recv())["content"].get("text")).split()
    assert cards == rig.column("uuid")[1]
    assert (rig.json("cancel", job)["state"], os.path.exists(f"/proc/{pid}")) == ("cancelled", False)


@pytest.mark.skipif(not shutil.which("ntfy", path=PATH), reason="needs ntfy")
def test_the_recipe_for_ntfy_delivers_a_test_and_a_failed_job(rig, port):
    recipe = re.search(r"```toml\n(\[\[notify[^`]*ntfy[^`]*)```", (ROOT / "docs/start.md").read_text())[1]
    rig.configure(re.sub(r"https://ntfy.sh/[\w-]+", f"http://127.0.0.1:{port}/rig", recipe))
    rig.ctl("reload")
    server = subprocess.Popen(
        [shutil.which("ntfy", path=PATH), "serve", "--listen-http", f"127.0.0.1:{port}"]
    )

    def messages():
        with LOCAL.open(f"http://127.0.0.1:{port}/rig/json?poll=1") as answer:
            return [json.loads(line)["message"] for line in answer]

    try:
        eventually(lambda: rig.ctl("notify", "test").returncode == 0)
        rig.submit("exit 3", name='{{.host}} "é"')
        failure = eventually(lambda: [each for each in messages() if each.startswith("job 1: failed")])
        assert '{{.host}} "é"' in failure[0] and any("This is a test" in each for each in messages())
    finally:
        server.terminate()
        server.wait()
