"""The text of a row. It is the standard library's JSON, which can carry arguments that are not UTF-8.

A list of jobs to follow is stored as spans of ids. Otherwise one sweep after another would take the
product of their sizes.
"""

import functools
import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from rigd.base import text
from rigd.errors import BadInput
from rigd.model.jobs import Job, Order
from rigd.model.tomlfile import parse_value

T = TypeVar("T")
_SPANS = "after_spans"


class DamagedRecord(sqlite3.DatabaseError):
    pass


def dump(record: object) -> str:
    return json.dumps(msgspec.to_builtins(record, enc_hook=str))


def dump_job(job: Job) -> str:
    fields = msgspec.to_builtins(job, enc_hook=str)
    _fold(fields)
    return json.dumps(fields)


def dump_order(order: Order) -> str:
    """Refuses an order that could not be read back. Its values have passed checks, but not all its parts."""
    fields = msgspec.to_builtins(order, enc_hook=str)
    _fold(fields["request"])
    try:
        msgspec.convert({**fields, "request": _without_spans(fields["request"])}, Order, dec_hook=parse_value)
    except (ValueError, msgspec.ValidationError) as error:
        raise BadInput(f"the job cannot be stored: {error}.", "Correct that value.") from None
    return json.dumps(fields)


def load(stored: str, record: type[T]) -> T:
    try:
        fields = json.loads(stored)
        if record in (Job, Order):
            _unfold(fields if record is Job else fields["request"])
        return msgspec.convert(fields, record, dec_hook=parse_value)
    except (ValueError, TypeError, KeyError, RecursionError, msgspec.ValidationError) as error:
        raise DamagedRecord(f"a stored {record.__name__} cannot be read ({error})") from None


def readable(rows: Iterable[tuple[int, str]], record: type[T]) -> Iterator[tuple[int, T]]:
    """Yields each row's key with its record, and skips the damaged rows."""
    for key, stored in rows:
        with suppress(DamagedRecord):
            yield key, load(stored, record)


def _fold(fields: dict[str, Any]) -> None:
    if after := fields.pop("after", None):
        fields[_SPANS] = _spans(tuple(after))


def _unfold(fields: dict[str, Any]) -> None:
    if _SPANS in fields:
        fields["after"] = [each for first, last in fields.pop(_SPANS) for each in range(first, last + 1)]


def _without_spans(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name != _SPANS}


_spans = functools.lru_cache(maxsize=1)(text.spans)  # The jobs of a sweep follow the same ones.
