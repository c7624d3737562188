"""The front ends' typed records say what the daemon sends and takes."""

import typing

import msgspec
import pytest
from msgspec import inspect

from rigd.client import Client, records
from rigd.model import energy, events, jobs, multirig, power, probes
from rigd.model.cards import Status
from rigd.policy.links.topology import Topology
from support.harness import cards_toml, eventually

# The records inside these are compared with them.
STRUCTS = {
    records.Status: Status,
    records.Topology: Topology,
    records.Preview: power.Preview,
    records.Probe: probes.Probe,
    records.Event: events.Event,
    records.Day: energy.Day,
    records.Forecast: jobs.Forecast,
    records.Request: jobs.Request,
    records.Offer: multirig.Offer,
    records.Seat: multirig.Seat,
}
CONFIG = (
    '[bench]\nauto = false\n[[circuit]]\nname = "a"\nvolts = 230\namps = 16\n[[notify]]\ncommand = ["true"]\n'
)


def shape(kind):
    """Returns the JSON that a type stands for, as a set of alternatives for each path of keys."""
    found = {}

    def visit(info, path):
        forms = found.setdefault(path, set())
        if isinstance(info, inspect.UnionType):
            for each in info.types:
                visit(each, path)
        elif isinstance(info, inspect.LiteralType):
            forms.update(("literal", value) for value in info.values)
        elif isinstance(info, inspect.CollectionType | inspect.TupleType):
            forms.add("list")
            for each in info.item_types if isinstance(info, inspect.TupleType) else [info.item_type]:
                visit(each, f"{path}[]")
        elif isinstance(info, inspect.DictType):
            forms.add("map")
            visit(info.value_type, f"{path}{{}}")
        elif isinstance(info, inspect.StructType | inspect.DataclassType | inspect.TypedDictType):
            forms.add("record")
            for field in info.fields:
                visit(field.type, f"{path}.{field.encode_name}")
        else:
            forms.add(type(info).__name__)

    visit(inspect.type_info(kind), "")
    return found


def differences(record, struct):
    """Returns the paths at which they differ. A record may say `str` where the Struct lists its words."""
    ours, theirs = shape(record), shape(struct)
    if "simulated" in record.__annotations__:
        theirs[".simulated"] = {"BoolType"}  # The handler adds it.
    for path in ours.keys() & theirs.keys():
        if "StrType" in ours[path]:
            theirs[path] = {"StrType" if isinstance(form, tuple) else form for form in theirs[path]}
    return sorted(path for path in ours.keys() | theirs.keys() if ours.get(path) != theirs.get(path))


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


def test_the_records_match_the_daemons(start):
    assert {record: differences(record, struct) for record, struct in STRUCTS.items()} == {
        record: [] for record in STRUCTS
    }
    checked = {records.Answer, *STRUCTS}
    for record, answer in answers(start(cards_toml(2), CONFIG)):
        check(answer, record)
        checked.add(record)
    reached = {inner for record in checked for inner in with_inner(record)}
    assert set(filter(typing.is_typeddict, vars(records).values())) - reached == set()


@pytest.mark.parametrize(
    ("hop", "found"),
    [
        ({"gen": int | None, "width": int | None}, []),
        ({"gen": int | None}, [".path[].width"]),
        ({"gen": int | None, "lanes": int | None}, [".path[].lanes", ".path[].width"]),
        ({"gen": int, "width": float | None}, [".path[].gen", ".path[].width"]),
    ],
)
def test_a_struct_that_drifts_is_noticed(hop, found):
    class Hop(typing.TypedDict):
        gen: int | None
        width: int | None

    class Card(typing.TypedDict):
        path: list[Hop]

    struct = msgspec.defstruct("Card", [("path", tuple[msgspec.defstruct("Hop", hop.items()), ...])])
    assert differences(Card, struct) == found


@pytest.mark.parametrize("answer", [{}, {"rig_file": None}, {"rig_file": "", "new": 1}])
def test_an_answer_that_drifts_is_noticed(answer):
    with pytest.raises((AssertionError, msgspec.ValidationError)):
        check({"simulated": True, **answer}, records.Capture)
