"""What rigd records, read back with the real promtool, TensorBoard and MLflow."""

import json
import re
import socket

import pytest

from support.harness import EXAMPLE, ROOT, TOOLS, eventually, needs_tools, run

pytestmark = [pytest.mark.preload("torch"), pytest.mark.slow]
PROMTOOL = TOOLS / "debian/usr/bin/promtool"
EXAMPLES = ROOT / "examples" / "prometheus"
JOB = ("run", EXAMPLE, "--gpus", 2)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@needs_tools
def test_promtool_accepts_the_metrics_and_the_examples_use_only_those(start):
    rig = start("rack26")
    rig.sim("link", 25, "gen4", "x1")
    rig.json("run", "-d", *JOB[1:], "--", "--steps", 10_000)
    eventually(lambda: rig.job(1)["measured"], 90)
    body = b"".join(rig.client.stream("metrics")).decode()
    checked = run(PROMTOOL, "check", "metrics", input=body)
    assert (checked.returncode, checked.stderr) == (0, "")
    assert run(PROMTOOL, "check", "config", EXAMPLES / "prometheus.yml").returncode == 0
    panels = json.loads((EXAMPLES / "grafana.json").read_text())["panels"]
    queries = [target["expr"].replace("$__range", "1h") for panel in panels for target in panel["targets"]]
    rules = {
        "groups": [{"name": "g", "rules": [{"record": f"q{n}", "expr": q} for n, q in enumerate(queries)]}]
    }
    assert run(PROMTOOL, "check", "rules", rig.write("rules.yml", json.dumps(rules))).returncode == 0
    used = set(re.findall(r"rigd_\w+", " ".join(queries) + (EXAMPLES / "alerts.yml").read_text()))
    assert len(used) > 10 and used <= set(re.findall(r"^rigd_\w+", body, re.MULTILINE))


def test_tensorboard_and_mlflow_get_the_plan_and_the_jobs_own_cards(rig):
    import mlflow  # Here, since every worker of pytest imports this file, and these take seconds.
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    uri = f"sqlite:///{rig.folder}/mlflow.db"
    client = mlflow.MlflowClient(uri)
    done = rig.ctl(
        *JOB,
        "--tensorboard",
        "runs",
        "--mlflow",
        "--accum",
        4,
        "--",
        "--steps",
        15,
        env={"MLFLOW_TRACKING_URI": uri},
    )
    assert done.returncode == 0 and "not recording" not in done.stdout, done.stdout
    job = rig.job(1)
    events = EventAccumulator(str(rig.folder / "runs" / "rigd-job-1")).Reload()
    (found,) = client.search_runs(["0"])
    assert found.info.status == "FINISHED" and found.data.tags["rigd/plan/accum"] == str(job["plan"]["accum"])
    assert (
        b"Accumulation: k = "
        in events.Tensors("rigd/plan/reasons/text_summary")[-1].tensor_proto.string_val[0]
    )
    for last in (
        found.data.metrics,
        {tag: events.Scalars(tag)[-1].value for tag in events.Tags()["scalars"]},
    ):
        assert {int(n) for n in re.findall(r"card(\d+)/power_w", " ".join(last))} == set(job["gpu_indices"])
        assert abs(last["rigd/allreduce_share"] - (1 - job["measured"]["efficiency"])) < 1e-6
        assert 0.8 * job["energy_j"] < last["rigd/energy_j"] <= job["energy_j"] + 1
    assert max(point.value for point in events.Scalars("rigd/power_w")) > 300


def test_trackers_that_are_down_fail_no_job(rig):
    rig.write("taken", "a file, where the folder should be")
    env = {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{free_port()}", "NO_PROXY": "127.0.0.1"}
    done = rig.ctl(*JOB, "--tensorboard", "taken", "--mlflow", "--", "--steps", 2, env=env)
    assert done.returncode == 0
    assert (
        done.stdout.count("MLflow is not recording") == done.stdout.count("TensorBoard is not recording") == 1
    )
