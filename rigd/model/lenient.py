"""Takes the values of a file as people type them: in quotes, with a unit, in either letter case."""

import re
import unicodedata
from typing import Any

from msgspec import inspect

_WATTS: dict[str, float] = {"w": 1, "watt": 1, "watts": 1, "kw": 1000}
_SHARE = {"%": 0.01}
# The units that may follow a number, with their factors, by the last word of the key.
_UNITS: dict[str, dict[str, float]] = {
    "volts": {"v": 1, "vac": 1, "volt": 1, "volts": 1},
    "amps": {"a": 1, "amp": 1, "amps": 1},
    "watts": _WATTS,
    "w": _WATTS,
    "c": {"c": 1, "°c": 1},
    "s": {"s": 1, "sec": 1, "seconds": 1, "min": 60, "minutes": 60, "h": 3600, "hours": 3600},
    "days": {"d": 1, "day": 1, "days": 1},
    "mib": {"mib": 1, "mb": 1, "gib": 1024, "gb": 1024},
    "mhz": {"mhz": 1, "ghz": 1000},
    "kwh": {"kwh": 1},
    "max": {"%": 1},
    "gib": {"gib": 1, "gb": 1},
    **dict.fromkeys(("derate", "efficiency", "headroom", "noise"), _SHARE),
}
_TRUTHS = {"true": True, "yes": True, "false": False, "no": False}


def without_commas(typed: str) -> str:
    """Takes the commas in "1,600" for thousands, and the one in "0,30" for a decimal point."""
    if re.match(r"[1-9][0-9]{0,2}(,[0-9]{3})+(?![0-9,])", typed):
        return typed.replace(",", "")
    return typed.replace(",", ".", 1)


def _without_currency(typed: str) -> str:
    """Strips the currency and "per kWh". Cents stay, and so are refused: prices are in whole units."""
    amount = "".join(each for each in typed if each == "¢" or unicodedata.category(each) != "Sc")
    return re.sub(r"^[A-Z]{3}|[A-Z]{3}$", "", re.sub(r"(?i)\s*(/|per)\s*kwh\s*$", "", amount).strip())


def _number(key: str, typed: str, whole: bool) -> object:
    plain = (_without_currency(typed) if key.startswith("price") else typed).strip()
    if key.startswith("price") and re.fullmatch(r"[1-9][0-9]{0,2},[0-9]{3}", plain):
        return typed  # Some currencies have such prices with a thousands mark, and others with a decimal one.
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]{1,12})?)\s*(\S*)", without_commas(plain).lower())
    units = {"": 1, **_UNITS.get("" if "_per_" in key else key.rpartition("_")[2], {})}
    if not (match and match[2] in units):
        return typed
    number = round(float(match[1]) * units[match[2]], 9)
    return int(number) if whole and number == int(number) else number


def _in_order(point: list[Any]) -> list[Any]:
    """Puts the temperature of a fan curve's point first, if its units say that it stands second."""
    first, second = (str(each).strip().lower() for each in point)
    return point[::-1] if first.endswith("%") or second.endswith("c") else point


def normalise(value: Any, kind: inspect.Type, key: str = "") -> Any:
    """Converts a value to the type of its field.

    What it cannot read it leaves as it is, so that the check which follows can name it.
    """
    match kind, value:
        case inspect.UnionType(types=(first, *_)), _:
            return normalise(value, first, key)
        case inspect.StructType(fields=fields), dict():
            kinds = {field.encode_name: field.type for field in fields}
            return {
                name: normalise(each, kinds[name], name) if name in kinds else each
                for name, each in value.items()
            }
        case inspect.VarTupleType(item_type=inspect.FloatType() as item), [_, _] if key == "curve":
            return [
                normalise(*each) for each in zip(_in_order(value), (item, item), ("c", "max"), strict=True)
            ]
        case inspect.VarTupleType(item_type=item), list():
            return [normalise(each, item, key) for each in value]
        case inspect.VarTupleType(), str() if key in ("gpus", "days"):
            return [each for each in value.split(",") if each.strip()]
        case inspect.IntType() | inspect.FloatType(), str():
            return _number(key, value, isinstance(kind, inspect.IntType))
        case inspect.IntType(), float() if value.is_integer():
            return int(value)
        case inspect.BoolType(), str():
            return _TRUTHS.get(value.strip().lower(), value)
        case inspect.LiteralType(values=allowed), str():
            return next((each for each in allowed if str(each) == value.strip().lower()), value)
    return value
