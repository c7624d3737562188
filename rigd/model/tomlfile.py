"""Reads a TOML file into a record, with errors that name the file and the key or line."""

import difflib
import re
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import msgspec.inspect
import tomli

from rigd.errors import BadInput
from rigd.model import lenient

T = TypeVar("T")

_TYPE_WORDS = {
    "int": "a whole number",
    "float": "a number",
    "str": "text in quotes",
    "bool": "true or false",
    "array": "a list",
    "object": "a table",
}
# Web pages and word processors put in spaces and quotes that only look right.
_PLAIN = str.maketrans("\u00a0\u202f\u2018\u2019\u201c\u201d\u201e", '  \'\'"""', "\u200b")
_MARKDOWN_FENCE = re.compile(r"\s*```\w*\s*")


class Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A table in a file that people write, where an unknown key is most likely a typing error."""


def load(path: Path, record: type[T], check: Callable[[T], None] = lambda _: None) -> T:
    """Reads a file into a record. `check` raises a ValueError if the record is wrong as a whole."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}.", "Check the path.") from None
    try:
        document = _parse(re.split(r"\r\n?|\n", content.decode("utf-8-sig")))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}: line {line} is not UTF-8.", "Save the file as UTF-8.") from None
    except tomli.TOMLDecodeError as error:
        last_line = f"at line {len(content.splitlines())}, the last"
        problem = str(error).replace("at end of document", last_line)
        quote = (
            'A value with a unit or a colon goes in quotes, like "240 W"; true and false are in lower case.'
        )
        bare = problem.startswith(("Invalid value", "Expected newline", "Unclosed array"))
        raise BadInput(f"{path}: {problem}.", quote if bare else "Correct the TOML on that line.") from None
    try:
        document = lenient.normalise(document, msgspec.inspect.type_info(record))
        loaded = msgspec.convert(document, record, dec_hook=parse_value)
        check(loaded)
    except (msgspec.ValidationError, ValueError) as error:
        raise _explain(path, record, str(error)) from None
    return loaded


def parse_value(kind: Any, value: object) -> object:
    """Builds one of the types in values.py. It is the `dec_hook` for msgspec."""
    return kind.parse(value)


def _parse(lines: list[str]) -> dict[str, Any]:
    """Parses TOML. On lines that do not parse, it first undoes what copying from a web page does."""
    while True:
        try:
            return tomli.loads("\n".join(lines))
        except tomli.TOMLDecodeError as error:
            found = re.search(r"at line (\d+)", str(error))
            number = int(found[1]) - 1 if found else len(lines) - 1
            plain = "" if _MARKDOWN_FENCE.fullmatch(lines[number]) else lines[number].translate(_PLAIN)
            if plain == lines[number]:
                raise
            lines[number] = plain


def _explain(path: Path, record: type, message: str) -> BadInput:
    problem, _, place = message.partition(" - at `$.")
    place = place.rstrip("`")
    # People count the tables of a file from one.
    key = re.sub(r"\[(\d+)\]", lambda match: f" #{int(match[1]) + 1}", place)
    where = f"{path}: {key}" if key else str(path)
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", problem, re.DOTALL):
        if place.startswith("circuit") and re.fullmatch(r"(max_|budget_)?w(atts?)?", unknown[1].lower()):
            # The key that looks most like it, other_watts, means the opposite.
            return BadInput(f"{where}: unknown key {unknown[1]!r}.", "Give the breaker's volts and amps.")
        known = _keys_at(record, place)
        close = difflib.get_close_matches(unknown[1].lower(), known, n=1)
        advice = f"Did you mean {close[0]!r}?" if close else f"The keys there are {', '.join(known)}."
        return BadInput(f"{where}: unknown key {unknown[1]!r}.", advice)
    if missing := re.fullmatch(r"Object missing required field `(.*)`", problem):
        return BadInput(f"{where}: the key {missing[1]!r} is missing.", "Add it.")
    if problem.startswith("Expected `array`, got `object`"):
        return BadInput(f"{where}: there can be several of these.", f"Write [[{key}]], with double brackets.")
    if problem.endswith("of length >= 1"):
        return BadInput(f"{where}: it is empty.", "Fill it in.")
    if re.search(r"(watts|_w)$", place) and "<=" in problem:
        return BadInput(f"{where}: that is too many watts.", "If it is in milliwatts, divide it by 1000.")
    if re.search(r"(derate|efficiency|headroom)$", place) and "<" in problem:
        return BadInput(f"{where}: that is more than the whole.", 'Write a share like 0.8, or "80%".')
    if place.endswith("fan_max"):
        return BadInput(f"{where}: that is no fan speed.", 'Write 20% to 100%, like "50%".')
    if "curve" in place and problem.startswith("Expected"):
        advice = (
            'Give each point a temperature in C and a speed in percent, like [[50, 30], ["70 C", "60%"]].'
        )
        return BadInput(f"{where}: that cannot be read as a fan curve.", advice)
    if place.endswith("price_per_kwh") and problem.endswith("got `str`"):
        advice = "Write it in whole units of the currency, without a comma, like 0.30."
        return BadInput(f"{where}: that is no price, or could be read as two.", advice)
    if problem.startswith("Expected"):
        problem = re.sub(r"`(\w+)[^`]*`", lambda match: _TYPE_WORDS.get(match[1], match[1]), problem)
        problem = "e" + problem[1:]
    cause, _, fix = problem.partition("; ")
    return BadInput(f"{where}: {cause}.", f"{fix[0].upper()}{fix[1:]}." if fix else "Correct that value.")


def _keys_at(record: Any, place: str) -> list[str]:
    for name in re.findall(r"[a-z_]+", place):
        record = next(field.type for field in msgspec.structs.fields(record) if field.encode_name == name)
        while inner := typing.get_args(record):
            record = inner[0]
    return [field.encode_name for field in msgspec.structs.fields(record)]
