"""Joins one machine's part of a job to the others, and keeps watch on them.

It meets them through torchrun's c10d rendezvous, whose store the ranks then use too. A cut cable closes no
connection, so the parts also trade heartbeats there.
"""

import itertools
import json
import os
import socket
import threading
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
    DynamicRendezvousHandler,
    RendezvousTimeout,
)

from rigd.errors import EXIT_NOT_RUN, EXIT_TIMED_OUT
from rigd.runtime import jobfiles
from rigd.runtime.sidecars import SupervisorPipe
from rigd.runtime.unedited.entry.loopback import store_options

BEAT_S = 0.25
SILENCE_S = 20
LINGER_S = 3  # How long the others get to read the verdict before the store goes.


class Rendezvous:
    def __init__(self, supervisor: SupervisorPipe) -> None:
        self._supervisor = supervisor
        self._meeting: jobfiles.Meeting = supervisor.orders
        self._names, self._own = self._meeting["names"], self._meeting["position"]
        self._heard_at: dict[int, float] = {}
        self._concluded = threading.Event()
        self._store: Any = None

    def run(self) -> None:
        # Any call to the store may hang, so this thread makes none.
        store_thread = threading.Thread(target=self._use_store, daemon=True)
        store_thread.start()
        while not self._supervisor.done.wait(BEAT_S):
            now = time.monotonic()
            if silent := [place for place, at in list(self._heard_at.items()) if now - at > SILENCE_S]:
                # Without the first, which has the store, all seem silent.
                name = self._names[min(silent) if self._own == 0 or self._answered(now) else 0]
                self._conclude(EXIT_NOT_RUN, f"{name} has not answered for {SILENCE_S} s")
        store_thread.join(LINGER_S)

    def _answered(self, now: float) -> bool:
        return now - self._heard_at[0] < SILENCE_S / 2

    def _conclude(
        self, exit_code: int, reason: str, stop: jobfiles.Stop | None = None, **details: bool
    ) -> None:
        """Tells the supervisor the first verdict only. `details` are optional keys of an outcome."""
        if not self._concluded.is_set():
            self._concluded.set()
            self._supervisor.tell(verdict={**jobfiles.outcome(exit_code, reason, stop), **details})

    def _use_store(self) -> None:
        try:
            self._meet()
        except Exception as error:  # torch raises a dozen kinds
            self._conclude(EXIT_NOT_RUN, self._why_not_met(error))
            return
        try:
            self._trade_heartbeats()
            self._store.add("left", 1)
            while self._own == 0 and self._store.add("left", 0) < len(self._names):
                time.sleep(BEAT_S / 5)
        except (RuntimeError, ValueError):
            self._conclude(EXIT_NOT_RUN, f"the connection to {self._names[0]} was lost")

    def _meet(self) -> None:
        meeting, size = self._meeting, len(self._names)
        patience, leads = timedelta(seconds=meeting["patience_s"]), self._own == 0
        # By itself the store would listen on every interface.
        listener = socket.create_server((meeting["listen"], meeting["port"])).detach() if leads else None
        tcp_store: Any = getattr(dist, "TCPStore")  # noqa: B009 (torch's stubs do not export it)
        self._store = getattr(dist, "PrefixStore")(  # noqa: B009
            f"rigd-{meeting['run_id']}",
            tcp_store(
                meeting["address"],
                meeting["port"],
                is_master=leads,
                timeout=patience,
                wait_for_workers=False,
                master_listen_fd=listener,
                **store_options(),
            ),
        )
        self._store.set(f"offer{self._own}", json.dumps([torch.__version__, meeting["offer"]]))
        self._store.set(f"beat{self._own}", json.dumps([-1, None]))
        # Without this, torch would open a second store.
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        self._rendezvous = DynamicRendezvousHandler.from_backend(
            meeting["run_id"],
            self._store,
            C10dRendezvousBackend(self._store, meeting["run_id"]),
            min_nodes=size,
            max_nodes=size,
            local_addr=f"{self._own:06}",  # torch ranks the machines by this.
            timeout=RendezvousTimeout(join=patience),
        )
        self._rendezvous.next_rendezvous()
        versions, offers = zip(*self._read("offer"), strict=True)
        for name, version in zip(self._names, versions, strict=True):
            if version != versions[0]:
                raise ValueError(f"{name} has torch {version}, and {self._names[0]} has {versions[0]}")
        self._heard_at = dict.fromkeys(range(size), time.monotonic())
        self._supervisor.tell(offers=offers)

    def _why_not_met(self, error: Exception) -> str:
        meeting = self._meeting
        where, said = f"{meeting['address']}:{meeting['port']}", str(error).partition("\n")[0][:200]
        if self._store is None:
            what = "cannot listen on" if self._own == 0 else f"cannot reach {self._names[0]} at"
            return f"{self._names[self._own]} {what} {where}: {said}"
        with suppress(RuntimeError):
            if absent := [name for n, name in enumerate(self._names) if not self._store.check([f"offer{n}"])]:
                return f"{', '.join(absent[:8])} did not come to {where} within {meeting['patience_s']:g} s"
        return f"the rendezvous at {where} failed: {said}"

    def _read(self, key: str) -> list[Any]:
        return list(map(json.loads, self._store.multi_get([f"{key}{n}" for n in range(len(self._names))])))

    def _trade_heartbeats(self) -> None:
        beats: dict[int, int] = {}
        for own_beat in itertools.count():
            self._store.set(f"beat{self._own}", json.dumps([own_beat, self._supervisor.ending]))
            words = self._read("beat")
            for place, (beat, ending) in enumerate(words):
                if beats.get(place) != beat:
                    beats[place], self._heard_at[place] = beat, time.monotonic()
                if ending and ending["exit_code"]:
                    self._follow(self._names[place], ending)
            if all(ending for _, ending in words):
                self._conclude(0, "")
            if self._concluded.wait(BEAT_S):
                return

    def _follow(self, name: str, ending: jobfiles.Outcome) -> None:
        if ending["stop"] == "timed_out":
            self._conclude(EXIT_TIMED_OUT, ending["reason"], "timed_out")
        elif ending["stop"]:
            reason = f"its part on {name} was stopped"
            self._conclude(EXIT_NOT_RUN, reason, peer_stopped=True, ctrl_c=ending.get("ctrl_c", False))
        else:
            self._conclude(int(ending["exit_code"]), f"on {name}, {ending['reason']}")


def main() -> None:
    Rendezvous(SupervisorPipe()).run()
    os._exit(0)  # torch's own clean-up would wait for machines that are gone.
