"""Stores a past that was not recorded here. Only the simulator makes one."""

import sqlite3
import time

from rigd.daemon.history.recorder import Recorder
from rigd.daemon.store import energytables, eventtable, historytables
from rigd.daemon.store.store import Store
from rigd.model.history import Boot, Past


def store_past(store: Store, recorder: Recorder, past: Past) -> None:
    """Puts the boots before all that are known, and adds the jobs, the events and the energy."""
    first = recorder.boots[0].number - len(past.boots)
    boots = [
        Boot(number, "", 0, each.start_unix_s, each.length_s, each.after)
        for number, each in enumerate(past.boots, first)
    ]

    def write(database: sqlite3.Connection) -> None:
        energy = energytables.Unsaved()
        for boot, given in zip(boots, past.boots, strict=True):
            for step_s, start_s, frame in given.frames:
                historytables.add(database, step_s, boot, [(start_s, historytables.encode(frame, boot))])
                day = time.strftime("%F", time.localtime(boot.start_unix_s + start_s))
                energy.cards[day] += frame.cards_used
                energy.wall[day] += frame.wall_used
            historytables.roll_up(database, boot, historytables.END_S)
            historytables.save_boot(database, boot)
        energytables.add(database, energy)
        for event in past.events:
            eventtable.save(database, event)

    store.run(write)
    recorder.boots[:0] = boots
    if past.jobs:
        store.add_jobs(past.jobs)
        store.save_jobs((job, None) for job, _ in past.jobs)
