"""Runs this node's ranks under the same supervisor and the same plan as the daemon would."""

import os
import select
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import replace as changed
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

import rigd
from rigd.base import cudafit, jobenv
from rigd.errors import RigError
from rigd.host import evidence, sockets
from rigd.host.jobfolder import JobFolder
from rigd.model.config import JobSettings
from rigd.model.jobs import Caller, Job, Order, Request, Want
from rigd.model.multirig import Offer, Seat
from rigd.policy.jobs import causes, hints, launch, multirig, records
from rigd.policy.jobs.ending import ending, misstarted, overruled, with_kept_blocks
from rigd.policy.jobs.reports import Reported, fold
from rigd.runtime import jobfiles
from rigd.runtime.reports import Report
from rigd.runtime.supervisor.job import Supervisor
from rigd.runtime.supervisor.output import Sink
from rigd.runtime.supervisor.sidecar import Sidecar
from rigd.standalone import cards, chirp, schedulers
from rigd.standalone.schedulers import Allocation


class Node:
    def __init__(
        self,
        asked: Mapping[str, Any],
        interface: str | None,
        patience_s: float,
        out: Sink,
        note: Callable[[str], None],
    ) -> None:
        self._request = request = msgspec.convert(asked, Request)
        self._interface, self._patience_s, self._out = interface, patience_s, out
        self._allocation = allocation = schedulers.read(request.env)
        if allocation.nodes > 1:
            multirig.check(request)
        self._cards = cards.choose(allocation, request.env, request.gpus, request.python or "python3")
        if not self._cards:
            note("warning: this node was given no card, so it runs one rank on the CPU.")
        if allocation.nodes > 1 and allocation.address is None:
            self._allocation = changed(
                allocation, address=chirp.trade_address(allocation, request.env, patience_s)
            )

    def run(self) -> Job:
        given = f"given by {self._allocation.scheduler}" if self._allocation.scheduler else "that are visible"
        lines = (f"Cards: {len(self._cards)} {given}." if self._cards else "Cards: none.",)
        offer = Offer(max(len(self._cards), 1), lines)
        with tempfile.TemporaryDirectory(prefix="rigd-exec-") as name:
            # The package alone, so that rigd's own torch does not shadow the job's.
            Path(name, "lib").mkdir()
            Path(name, "lib", "rigd").symlink_to(Path(rigd.__file__).parent)
            driver_version = cudafit.read_driver_version()
            # With no card, or no driver, there is nothing that training on the CPU would waste.
            env = {} if self._cards and driver_version else {cudafit.ALLOW_CPU_VARIABLE: "1"}
            site = launch.Site(
                f"{name}/lib", (), env, "rigd: ", JobSettings(), driver_version, keeps_measurements=False
            )
            return self._run_in(Path(name), offer, site)

    def _run_in(self, parent: Path, offer: Offer, site: launch.Site) -> Job:
        request, allocation = self._request, self._allocation
        folder = JobFolder(parent, 0, 1, os.geteuid())
        folder.path.mkdir()
        seat, rendezvous = self._meet(offer, site)
        order = Order(
            Caller(os.getuid(), os.getgid(), self._request.env.get("USER") or str(os.getuid())),
            replace(request, env=jobenv.users_own(request.env)),
            Want(),
        )
        order = multirig.seated(order, seat)
        foreseen = multirig.forecast(request, seat)
        plan = launch.plan_at_launch(request, foreseen, is_measured=False)
        job = replace(
            records.new(_job_id(allocation), order, time.time()),
            ranks=offer.cards if request.launcher == "ddp" else 1,
            first_rank=seat.first_rank,
            plan=plan,
            started_unix_s=time.time(),
        )
        master_port, ras_port = sockets.free_ports(2, ())
        setting = launch.Setting(
            cards=launch.CardNames(self._cards or [""], ()),
            cpus=[()] * offer.cards,  # the scheduler has bound it already
            rig=multirig.describe(seat),
            folder=str(folder.path),
            ports=(master_port, ras_port),
            nccl_env={},
            may_use_mps=False,
            foreseen=foreseen,
        )
        spec = launch.launch(job, order, setting, site)
        spec["mps"] = None  # whether jobs share through it is the scheduler's affair
        outcome = self._supervise(spec, rendezvous, folder.path)
        return self._read_back(job, order, folder, offer, outcome)

    def _meet(self, offer: Offer, site: launch.Site) -> tuple[Seat, Sidecar | None]:
        allocation, request = self._allocation, self._request
        names = allocation.names or tuple(f"node {n}" for n in range(allocation.nodes))
        if allocation.nodes == 1:
            return Seat(names, (offer,)), None
        address = allocation.address or ""
        local = schedulers.is_loopback(address)
        meeting = jobfiles.Meeting(
            run_id=allocation.run_id,
            names=list(names),
            position=allocation.position,
            address=address,
            listen=address if local else "",  # its own name may resolve to loopback, as on Debian
            port=allocation.port,
            patience_s=self._patience_s,
            offer=msgspec.to_builtins(offer),
        )
        path = os.pathsep.join(filter(None, (site.package_dir, request.env.get("PYTHONPATH"))))
        env = {**request.env, "PYTHONPATH": path}
        rendezvous = Sidecar(
            "rendezvous", meeting, request.python or "python3", env, request.cwd, request.umask
        )
        while not (rendezvous.offers or rendezvous.verdict):
            select.select([rendezvous], [], [])
            rendezvous.feed(os.read(rendezvous.fileno(), 2**16))
        if rendezvous.offers is None:
            assert rendezvous.verdict
            raise RigError(
                f"{rendezvous.verdict['reason']}.", "Read the other nodes' output; --wait gives them longer."
            )
        offers = msgspec.convert(rendezvous.offers, tuple[Offer, ...])
        interface = self._interface or ("lo" if local else None)
        return Seat(
            names, offers, allocation.position, allocation.run_id, address, allocation.port, interface
        ), rendezvous

    def _supervise(self, spec: jobfiles.Launch, rendezvous: Sidecar | None, folder: Path) -> jobfiles.Outcome:
        os.chdir(folder)
        os.mkfifo(jobfiles.CONTROL, 0o600)
        control = os.open(jobfiles.CONTROL, os.O_RDWR)
        before = signal.signal(signal.SIGINT, lambda *_: os.write(control, jobfiles.CTRL_C))
        try:
            return Supervisor(spec, control, self._out, rendezvous).run()
        finally:
            os.chdir("/")
            signal.signal(signal.SIGINT, before)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _read_back(
        self, job: Job, order: Order, folder: JobFolder, offer: Offer, outcome: jobfiles.Outcome
    ) -> Job:
        objections = (folder.read(name, str) for name in (jobfiles.REFUSAL, jobfiles.NEVER_UPDATED))
        end = ending(outcome, None, None, None)
        end = overruled(end, *objections) or misstarted(outcome, order) or end
        reported = Reported(folder.read(jobfiles.REPORT, Report), folder.observations())
        job = fold(job, order, reported, offer.cards, has_succeeded=end.state == "succeeded").job
        assert order.seat
        end, job = causes.explain(end, job, evidence.of_failure(folder, job, outcome))
        job = hints.with_hints(job, order, outcome, order.seat.world_size, cards_seen_in_use=0)
        end = with_kept_blocks(end, job)
        return records.ended(job, changed(end, state="failed") if end.state == "held" else end, time.time())

    def record(self, job: Job) -> dict[str, Any]:
        allocation = self._allocation
        scheduler = allocation.scheduler and allocation.scheduler.lower()
        own = {
            "simulated": False,
            "scheduler": scheduler,
            "host": socket.gethostname(),
            "card_ids": self._cards,
        }
        return {
            **msgspec.to_builtins(job.in_full()),
            **own,
            "nodes": allocation.nodes,
            "node": allocation.position,
        }


def _job_id(allocation: Allocation) -> int:
    digits = allocation.run_id.partition(".")[0]
    return int(digits) if digits.isdecimal() and len(digits) < 18 else 0
