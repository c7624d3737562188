"""The rig in Prometheus's format. An unknown reading has no sample."""

from collections.abc import Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from rigd.model.cards import Card, Status
from rigd.model.health import GRAVITY, Finding
from rigd.model.jobs import Job
from rigd.model.links import LinkResult
from rigd.model.power import Budget

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Labels = dict[str, str]
Readings = dict[str, tuple[str, float | None]]  # by name: its help, and the value


def _scaled(value: float | None, factor: float) -> float | None:
    return None if value is None else value * factor


def _card(card: Card, link: LinkResult | None, energy_j: float | None) -> Readings:
    return {
        "power_watts": ("The card's draw.", card.power_w),
        "power_limit_watts": ("Its power limit.", card.limit_w),
        "cap_held": ("0 where rigd cannot hold its cap.", card.cap.state not in ("failed", "unenforced")),
        "energy_joules_total": ("Since the driver was loaded.", energy_j),
        "temperature_celsius": ("Of the chip.", card.temperature_c),
        "memory_temperature_celsius": ("Of its memory.", card.memory_temperature_c),
        "fan_ratio": ("Of full speed.", _scaled(card.fan_percent, 0.01)),
        "utilization_ratio": (
            "The share of time with a kernel running.",
            _scaled(card.utilization_percent, 0.01),
        ),
        "clock_hertz": ("Of its multiprocessors.", _scaled(card.sm_clock_mhz, 1e6)),
        "memory_used_bytes": ("In use.", card.memory_used_bytes),
        "memory_size_bytes": ("In all.", card.memory_total_bytes),
        "link_generation": ("As trained now. An idle link drops to 1.", card.link.gen),
        "link_expected_generation": ("Under load.", card.link.expected_gen),
        "link_lanes": ("As trained now.", card.link.width),
        "link_expected_lanes": ("Under load.", card.link.expected_width),
        "link_replays_total": ("PCIe packets that were sent again.", card.replays),
        "link_measured_bytes_per_second": (
            "By the last bench.",
            _scaled(link.gb_per_s if link else None, 1e9),
        ),
    }


def _budget(budget: Budget) -> Readings:
    return {
        "budget_watts": ("What it may carry.", budget.budget_w),
        "allocated_watts": ("What the limits would allow.", budget.allocated_w),
        "draw_watts": ("What it carries, estimated from the cards' draw.", budget.draw_w),
    }


def _job(job: Job) -> Readings:
    measured = job.measured
    return {
        "cards": ("On this rig.", len(job.gpus)),
        "start_time_seconds": ("Of this attempt.", job.started_unix_s),
        "energy_joules_total": ("Of its cards.", job.energy_j),
        "accumulation_steps": ("Its k.", job.plan.accum),
        "step_seconds": ("As measured.", measured.step_s if measured else None),
        "efficiency_ratio": ("Of its speed without all-reduce.", measured.efficiency if measured else None),
        "predicted_efficiency_ratio": ("By its plan.", job.plan.efficiency),
        "progress_steps": ("The optimizer steps so far.", job.progress.step),
        "progress_total_steps": ("The steps that it is to make.", job.progress.total),
        "loss": ("Of the latest step, from what the script calls backward on.", job.progress.loss),
        "loss_is_nan": ("1 while the run has gone NaN.", job.progress.nan_step is not None),
        "eta_seconds": ("The estimated time left.", job.progress.eta_s),
        "stalled": ("1 if it has stopped making steps.", job.stall is not None),
        "attempt": ("From 1. A service gets a new one each time that it starts.", job.attempt),
        "idle_seconds": ("Of a shell or a service whose cards have long been idle.", job.idle_s),
    }


class _Scrape(Collector):
    def __init__(self) -> None:
        self._metrics: dict[str, Metric] = {}

    def add(self, subject: str, labels: Labels, readings: Readings) -> None:
        for suffix, (meaning, value) in readings.items():
            if value is not None:
                name = f"rigd_{subject}_{suffix}"
                kind = "counter" if name.endswith("_total") else "gauge"
                metric = self._metrics.setdefault(name, Metric(name.removesuffix("_total"), meaning, kind))
                metric.add_sample(name, labels, float(value))

    def collect(self) -> Iterator[Metric]:
        yield from self._metrics.values()


def render(
    status: Status,
    findings: Sequence[Finding],
    links: Mapping[str, LinkResult],
    energies_j: Mapping[str, float | None],
) -> bytes:
    scrape = _Scrape()
    about = {"simulated": str(status.simulated).lower(), "driver": status.driver_version or ""}
    scrape.add("rig", about, {"info": ("Always 1.", 1)})
    scrape.add(
        "health", {}, {"status": ("0 ok, 1 warn, 2 fail.", ("ok", "warn", "fail").index(status.health))}
    )
    for card in status.gpus:
        labels = {"bus_id": card.bus_id, "name": card.name or card.bus_id}
        scrape.add("gpu", labels, _card(card, links.get(card.bus_id), energies_j.get(card.bus_id)))
        about = {"uuid": card.uuid or "", "model": card.model or "", "state": card.state}
        scrape.add("gpu", labels | about, {"info": ("Always 1.", 1)})
    for subject, budgets in (("circuit", status.circuits), ("psu", status.psus)):
        for budget in budgets:
            scrape.add(subject, {"name": budget.name}, _budget(budget))
    in_order = sorted(findings, key=lambda finding: GRAVITY[finding.severity])
    gravest = {
        (each.check, bus_id): GRAVITY[each.severity] for each in in_order for bus_id in each.gpus or ("",)
    }
    for (check, bus_id), gravity in gravest.items():
        scrape.add(
            "health", {"check": check, "bus_id": bus_id}, {"finding": ("0 info, 1 warn, 2 fail.", gravity)}
        )
    counts = {"running": len(status.running_jobs), "queued": status.queued_jobs, "held": status.held_jobs}
    for state, count in counts.items():
        scrape.add("queue", {"state": state}, {"jobs": ("In this state.", count)})
    for job in status.running_jobs:
        # Prometheus keeps the label `job` for itself.
        labels = {"job_id": str(job.id), "name": job.name, "user": job.user}
        scrape.add("job", labels, _job(job))
        about = {"kind": job.kind, "preemptible": str(job.preemptible).lower()}
        scrape.add("job", labels | about, {"info": ("Always 1.", 1)})
    registry = CollectorRegistry()
    registry.register(scrape)
    return generate_latest(registry)
