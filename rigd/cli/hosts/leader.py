"""Leads a job on several rigs: reserves cards on all or on none, starts the parts, and relays their output.

The parts watch each other, so a running job needs no leader. Starting it again does.
"""

import os
import random
import signal
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING, TextIO

from rigd.base import text
from rigd.cli.common import ending, not_run, note, note_advice, print_json
from rigd.cli.hosts.agent import Polled
from rigd.cli.hosts.network import host_of
from rigd.cli.hosts.remote import Remote
from rigd.cli.hosts.riggroup import RigGroup
from rigd.cli.jobs.attach import Screen, exit_code, has_ended
from rigd.errors import EXIT_CANCELLED, EXIT_NOT_RUN, NoDaemon, RigError

if TYPE_CHECKING:
    from rigd.client import records

POLL_S = 0.2
LEASE_S = 10
START_PATIENCE_S = 40  # This is longer than a daemon keeps the cards of a part that it cannot start.
RETURN_PATIENCE_S = 600  # A rig that drops out between two attempts has this long to return.
RECONNECT_EVERY_S = 5
STRAGGLER_S = 8  # after a part has ended for good, the others have this long to notice by themselves


class Leader:
    def __init__(self, group: RigGroup, out: TextIO) -> None:
        self._group = group
        self._rigs = group.rigs
        self._screen = Screen(out)
        self._open_line = ""
        self._cursors = {rig: [1, 0] for rig in self._rigs}  # Each is an attempt and an offset in its log.
        self._away_since: dict[Remote, float] = {}
        self._tried_at = 0.0
        self._waiting_on = self._rigs[0]
        self._told = ""
        self._started: tuple[list[int], float] = [], 0
        self._cancel_asked = self._lost_touch = False
        self._given_up: list[Remote] = []  # These are the parts that the leader cancelled.
        self._trouble: RigError | None = None

    def submit(self, changes: "records.Request") -> None:
        """Queues a part on each rig, with these changes to what the command line asks for."""
        try:
            for rig in self._rigs:
                rig.submit({**changes, "hosts": [each.name for each in self._rigs]})
        except BaseException as error:
            self._cancel()
            raise (not_run(error) if isinstance(error, RigError) else error) from None
        note(", and ".join(f"job {rig.job['id']} on {rig.name}" for rig in self._rigs))

    def record(self) -> dict[str, object]:
        """Returns the job for --json: the first rig's part, with all the parts."""
        return {**self._rigs[0].job, "parts": [{"host": rig.name, **rig.job} for rig in self._rigs]}

    def lead(self) -> int:
        signal.signal(signal.SIGINT, self._on_interrupt)
        signal.signal(signal.SIGHUP, lambda *_: go_quiet())
        over_since = None
        while True:
            self._poll()
            present = [rig for rig in self._rigs if rig not in self._away_since]
            if present and all(has_ended(rig.job) for rig in present):
                break
            if self._cancel_asked or self._trouble:
                self._cancel()
                if not present:
                    break
            elif any(has_ended(rig.job) for rig in present):
                over_since = over_since or time.monotonic()
                if time.monotonic() - over_since > STRAGGLER_S or not self._any_running(present):
                    self._cancel(unless_succeeding=True)
            elif not self._any_running(present):
                self._start_when_ready()
            time.sleep(POLL_S)
        self._screen.finish()
        return self._conclude()

    def _on_interrupt(self, *_: object) -> None:
        self._cancel_asked = True
        signal.signal(signal.SIGINT, signal.default_int_handler)
        note("cancelling the job, which may save a checkpoint first. Ctrl-C again stops watching.")

    @staticmethod
    def _any_running(rigs: list[Remote]) -> bool:
        return any(rig.job["state"] == "running" for rig in rigs)

    def _cancel(self, unless_succeeding: bool = False) -> None:
        if unless_succeeding and all(rig.job["state"] in ("succeeded", "running") for rig in self._rigs):
            return  # the others are only slower to leave
        for rig in self._rigs:
            if rig.submitted and not has_ended(rig.job) and not rig.job["cancelling"]:
                self._given_up.append(rig)
                rig.cancel(ctrl_c=self._cancel_asked)

    def _poll(self) -> None:
        for rig in self._rigs:
            try:
                if not rig.connected and self._may_reconnect():
                    rig.connect()
                self._copy(rig)
                if self._away_since.pop(rig, None):
                    note(f"{rig.name} is back")
            except RigError as error:
                if rig not in self._away_since:
                    self._away_since[rig] = time.monotonic()
                    self._lost_touch |= rig.job["state"] == "queued"
                    note(error.cause)

    def _may_reconnect(self) -> bool:
        if self._cancel_asked or time.monotonic() - self._tried_at < RECONNECT_EVERY_S:
            return False
        self._tried_at = time.monotonic()
        return True

    def _copy(self, rig: Remote) -> None:
        cursor = self._cursors[rig]
        answer: Polled = rig.ask("poll", attempt=cursor[0], offset=cursor[1])
        rig.job, leads = answer["job"], rig is self._rigs[0]
        for frame in answer["frames"]:
            cursor[1] = frame["offset"]
            self._open_line = frame["open_line"] if leads else self._open_line
            with suppress(OSError):  # a closed terminal does not end the job
                self._screen.show(frame["lines"], self._open_line)
        if rig.job["attempt"] > cursor[0]:
            if leads:
                note(f"{rig.job['earlier'][cursor[0] - 1]['reason']}. Attempt {cursor[0] + 1} follows.")
            cursor[:] = cursor[0] + 1, 0

    def _start_when_ready(self) -> None:
        try:
            if self._is_starting():
                return
            if not self._away_since:
                if offers := self._reserve():
                    self._start(offers)
            elif time.monotonic() - min(self._away_since.values()) > RETURN_PATIENCE_S:
                names = ", ".join(rig.name for rig in self._away_since)
                raise RigError(f"{names} did not come back within {text.duration(RETURN_PATIENCE_S)}.")
        except NoDaemon:
            pass  # the next poll says so, and the leases run out
        except RigError as error:
            # A part that has just been cancelled refuses too, and the next poll finds that out.
            self._poll()
            if not any(has_ended(rig.job) for rig in self._rigs):
                self._trouble = error

    def _attempts(self) -> list[int]:
        return [rig.job["attempt"] for rig in self._rigs]

    def _is_starting(self) -> bool:
        """Returns True just after a start, while the parts stay queued until their caps are read back."""
        attempts, at = self._started
        return attempts == self._attempts() and time.monotonic() - at < START_PATIENCE_S

    def _reserve(self) -> "list[records.Offer] | None":
        """Returns every rig's offer, or None if one has no cards yet.

        It stands in line on one rig only and reserves nothing while it waits, so two jobs cannot deadlock.
        """
        offers: dict[Remote, records.Offer] = {}
        for rig in sorted(self._rigs, key=lambda rig: rig is not self._waiting_on):
            if offer := rig.reserve(LEASE_S):
                offers[rig] = offer
                continue
            for other in self._rigs:
                if other is not rig:
                    other.reserve(0)  # This also tells it that its leader is still here.
            self._waiting_on = rig
            if (line := f"on {rig.name}, job {rig.job['id']} is {rig.job['reason']}") != self._told:
                note(line)
                self._told = line
            time.sleep(random.uniform(0, 0.5))  # Otherwise two leaders could swap rigs for ever.
            return None
        return [offers[rig] for rig in self._rigs]

    def _start(self, offers: "list[records.Offer]") -> None:
        port = self._rigs[0].ask("free_port", address=host_of(self._group.interfaces[0]))
        self._started = self._attempts(), time.monotonic()
        rendezvous: records.Seat = {"run_id": os.urandom(8).hex(), "port": port}
        for position, rig in enumerate(self._rigs):
            job = rig.post("start", **self._group.seat(position, offers) | rendezvous)
            if job["gpus"]:
                cards = text.numbered("simulated card" if job["simulated"] else "card", job["gpu_indices"])
                note(f"on {rig.name}, job {job['id']} started on {cards}")
                for line in job["notes"]:
                    note(f"on {rig.name}: {line}")

    def _conclude(self) -> int:
        note_advice(self._rigs[0].job)
        own = [rig for rig in self._rigs if has_ended(rig.job) and rig not in self._given_up]
        for rig in own:
            if rig.job["exit_code"] or rig.job["reason"]:
                note(f"on {rig.name}, {ending(rig.job)}")
        if self._trouble:
            note(str(self._trouble))
        codes = [exit_code(rig.job) for rig in own]
        if codes and not any(codes):
            return 0
        # An agent whose connection breaks withdraws a part that has not started.
        if self._cancel_asked or (EXIT_CANCELLED in codes and not self._lost_touch):
            return EXIT_CANCELLED
        return next((code for code in codes if code not in (0, EXIT_NOT_RUN, EXIT_CANCELLED)), EXIT_NOT_RUN)


def go_quiet() -> None:
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nowhere, descriptor)


def run(group: RigGroup, detach: bool, as_json: bool) -> int:
    leader = Leader(group, sys.stderr if as_json else sys.stdout)
    leader.submit({})
    if detach:
        if as_json:
            print_json(leader.record())
        else:
            print(group.rigs[0].job["id"])
        sys.stdout.flush()
        if os.fork():
            os._exit(0)  # This leaves the connections open, as they are the child's now.
        os.setsid()
        go_quiet()
    code = leader.lead()
    if as_json:
        record = leader.record()
        if like := next((rig.job for rig in group.rigs if rig.job["exit_code"] == code), None):
            verdict = {"state": like["state"], "reason": like["reason"]}
        else:
            verdict = {"state": {0: "succeeded", EXIT_CANCELLED: "cancelled"}.get(code, "failed")}
        print_json({**record, **verdict, "exit_code": code})
    return code
