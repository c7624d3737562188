"""`Loop.load` resumes from what `Loop.save` wrote, and runs no code from a file."""

import argparse
import array
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import io
import math
import os
import pathlib
import pickle
import random
import re
import subprocess
import threading
import types
import typing
import zipfile

import numpy as np
import pytest
import torch

from rigd.errors import BadInput
from rigd.train import Loop, checkpoint


class Phase(enum.Enum):
    WARM = 1
    DECAY = "two"


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Best(typing.NamedTuple):
    step: int
    loss: float


@dataclasses.dataclass
class Settings:
    class Mode(enum.Enum):
        MIN = 0

    rate: float
    mode: Mode


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    rate: float


@dataclasses.dataclass
class Deleting:
    path: str

    def __del__(self):
        pathlib.Path(self.path).touch()


class Meter:
    def __init__(self, total):
        self.total = total

    def read(self):
        return self.total


class Part:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Calls:
    """Pickles as any call."""

    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@pytest.fixture
def file(tmp_path):
    checkpoint._warn.cache_clear()
    return tmp_path / "saved.pt"


def loaded(file, fresh=None):
    checkpoint.restore(file, {"part": (part := Part(fresh))})
    return part.state


def rewrite(file, change):
    """Changes the pickle inside a checkpoint."""
    with zipfile.ZipFile(io.BytesIO(file.read_bytes())) as old, zipfile.ZipFile(file, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith("data.pkl") else old.read(name))


def test_a_run_with_a_numpy_schedule_resumes_exactly(file):
    def train(steps):
        torch.manual_seed(0)
        model, batches = torch.nn.Linear(4, 1), list(torch.randn(6, 2, 4))
        optimizer = torch.optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / 10))
        loop = Loop(model, lambda batch: model(batch).square().mean())
        loop.load(file, optimizer=optimizer, schedule=schedule)
        for step in loop.steps(batches):
            optimizer.step()
            schedule.step()
            if step.number == steps:
                break
        loop.save(file, optimizer=optimizer, schedule=schedule)
        loop.close()
        return model.weight.tolist(), schedule.get_last_lr()

    whole = train(6)
    file.unlink()
    assert train(3) != whole == train(6)


VALUES = [
    *(
        np.float64(0.5),
        np.float32(1),
        np.int64(3),
        np.bool_(True),
        np.complex64(1j),
        np.str_("a"),
        np.str_(""),
    ),
    *(np.datetime64("2026-01-02T03:04"), np.timedelta64(3, "s"), np.dtype(">f4"), np.float32),
    *(np.arange(6.0).reshape(2, 3), np.asfortranarray(np.arange(6).reshape(2, 3)), np.zeros((0, 2))),
    *(np.array(1.5), np.array(["ab", "c"]), np.array([[1, "a"], [None, [2]]], dtype=object)),
    np.ones(2, [("a", "i4"), ("b", "f8", (2,))]),
    *(collections.defaultdict(list, a=[1]), collections.deque([1, 2], 5), collections.Counter("aab")),
    *(
        {1, 2},
        frozenset({3}),
        b"\xff",
        b"",
        bytearray(b"a"),
        1j,
        range(3),
        slice(1, 2),
        array.array("d", [1]),
    ),
    *(pathlib.Path("/a/b"), argparse.Namespace(rate=np.float64(1)), types.SimpleNamespace(a=1)),
    *(datetime.datetime(2026, 1, 2, tzinfo=datetime.timezone.utc), datetime.timedelta(1), math.inf),
    *(
        decimal.Decimal("0.1"),
        fractions.Fraction(1, 3),
        {Phase.WARM: Phase.DECAY},
        Access.READ | Access.WRITE,
    ),
    *(Best(1, np.float32(2)), Settings(0.1, Settings.Mode.MIN), Frozen(0.1)),
    *(torch.bfloat16, torch.device("cpu"), torch.Size([2]), torch.nn.Parameter(torch.ones(2))),
    *(torch.eye(2).to_sparse(), torch.ones(2).to(torch.float8_e4m3fn)),
]


@pytest.mark.parametrize(
    "save", [checkpoint.write, lambda file, states: torch.save(states, file)], ids=["now", "released"]
)
def test_ordinary_values_come_back_as_they_were(file, save, capsys):
    save(file, {"part": VALUES})
    for now, before in zip(loaded(file), VALUES, strict=True):
        assert (type(now), repr(now)) == (type(before), repr(before))
        assert not isinstance(now, np.ndarray) or now.flags.writeable
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("module", [b"numpy.core", b"numpy._core"])
def test_the_names_of_numpy_1_and_2_both_load(file, module):
    torch.save({"part": [np.float64(2), np.arange(3)]}, file)
    rewrite(file, lambda data: data.replace(b"numpy._core", b"numpy.core").replace(b"numpy.core", module))
    scalar, values = loaded(file)
    assert (scalar, values.tolist()) == (2, [0, 1, 2])


def test_random_generators_go_on_where_they_were(file):
    def draw(python, legacy, new, philox, own, python_state, legacy_state):
        (second := random.Random()).setstate(python_state)
        (third := np.random.RandomState()).set_state(legacy_state)
        drawn = [each.random() for each in (python, legacy, new, philox, second, third)]
        return drawn, legacy.normal(), torch.rand(1, generator=own).item()

    generators = [random.Random(1), np.random.RandomState(2), np.random.default_rng(3)]
    generators += np.random.Generator(np.random.Philox(4)), torch.Generator().manual_seed(5)
    generators += random.Random(6).getstate(), np.random.RandomState(7).get_state()
    draw(*generators)
    checkpoint.write(file, {"part": generators})
    assert draw(*loaded(file)) == draw(*generators)


def test_shared_values_and_a_models_metadata_are_kept(file):
    model, history = torch.nn.BatchNorm1d(2).state_dict(), collections.deque()
    history.append(history)
    checkpoint.write(file, {"part": [model, model["weight"][:1], history, history]})
    now, view, first, second = loaded(file)
    assert now._metadata == model._metadata and view.data_ptr() == now["weight"].data_ptr()
    assert first is second is first[0]


def test_functions_stay_those_of_the_script(file, capsys):
    def state(step):
        counts = collections.defaultdict(lambda: collections.defaultdict(lambda: step))
        functions = [math.cos, lambda: step, functools.partial(max, step), Meter(step).read, Meter]
        return {"step": step, "functions": functions, "counts": counts, "options": argparse.Namespace(f=abs)}

    saved, fresh = state(7), state(0)
    saved["counts"]["a"]["b"] += 1
    checkpoint.write(file, {"part": saved, "other": state(1)})
    now = loaded(file, fresh)
    assert (now["step"], now["functions"], now["options"].f) == (7, fresh["functions"], abs)
    assert (now["counts"]["a"]["b"], now["counts"]["c"]["d"], capsys.readouterr().err) == (8, 0, "")
    with pytest.raises(BadInput, match=r"part\['functions'\]\[0\] holds .* math.cos"):
        loaded(file, {})


@pytest.mark.parametrize("saved", [math.cos, functools.partial(math.cos), Meter(1).read])
def test_a_function_that_is_not_the_saved_one_gets_a_warning(file, saved, capsys):
    checkpoint.write(file, {"part": {"f": saved}})
    assert loaded(file, {"f": math.sin}) == {"f": math.sin}
    assert re.search(r"part\['f'\] was (cos|read) in the checkpoint, and stays sin", capsys.readouterr().err)


def test_what_cannot_be_saved_is_named_once_and_the_rest_is_kept(file, capsys):
    class Local:
        pass

    for step in (1, 2):
        checkpoint.write(file, {"part": {"step": step, "lock": threading.Lock(), "own": Local()}})
    lock, own = capsys.readouterr().err.splitlines()
    assert "part['lock'] is a lock, which cannot be saved" in lock and "part['own'] is a Local" in own
    assert loaded(file, {"lock": "mine", "own": 1}) == {"step": 2, "lock": "mine", "own": 1}


def test_a_class_of_ones_own_is_named_at_the_first_save_and_loads_once_it_is_declared_safe(file, capsys):
    checkpoint.write(file, {"part": {"meters": [Meter(np.float32(3))]}})
    with pytest.raises(BadInput) as refusal:
        loaded(file)
    for message in (capsys.readouterr().err, str(refusal.value)):
        assert "part['meters'][0] holds a" in message and f"add_safe_globals([{__name__}.Meter])" in message
    before = torch.serialization.get_safe_globals()[:]
    torch.serialization.add_safe_globals([Meter])
    try:
        assert loaded(file)["meters"][0].total == 3
    finally:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(before)


def harmful(mark):
    """Returns values whose unpickling makes the file `mark`, or takes bytes for a pointer."""
    touch, rebuild = f"touch {mark}", torch._tensor._rebuild_from_type_v2
    objects, reconstruct = np.dtype(object), np.zeros(1).__reduce__()[:2]
    return [
        Calls(os.system, (touch,)),
        Calls(eval, (f"open({str(mark)!r}, 'w')",)),
        Calls(subprocess.Popen, (touch.split(),)),
        Calls(rebuild, (os.system, int, (touch,), None)),
        Calls(rebuild, (functools.partial(os.system), int, (touch,), None)),
        Calls(Deleting, (), {"path": str(mark)}),
        collections.deque([np.array([Calls(os.system, (touch,))], dtype=object)]),
        Calls(np.ndarray, ((1,), objects, b"\1" * 8)),
        Calls(*reconstruct, (1, (1,), objects, False, b"\1" * 8)),
        Calls(np.float64(1).__reduce__()[0], (objects, b"\1" * 8)),
    ]


@pytest.mark.parametrize("part", ["part", "not loaded"])
def test_a_harmful_pickle_is_refused_by_its_key(file, part):
    for value in harmful(mark := file.with_name("mark")):
        torch.save({"first": {"a": 2}, "part": {}} | {part: {"x": value}}, file)
        parts = {"first": Part({"a": 1}), "part": Part({"x": print})}
        with pytest.raises(BadInput, match=rf"{part}\['x'\].* holds "):
            checkpoint.restore(file, parts)
        assert not mark.exists() and parts["first"].state == {"a": 1}


def test_a_file_cannot_call_the_scripts_own_functions_or_reach_beyond_its_state(file):
    called, rebuild = [], torch._tensor._rebuild_from_type_v2
    shared = [print, int, ("called",), None]
    torch.save({"part": {"f": shared, "x": Calls(rebuild, (rebuild, int, shared, None))}}, file)
    with pytest.raises(BadInput):
        loaded(file, {"f": [called.append]})
    torch.save({"part": {"f": {"__globals__": {"os": {"system": print}}}}}, file)
    with pytest.raises(BadInput):
        loaded(file, {"f": loaded})
    assert called == []


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "kind", ["empty", "cut short", "bad pickle", "plain pickle", "old format", "script", "list"]
)
def test_a_file_that_is_no_checkpoint_is_refused(file, kind):
    torch.save(
        [1] if kind == "list" else {"part": torch.ones(2000)},
        file,
        _use_new_zipfile_serialization=kind != "old format",
    )
    if kind == "script":
        torch.jit.save(torch.jit.script(torch.nn.Identity()), file)
    elif kind == "bad pickle":
        rewrite(file, lambda data: data[:-4] + b"\xff")
    elif kind in (
        contents := {"empty": b"", "cut short": file.read_bytes()[:-30], "plain pickle": pickle.dumps({})}
    ):
        file.write_bytes(contents[kind])
    with pytest.raises(BadInput, match=r"is damaged|holds no 'part'"):
        loaded(file)
