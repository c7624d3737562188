"""The front ends' typed records say what the daemon sends and takes."""

import runpy
import typing
from pathlib import Path

import msgspec
import pytest

from rigd.client import Client, records
from support.harness import cards_toml, eventually

CONFIG = (
    '[bench]\nauto = false\n[[circuit]]\nname = "a"\nvolts = 230\namps = 16\n[[notify]]\ncommand = ["true"]\n'
)


@pytest.fixture(scope="module")
def generator():
    return runpy.run_path(str(Path(__file__).parents[2] / "tools/generate_records.py"))


def check(answer, record):
    """Raises for a missing key or a wrong type. Converting drops unknown keys, so those compare unequal."""
    assert msgspec.convert(answer, record) == answer


def answers(rig):
    """Yields each answer that a handler puts together, with its record."""
    client, request = Client(str(rig.socket)), {"command": ["echo", "up"], "launcher": "none"}
    call = client.call
    yield records.Submitted, (job := call("POST", "jobs", {**request, "env": rig.env()}))
    yield records.JobAnswer, call("GET", f"jobs/{job['id']}/wait")
    yield records.JobList, call("GET", "jobs")
    yield records.LossCurve, call("GET", f"jobs/{job['id']}/loss")
    yield records.LogFrame, next(client.frames(job["id"]))
    part = {"command": ["true"], "hosts": ["a", "b"], "python": "python3"}
    yield records.OfferAnswer, call("POST", "plan/offer", part)
    part_id = call("POST", "jobs", part)["id"]
    yield records.Reserved, call("POST", f"jobs/{part_id}/reserve", {"seconds": 10})
    yield records.JobAnswer, call("POST", f"jobs/{part_id}/cancel")
    yield records.Changed, call("POST", "jobs/cancel", {"ids": [part_id, 99]})
    yield records.Status, call("GET", "status")
    yield records.Forecast, call("POST", "plan", request)
    yield records.Power, call("GET", "power")
    yield records.Preview, call("POST", "power/preview", {"limit": 200})
    yield records.History, call("GET", "history")
    eventually(lambda: call("GET", "energy")["days"])
    yield records.Energy, call("GET", "energy")
    yield records.ReportAnswer, call("GET", "report")
    yield records.Processes, call("GET", "ps")
    yield records.Events, call("GET", "events")
    yield records.Health, call("GET", "health")
    yield records.Topology, call("GET", "topo")
    yield records.Bench, call("GET", "bench")
    yield records.Identified, call("POST", "gpus/identify", {"gpus": "0", "seconds": 0})
    yield records.CardPasts, call("GET", "gpus/history", gpus="0")
    yield records.Capture, call("GET", "capture")
    yield records.NvmlSurvey, call("POST", "selftest/nvml")
    yield records.Deliveries, call("POST", "notify/test")
    yield records.Reloaded, call("POST", "reload")
    yield records.ProbeAnswer, (probe := call("POST", "probes", {"kind": "links"}))
    yield records.ProbeAnswer, call("POST", f"probes/{probe['id']}/cancel")
    yield records.AcceptPreview, call("POST", "gpus/accept", {"gpus": "0", "preview": True})
    yield records.Messages, call("POST", "gpus/drain", {"gpus": "0"})


def with_inner(kind):
    """Yields a type and all the types inside it."""
    yield kind
    inner = kind.__annotations__.values() if typing.is_typeddict(kind) else typing.get_args(kind)
    for each in inner:
        yield from with_inner(each)


def test_the_generated_records_are_up_to_date(generator):
    assert generator["TARGET"].read_text() == generator["generate"](), "Run `make records`."


def test_the_records_match_the_daemons_answers(start):
    checked = {records.Answer, records.Request, records.Seat}
    for record, answer in answers(start(cards_toml(2), CONFIG)):
        check(answer, record)
        checked.add(record)
    reached = {inner for record in checked for inner in with_inner(record)}
    assert set(filter(typing.is_typeddict, vars(records).values())) - reached == set()


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (typing.Annotated[int, msgspec.Meta(ge=1)] | None, "int | None"),
        (tuple[float, ...], "list[float]"),
        (tuple[str, int, int], "list[int | str]"),
        (dict[int, frozenset[str]], "dict[str, list[str]]"),
        (typing.Literal["a", "b"] | None, "Literal['a', 'b'] | None"),
    ],
)
def test_a_field_gets_the_type_that_it_has_in_json(generator, kind, expected):
    assert generator["Module"]().annotation(msgspec.inspect.type_info(kind)) == expected


def test_two_records_of_one_name_are_refused(generator):
    first, second = (msgspec.defstruct("Hop", [("gen", kind)]) for kind in (int, str))
    with pytest.raises(ValueError, match="named Hop"):
        generator["Module"]().annotation(msgspec.inspect.type_info(tuple[first, second]))


@pytest.mark.parametrize("answer", [{}, {"rig_file": None}, {"rig_file": "", "new": 1}])
def test_an_answer_that_drifts_is_noticed(answer):
    with pytest.raises((AssertionError, msgspec.ValidationError)):
        check({"simulated": True, **answer}, records.Capture)
