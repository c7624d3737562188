"""The state of the rig as a whole, as `rigctl status` shows it."""

import time
from collections.abc import Iterator, Sequence

from rigd.base import text
from rigd.daemon.rig import Rig
from rigd.model.cards import Card, Status
from rigd.model.health import verdict


def report(rig: Rig) -> Status:
    cards = rig.cards()
    circuits, psus = rig.power.budget_use(cards)
    return Status(
        simulated=rig.simulated,
        driver_version=rig.inventory.driver_version,
        gpus=cards,
        circuits=circuits,
        psus=psus,
        running_jobs=rig.jobs.open_jobs("running"),
        queued_jobs=len(rig.jobs.entries("queued")),
        held_jobs=len(rig.jobs.entries("held")),
        supervision=rig.machine.launcher.name,
        config_file=text.unicode(str(rig.config_file.path)),
        health=verdict(rig.findings()),
        schedule=rig.scheduled.now if rig.scheduled.now.summary else None,
        host=rig.host_load,
        last_outage=rig.outages.latest,
        warnings=[
            *(f"{fault.message} {fault.advice} {fault.cost}" for fault in rig.own_faults()),
            *warnings_on_cards(rig, cards),
            *_other_warnings(rig, cards),
        ],
    )


def warnings_on_cards(rig: Rig, cards: Sequence[Card]) -> list[str]:
    warnings = [*rig.inventory.warnings, *rig.power.warnings(cards), *rig.fans.warnings(cards)]
    if rig.health.reboot_signs:
        warnings.append("Reboot needed: NVIDIA's driver has had a fatal error, and no job starts until then.")
    warnings += (f"{found.message} {found.advice}" for found in rig.cuda.findings())
    if cards and not any(card.schedulable for card in cards):
        warnings.append("No card can take a job, since each has schedulable = false in the configuration.")
    if absent := rig.cabling.resolved.absent:
        warnings.append(f"The configuration names cards that are not here: {', '.join(absent)}.")
    return warnings


def _other_warnings(rig: Rig, cards: Sequence[Card]) -> Iterator[str]:
    yield from (
        f"Only jobs that name it get {card.label}, since {card.failure}." for card in cards if card.failure
    )
    for job in rig.jobs.open_jobs("running"):
        if job.stall:
            idle = text.duration(max(0, time.time() - job.stall.since_unix_s))
            stalled = f"Job {job.id} has made no step for {idle}{job.stall.blame}."
            yield f"{stalled} `rigctl show {job.id}` says where each rank is."
        if nan_step := job.progress.nan_step:
            yield f"The loss of job {job.id} has been NaN since step {nan_step:,}, and it runs on."
    listen = rig.config.metrics.listen
    if (listen.address if listen else None) != rig.metrics_address:
        how = "run `sudo rigctl install`" if rig.machine.launcher.name == "systemd" else "restart rigd"
        yield f"[metrics] listen is not in force. See that its port is free, and {how}."
    if outage := rig.outages.finding:
        yield outage.message
