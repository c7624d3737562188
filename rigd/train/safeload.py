"""Loads the ordinary values that torch's `weights_only` refuses, without running code that a file names.

torch's list of safe classes cannot be extended to these: its unpickler fills no defaultdict or deque, and
it would hand NumPy a state that nobody has checked. So a file is read in two stages. Unpickling only records
the calls that the file asks for. `_Builder` then makes those that are on a list, and refuses the rest by key.
No module is imported for a file, and a function is never taken from one: the script's own stays in its place.
"""

import argparse
import array
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import inspect
import pathlib
import pickle
import random
import sys
import types
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar

import torch
from torch import _weights_only_unpickler

from rigd.train import numpyload

Key = tuple[object, ...]  # The way to a value: the part's name, and then keys, indices and attributes.
# Returns the script's present value at a key. It also gets the saved function's name, if that has one.
Current = Callable[[Key, str | None], object]

_PATHS = (pathlib.PosixPath, pathlib.PurePosixPath)
_PLAIN_CLASSES: tuple[type, ...] = (
    *(bool, int, float, complex, str, bytes, bytearray, range, slice),
    *(tuple, list, dict, set, frozenset, array.array),
    *(collections.Counter, collections.OrderedDict, collections.defaultdict, collections.deque),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone),
    *(decimal.Decimal, fractions.Fraction, argparse.Namespace, types.SimpleNamespace),
    *(random.Random, torch.Generator, *_PATHS),
)
# What a pickle calls to make a bound method, a partial, and the placeholder for a value that was not saved.
_LEFT_TO_THE_SCRIPT = ("builtins.getattr", "functools.partial", "builtins.object")
# The special methods that a dataclass or a named tuple has without defining any. Loading calls no others.
_GENERATED_METHODS = {
    f"__{name}__"
    for name in (
        *("init", "post_init", "new", "repr", "hash", "eq", "lt", "le", "gt", "ge", "replace"),
        *("setattr", "delattr", "getstate", "setstate", "getnewargs", "annotate_func"),
        *("class_getitem", "init_subclass"),
    )
}
_ARGUMENT, _FACTORY = object(), object()  # In a key: an argument of a call, and a defaultdict's factory.


class Unloadable(Exception):
    def __init__(self, key: Key, problem: str, own_class: str | None = None) -> None:
        super().__init__(f"{describe(key)} {problem}")
        self.own_class = own_class  # A class that the user could declare safe.


def describe(key: Key) -> str:
    """Returns a key as Python would spell it, like `optimizer['param_groups'][0]`."""
    steps = [step for step in key if step is not _ARGUMENT and step is not _FACTORY]
    return str(steps[0]) + "".join(f"[{step!r}]" for step in steps[1:]) if steps else "its content"


class _Call:
    """A call that a pickle asks for. Each class or function that it names becomes a subclass of this."""

    module: ClassVar[str]
    qualname: ClassVar[str]
    arguments: tuple[Any, ...]
    is_called: bool  # False if the pickle asks only for `__new__`.
    state: Any
    items: list[Any]
    pairs: list[tuple[Any, Any]]

    def __new__(cls, *arguments: Any) -> Any:
        if cls.name() == "builtins.getattr" and _is_name(outer := arguments[0]):  # a nested class or a member
            return _name(outer.module, f"{outer.qualname}.{arguments[1]}")
        call = super().__new__(cls)
        call.arguments, call.is_called, call.state, call.items, call.pairs = arguments, False, None, [], []
        return call

    def __init__(self, *_: Any) -> None:
        self.is_called = True

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs.append((key, value))

    def extend(self, items: list[Any]) -> None:
        self.items += items

    @classmethod
    def name(cls) -> str:
        return f"{cls.module}.{cls.qualname}"

    @classmethod
    def find(cls) -> Any:
        """Returns the object of this name if its module has been imported. It runs no `__getattr__`."""
        found: Any = sys.modules.get(cls.module)
        for part in cls.qualname.split("."):
            members: Mapping[str, Any] = found.__members__ if isinstance(found, enum.EnumMeta) else {}
            found = members[part] if part in members else inspect.getattr_static(found, part, None)
        return found


def _name(module: str, qualname: str) -> type[_Call]:
    return type("Name", (_Call,), {"module": module, "qualname": qualname})


def _is_name(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, _Call)


def _function_name(saved: Any) -> str | None:
    """Returns the `__name__` of a pickled function, of a bound method, or of the function in a partial."""
    if _is_name(saved):
        return None if saved.name() == "builtins.object" else str(saved.qualname.rpartition(".")[2])
    if not (isinstance(saved, _Call) and saved.name() in _LEFT_TO_THE_SCRIPT and saved.arguments):
        return None
    return (
        str(saved.arguments[1]) if saved.name() == "builtins.getattr" else _function_name(saved.arguments[0])
    )


def _is_plain_record(kind: Any) -> bool:
    """Returns True for a dataclass or named tuple that has no special methods of its own, like `__del__`."""
    if not isinstance(kind, type):
        return False
    if not (hasattr(kind, "_fields") if issubclass(kind, tuple) else dataclasses.is_dataclass(kind)):
        return False
    attributes = (each for base in kind.__mro__ if base not in (object, tuple) for each in vars(base).items())
    methods = {name for name, value in attributes if name.startswith("__") and inspect.isroutine(value)}
    return methods <= _GENERATED_METHODS


def _identity(value: object, key: Key) -> tuple[int, bool]:
    """Arguments share nothing with other values, so that none of the script's functions reaches a call."""
    return id(value), _ARGUMENT in key


class _Builder:
    def __init__(self, current: Current) -> None:
        self._current = current
        self._built: dict[tuple[int, bool], Any] = {}  # By `_identity`, so that shared values stay shared.
        self._allowed: dict[str, Any] = {
            **{f"{kind.__module__}.{kind.__name__}": kind for kind in _PLAIN_CLASSES},
            # Python 3.13 alone has these in pathlib._local.
            **{
                f"{module}.{kind.__name__}": kind
                for kind in _PATHS
                for module in ("pathlib", "pathlib._local")
            },
            "_codecs.encode": str.encode,  # Bytes are pickled as text.
            **_weights_only_unpickler._get_allowed_globals(),
            **_weights_only_unpickler._get_user_allowed_globals(),
        }

    def build(self, value: Any, key: Key) -> Any:
        if (identity := _identity(value, key)) in self._built:
            return self._built[identity]
        if _is_name(value):
            return self._named(value, key)
        if isinstance(value, _Call):
            return self._called(value, key)
        if type(value) is dict:
            return self._fill(self._built.setdefault(identity, {}), [], list(value.items()), key)
        if type(value) is list:
            return self._fill(self._built.setdefault(identity, []), value, [], key)
        if type(value) in (tuple, set, frozenset):
            return self._built.setdefault(identity, type(value)(self._fill([], list(value), [], key)))
        return value

    def _fill(self, target: Any, items: list[Any], pairs: list[tuple[Any, Any]], key: Key) -> Any:
        for index, item in enumerate(items):
            target.append(self.build(item, (*key, index)))
        for name, item in pairs:
            name = self.build(name, (*key, _ARGUMENT))
            target[name] = self.build(item, (*key, name))
        return target

    def _named(self, name: type[_Call], key: Key) -> Any:
        if name.name() in self._allowed:
            return self._allowed[name.name()]
        found, numpy = name.find(), sys.modules.get("numpy")
        if isinstance(found, enum.Enum) or (
            numpy and any(found is each for each in numpy.sctypeDict.values())
        ):
            return found
        return self._from_script(name, key, f"the class or function {name.name()}")

    def _from_script(self, saved: Any, key: Key, what: str) -> Any:
        if _ARGUMENT not in key:
            with suppress(LookupError, AttributeError, TypeError):
                return self._current(key, _function_name(saved))
        raise Unloadable(key, f"holds {what}, and the script has no value there to take its place")

    def _called(self, call: _Call, key: Key) -> Any:
        if call.name() in _LEFT_TO_THE_SCRIPT:
            return self._from_script(call, key, "a function, or a value that could not be saved")
        try:
            return self._built.setdefault(_identity(call, key), self._make(call, key))
        except Unloadable:
            raise
        except Exception as error:
            raise Unloadable(key, f"holds a {call.name()} that cannot be rebuilt ({error})") from None

    def _make(self, call: _Call, key: Key) -> Any:
        name, kind = call.name(), call.find()
        if (build := numpyload.BUILDERS.get(name)) and (numpy := sys.modules.get("numpy")):
            inner = (*key, _ARGUMENT)
            named = (each.name() if _is_name(each) else self.build(each, inner) for each in call.arguments)
            return build(numpy, tuple(named), self.build(call.state, inner))
        if name in self._allowed:
            return self._make_allowed(self._allowed[name], call, key)
        if isinstance(kind, enum.EnumMeta):
            return kind(*self._arguments(call, key)[:1])
        if not _is_plain_record(kind):
            own_class = name if isinstance(kind, type) or not call.is_called else None
            raise Unloadable(key, f"holds a {name}, and loading that could run code", own_class)
        if issubclass(kind, tuple):
            return tuple.__new__(kind, self.build(call.arguments, key))
        record = self._built[_identity(call, key)] = object.__new__(kind)
        state = self.build(call.state, key)
        if isinstance(state, list):  # A frozen dataclass with slots pickles only its values.
            state = (None, dict(zip((field.name for field in dataclasses.fields(kind)), state, strict=True)))
        _set_attributes(record, state)
        return record

    def _arguments(self, call: _Call, key: Key) -> list[Any]:
        step = _FACTORY if call.name() == "collections.defaultdict" else _ARGUMENT
        return [self.build(each, (*key, step)) for each in call.arguments]

    def _make_allowed(self, maker: Any, call: _Call, key: Key) -> Any:
        arguments = self._arguments(call, key)
        made = self._built[_identity(call, key)] = (
            maker(*arguments) if call.is_called else maker.__new__(maker, *arguments)
        )
        if (call.items or call.pairs or call.state is not None) and not self._is_allowed(type(made)):
            raise TypeError(f"it would change a {type(made).__name__}")
        self._fill(made, call.items, call.pairs, key)
        if call.state is not None:
            state = self.build(call.state, key)
            made.__setstate__(state) if hasattr(made, "__setstate__") else _set_attributes(made, state)
        return made

    def _is_allowed(self, kind: type) -> bool:
        return any(kind is each for each in self._allowed.values())


def _set_attributes(target: object, state: Any) -> None:
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    if attributes:
        vars(target).update(attributes)
    for name, value in (slots or {}).items():
        slot = inspect.getattr_static(type(target), name)
        if not isinstance(slot, types.MemberDescriptorType):
            raise TypeError(f"{name} is not one of its slots")
        slot.__set__(target, value)


def value_at(value: Any, key: Key) -> Any:
    """Follows a key through containers and instances' own attributes. The key comes from a file."""
    for step in key:
        if step is _FACTORY:
            value = value.default_factory
        elif isinstance(value, Mapping | Sequence):
            value = value[step]  # type: ignore[call-overload]
        elif isinstance(value, type | types.ModuleType):
            raise TypeError("classes and modules are not state")
        else:
            value = vars(value)[step]
    return value


def pickle_module(current: Current) -> Any:
    """Returns a `pickle_module` for torch.load."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) == ("torch.storage", "UntypedStorage"):  # torch resolves the typed ones.
                return torch.serialization.StorageType("ByteStorage")
            return _name(*NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name)))

        def load(self) -> Any:
            return _Builder(current).build(super().load(), ())

    return types.SimpleNamespace(__name__=__name__, Unpickler=Unpickler)
