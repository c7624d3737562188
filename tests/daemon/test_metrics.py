import socket
import urllib.error
import urllib.request

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.harness import eventually


def samples(body):
    return [sample for family in text_string_to_metric_families(body.decode()) for sample in family.samples]


def test_metrics_are_the_rigs_own_figures_and_no_port_is_open_unasked(start):
    rig = start("rack26", "[power]\nlimit = 150")  # the floor, so that no budget moves a limit meanwhile
    name = 'a "job" \\ {x="1"}'
    rig.hold("go", "0,1", "--name", name)
    rig.sim("lost", 25)
    eventually(lambda: rig.status()["health"] == "fail")
    found = samples(b"".join(rig.client.stream("metrics")))

    def values(metric, key):
        return {each.labels.get(key): each.value for each in found if each.name == metric}

    cards = rig.status()["gpus"]
    limits_w = values("rigd_gpu_power_limit_watts", "bus_id")
    assert limits_w == {card["bus_id"]: 150 for card in cards[:25]}
    assert values("rigd_circuit_budget_watts", "name") == {
        c["name"]: c["budget_w"] for c in rig.status()["circuits"]
    }
    assert values("rigd_job_cards", "name") == {name: 2}
    assert values("rigd_health_finding", "bus_id")[cards[25]["bus_id"]] == 2
    assert psutil.Process(rig.process.pid).net_connections("inet") == []


def test_the_tcp_address_serves_metrics_and_nothing_else(start):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
        rig = start("demo", f'[metrics]\nlisten = "{address}"')
        assert "[metrics] listen is not in force" in rig.ctl("status").stdout
    rig.stop()
    assert rig.start().status()["warnings"] == []
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert "rigd_gpu_power_watts" in {
        each.name for each in samples(direct.open(f"http://{address}/metrics").read())
    }
    with pytest.raises(urllib.error.HTTPError, match="404"):
        direct.open(f"http://{address}/v1/status")


def test_a_tracker_that_is_absent_is_named_and_fails_no_job(rig):
    rig.write("mlflow.py", "raise ImportError('not here')")
    job = ("run", "--mlflow", "--launcher", "none", "--", "echo", "done")
    done = rig.ctl(*job, env={"PYTHONPATH": str(rig.folder)})
    assert done.returncode == 0 and done.stdout.count("MLflow is not recording (ImportError: not here)") == 1
    assert "done\n" in done.stdout


@pytest.mark.slow
def test_an_absurd_plan_in_a_jobs_own_file_spoils_nothing_for_others(rig):
    for accum in ("0.1", "9" * 400):
        fields = (
            '"ranks": 1, "steps": 1, "framework": null, "merged_steps": 1, "measuring": false, "stack": null'
        )
        plan = f'"idle_since_unix_s": 0, "due_unix_s": null, "plan": {{"accum": {accum}}}'
        job = rig.submit(
            f"echo '{{{fields}, {plan}}}' > $RIGD_JOB_FOLDER/observed0.json; sleep 1.5; exit 1", retries=1
        )
        while not rig.job(job)["exit_code"]:
            assert samples(b"".join(rig.client.stream("metrics"))) and rig.ctl("jobs").returncode == 0
        assert rig.job(job)["micro_batches"] is None
    assert rig.job(1)["plan"]["accum"] == 0.1 and rig.job(2)["plan"]["accum"] is None
