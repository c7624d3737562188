"""Records a job's plan and its cards' figures in TensorBoard and MLflow. It reads them from the daemon."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from rigd.client import Client
from rigd.errors import RigError
from rigd.runtime import jobfiles
from rigd.runtime.sidecars import SupervisorPipe

EVERY_S = 10
EARLY_EVERY_S = 1  # The first points come this often, so that a short job has a curve too.
EARLY_POINTS = 30
LAST_REPORT_S = 1.2  # the daemon reads the ranks' reports once a second

Record = dict[str, Any]


def figures(job: Record, cards: list[Record]) -> dict[str, float]:
    own = [card for card in cards if card["bus_id"] in job["gpus"]]
    draws_w, measured = [card["power_w"] for card in own], job["measured"]
    found = {
        "power_w": None if None in draws_w or not own else sum(draws_w),
        "energy_j": job["energy_j"],
        "allreduce_share": measured and 1 - measured["efficiency"],
        "step_s": measured and measured["step_s"],
        **{f"card{c['index']}/{key}": c[key] for c in own for key in ("power_w", "temperature_c")},
    }
    return {f"rigd/{name}": value for name, value in found.items() if value is not None}


def plan_of(job: Record) -> dict[str, str]:
    plan = job["plan"]
    known = {key: plan[key] for key in ("accum", "global_batch", "efficiency", "step_s")}
    known |= {"gpus": ",".join(job["gpus"]), "simulated": job["simulated"]}
    known["reasons"] = "\n".join(plan["reasons"]) or None
    return {f"rigd/plan/{key}": str(value) for key, value in known.items() if value is not None}


class Tracker(Protocol):
    def plan(self, facts: dict[str, str]) -> None: ...

    def point(self, values: dict[str, float], second: int) -> None: ...

    def close(self, ending: jobfiles.Outcome | None) -> None: ...


class TensorBoard:
    def __init__(self, orders: jobfiles.Tracking) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # This is a run of its own, since its steps are seconds and the script's are not.
        self._writer: Any = SummaryWriter(os.path.join(orders["tensorboard"] or "", orders["run_name"]))

    def plan(self, facts: dict[str, str]) -> None:
        for name, value in facts.items():
            # The lines are indented, so that Markdown shows them as they are.
            self._writer.add_text(name, "\n".join(f"    {line}" for line in value.splitlines()), 0)

    def point(self, values: dict[str, float], second: int) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, second)
        self._writer.flush()

    def close(self, ending: jobfiles.Outcome | None) -> None:
        self._writer.close()


class MLflow:
    def __init__(self, orders: jobfiles.Tracking) -> None:
        # Its defaults would spend minutes on a server that is down.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "5")
        import mlflow

        self._client: Any = mlflow.MlflowClient()
        self._given = os.environ.get("MLFLOW_RUN_ID")
        self._run = self._given or mlflow.start_run(run_name=orders["run_name"]).info.run_id

    def plan(self, facts: dict[str, str]) -> None:
        for name, value in facts.items():  # They are tags, since MLflow never lets a parameter change.
            self._client.set_tag(self._run, name, value[:5000])

    def point(self, values: dict[str, float], second: int) -> None:
        from mlflow.entities import Metric

        now_ms, metric = round(time.time() * 1000), Metric
        self._client.log_batch(self._run, [metric(name, v, now_ms, second) for name, v in values.items()])

    def close(self, ending: jobfiles.Outcome | None) -> None:
        if self._given:
            return
        if not ending or ending["stop"]:
            status = "KILLED"
        elif ending["exit_code"]:
            status = "FAILED"
        else:
            status = "FINISHED"
        self._client.set_terminated(self._run, status)


class Guarded:
    """Wraps a tracker so that a failure is reported once, and it is tried again at the next point."""

    def __init__(self, kind: Callable[[jobfiles.Tracking], Tracker], supervisor: SupervisorPipe) -> None:
        self._kind, self._supervisor = kind, supervisor
        self._tracker: Tracker | None = None
        self._facts: dict[str, str] = {}
        self._complained = False

    def record(self, job: Record, cards: list[Record], last: bool) -> None:
        try:
            self._tracker = tracker = self._tracker or self._kind(self._supervisor.orders)
            if (facts := plan_of(job)) != self._facts:
                tracker.plan(facts)
                self._facts = facts
            tracker.point(figures(job, cards), round(time.time() - job["started_unix_s"]))
            if last:
                tracker.close(self._supervisor.ending)
        except Exception as error:
            if not self._complained:
                why = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
                self._supervisor.tell(
                    remark=f"{self._kind.__name__} is not recording ({why}). The job goes on."
                )
            self._complained = True


def main() -> None:
    supervisor = SupervisorPipe()
    orders: jobfiles.Tracking = supervisor.orders
    asked = ((TensorBoard, orders["tensorboard"]), (MLflow, orders["mlflow"]))
    trackers = [Guarded(kind, supervisor) for kind, wanted in asked if wanted]
    client, points, last = Client(orders["socket"]), 0, False
    while True:
        with suppress(RigError):  # the daemon may be restarting
            job, cards = client.call("GET", f"jobs/{orders['job_id']}"), client.call("GET", "status")["gpus"]
            for tracker in trackers:
                tracker.record(job, cards, last)
        if last:
            os._exit(0)  # MLflow would end at exit even a run that is the script's
        points += 1
        if last := supervisor.done.wait(EARLY_EVERY_S if points < EARLY_POINTS else EVERY_S):
            time.sleep(LAST_REPORT_S)
