"""What a job is told of its caps."""

import pytest

from rigd.model.config import Config, GpuSettings, PowerSettings
from rigd.model.jobs import Request
from rigd.model.readings import Identity, Sensors, Sighting
from rigd.model.tuning import Setpoint
from rigd.model.values import CardId, PowerLimit
from rigd.policy.cards.states import Standing, describe
from rigd.policy.power import asks, jobs
from rigd.policy.power.governor import CardInput, Governor

IDENTITY = Identity(0, "GPU-0", "0000:01:00.0", "A", min_limit_w=100, max_limit_w=350, default_limit_w=350)


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        (PowerLimit("200 W"), "200 W from --power"),
        (PowerLimit("60%"), "210 W: 60% from --power"),
        (PowerLimit("90 W"), "100 W: 90 W from --power, clamped to this board's range of 100 to 350 W"),
        (PowerLimit("340 W"), "300 W from [power] limit, which --power cannot pass"),
        (Setpoint(250, "B", 450, job_id=1), "194 W from --power"),
    ],
)
def test_the_note_gives_the_cards_watts_once(limit, expected):
    seen = Sighting(IDENTITY.bus_id, 0, IDENTITY, Sensors(limit_w=350))
    ask = asks.of_job(
        IDENTITY, asks.JobUse(None, True, limit), Config(PowerSettings(PowerLimit("300 W"))), {}
    )
    governor = Governor()
    governor.look([CardInput(seen, ask, "job")], [], now=0)
    card = describe(seen, GpuSettings(CardId(seen.bus_id)), governor.caps[seen.bus_id], {}, Standing())
    assert jobs.notes(Request(power="auto"), [card]) == [f"Cap on card 0 (0000:01:00.0): {expected}."]
