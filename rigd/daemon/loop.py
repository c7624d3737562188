"""One pass each second, in phases that fail alone: a fault in one keeps none of the others from its work."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rigd.base import sdnotify
from rigd.daemon import status
from rigd.daemon.report import DailyReport
from rigd.daemon.rig import START_DEADLINE_S, Rig
from rigd.errors import RigError
from rigd.host import hostfacts
from rigd.model.cards import Card, name_cards
from rigd.model.energy import Draw
from rigd.model.history import Frame
from rigd.policy.health import fan_rules
from rigd.policy.history import sampling
from rigd.policy.jobs.placement import bus_ids

log = logging.getLogger("rigd")

TICK_S = 1
SAMPLE_DEADLINE_S, GLANCE_DEADLINE_S = 0.8, 0.2
# Once nothing has happened for this long, passes are this far apart, with a glance at the cards each second.
REST_S = 5
_HOLDING_CAPS = "holding the caps"


class Loop:
    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        self._logged: set[str] = set()
        self._passed_at = 0.0
        self._daily_report = DailyReport(rig)

    async def start(self) -> None:
        with self._phase(_HOLDING_CAPS):
            await self._rig.inventory.sample(START_DEADLINE_S)
        await self.make_pass(START_DEADLINE_S)

    async def run(self) -> None:
        await asyncio.gather(self._keep_passing(), self._rig.health.follow_log())

    async def _keep_passing(self) -> None:
        rig = self._rig
        while not rig.jobs.stopping:  # Before Python 3.12, wait_for can swallow a cancellation.
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(rig.woken.wait(), TICK_S - time.monotonic() % TICK_S)
            if rig.woken.is_set() or not await self._rest():
                rig.woken.clear()
                await self.make_pass(SAMPLE_DEADLINE_S)
            sdnotify.send("WATCHDOG=1")

    async def _rest(self) -> bool:
        """Returns True if this second needs no pass."""
        rig, now = self._rig, time.monotonic()
        if rig.has_work:
            rig.stirred_at = now
        if now - rig.stirred_at < REST_S or round(now - self._passed_at) >= REST_S:
            return False
        if not await rig.inventory.nvml.is_unchanged(GLANCE_DEADLINE_S):
            rig.stirred_at = now
            return False
        with self._phase("keeping records"):
            rig.recorder.let_stand()
            self._look_after_files()
        rig.is_resting = True
        return True

    async def stop(self) -> None:
        """Leaves the cards as they should be while there is no daemon, or raises if fans stay set."""
        rig = self._rig
        rig.jobs.stopping = True
        await rig.prober.close()
        async with rig.turn:
            await rig.inventory.sample(SAMPLE_DEADLINE_S)
            rig.registry.save()
            await rig.power.even_out()
            cards = rig.cards()
            unreleased = await rig.fans.release_at_exit()
            failure = None
            if stuck := [card for card in cards if card.uuid in unreleased]:
                failure = fan_rules.stuck_at_fixed_speed(tuple(bus_ids(stuck)), name_cards(stuck))
                rig.events.record("health", failure.message, failure.gpus, finding=failure)
            self._save_vitals(cards, stopped=True)
            self._record_history(cards, is_last=True)
            self._look_after_files()
        if failure:
            raise RigError(failure.message, failure.advice)

    async def make_pass(self, writes_deadline_s: float) -> None:
        rig = self._rig
        cards: list[Card] = []
        async with rig.turn:
            self._passed_at = time.monotonic()
            with self._phase(_HOLDING_CAPS):
                await self._hold_caps(writes_deadline_s)
            with self._phase("checking health"):
                cards = await self._check_health()
            with self._phase("steering the fans"):
                if not rig.jobs.stopping:
                    await rig.fans.advance(cards or rig.cards(), rig.scheduled.now.fan_max_percent)
            with self._phase("following jobs"):
                self._finish_ended_jobs(cards or rig.cards())
            with self._phase("starting jobs"):
                if _HOLDING_CAPS not in rig.failed_phases:
                    await self._start_ready_jobs(writes_deadline_s)
            with self._phase("keeping records"):
                self._keep_records(cards or rig.cards())
            with self._phase("keeping the history"):
                self._record_history(cards or rig.cards())
                if rig.trends.advance():
                    rig.review()
                self._daily_report.advance()
            rig.is_resting = False
            if any(card.state == "foreign" or card.cap.state in ("pending", "failed") for card in cards):
                rig.stirred_at = time.monotonic()

    @contextmanager
    def _phase(self, doing: str) -> Iterator[None]:
        failed = self._rig.failed_phases
        try:
            yield
        except Exception as error:
            if failed.get(doing) != repr(error):
                log.exception("%s failed, and each pass tries again", doing)
            failed[doing] = repr(error)
        else:
            failed.pop(doing, None)

    async def _hold_caps(self, deadline_s: float) -> None:
        rig = self._rig
        await rig.inventory.sample(SAMPLE_DEADLINE_S)
        rig.scheduled.advance(rig.cabling.written or rig.config)
        rig.power.after_sample(rig.scheduled.now, rig.fans.under_ceiling)
        await rig.power.reconcile(deadline_s)

    async def _check_health(self) -> list[Card]:
        rig = self._rig
        rig.health.observe()
        cards = rig.review()
        rig.store.forget_troubles_if_writable()
        for card in cards:
            if why := rig.registry.failures.get(card.uuid or ""):
                for job_id in card.job_ids:
                    rig.monitor.stop_for(job_id, f"{card.label} failed: {why}")
        return cards

    def _finish_ended_jobs(self, cards: list[Card]) -> None:
        rig = self._rig
        rig.machine.launcher.reap()
        rig.monitor.observe(cards, rig.meter.take(rig.inventory.sightings), rig.config, rig.meter)
        rig.monitor.finish(cards, rig.inventory.read_since, rig.health.oom_kills)
        rig.intruders.look(cards)

    async def _start_ready_jobs(self, deadline_s: float) -> None:
        rig = self._rig
        rig.cuda.advance(rig.cards)
        if rig.dispatcher.schedule():
            await rig.power.reconcile(deadline_s)
            rig.dispatcher.schedule()
        rig.prober.auto = rig.config.probes_unasked and rig.scheduled.now.start_jobs
        rig.outlook.update(rig.dispatcher.in_order, cards := rig.cards())
        rig.prober.advance(
            cards, rig.dispatcher.any_in_line, may_start=not (rig.why_no_jobs or rig.why_no_cuda)
        )

    def _keep_records(self, cards: list[Card]) -> None:
        rig = self._rig
        self._look_after_files()
        rig.events.flush()
        rig.notifier.save(rig.store)
        rig.outages.save()
        if rig.config_file.config:  # Without it, how long jobs are to be kept may not be known.
            rig.pruner.advance(rig.config.jobs)
        self._save_vitals(cards)
        rig.inhibitor.hold(bool(rig.jobs.entries("running")) or rig.dispatcher.any_in_line)
        rig.host_load = hostfacts.load()
        foreign = (f"{card.label} is foreign: {card.reason}" for card in cards if card.state == "foreign")
        lines = dict.fromkeys((*foreign, *status.warnings_on_cards(rig, cards)))
        for line in lines:
            if line not in self._logged:
                log.warning("%s", line)
        self._logged = set(lines)

    def _look_after_files(self) -> None:
        rig = self._rig
        if rig.store.look_after_file():
            rig.events.record("recovered", "the database had been deleted or replaced, and is written again")
        with suppress(OSError):  # A job that is to start meets this too, and says so.
            rig.mend_folders(thoroughly=False)

    def _save_vitals(self, cards: list[Card], stopped: bool = False) -> None:
        rig = self._rig
        circuits, psus = rig.power.budget_use(cards)
        draws_w = [card.power_w for card in cards if card.power_w is not None]
        draw = Draw(time.time(), sum(draws_w) if draws_w else None, tuple(circuits), tuple(psus))
        rig.meter.save(draw, rig.jobs.open_jobs("running"), rig.outages.least_job_w(), stopped)

    def _record_history(self, cards: list[Card], is_last: bool = False) -> None:
        self._rig.recorder.record(lambda: self._sample(cards), *self._rig.meter.take_recent())
        self._rig.recorder.save(is_last)

    def _sample(self, cards: list[Card]) -> Frame:
        rig = self._rig
        latest = max(rig.jobs.open_jobs("running"), key=lambda job: job.started_unix_s or 0, default=None)
        seen = sampling.Incidents(
            rig.health.take_link_errors(),
            rig.health.throttled,
            rig.recorder.faults,
            latest.id if latest else None,
        )
        return sampling.sample(cards, *rig.power.budget_use(cards), seen)
