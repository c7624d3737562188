"""Addresses, power limits and links, as people and tools spell them."""

import ipaddress
import re
import unicodedata

from rigd.base.pcifiles import LINK_WIDTHS
from rigd.costmodel.steptime import LANE_GB_PER_S
from rigd.model.lenient import without_commas

_BUS_ID = re.compile(r"(?:pci:)?(?:([0-9a-f]{1,8}):)?([0-9a-f]{2}):([0-9a-f]{2})(?:\.([0-7]))?")
_UUID = re.compile(r"gpu-([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})")
_LIMIT = re.compile(r"([0-9]+(?:\.[0-9]+)?)\s*(w|watts?|%)?")
_LINK = re.compile(r"(?:pcie)?\s*(?:gen)?\s*([0-9])(?:\.0)?\s*x\s*([0-9]{1,2})")


def parse_bus_id(spelling: str) -> str | None:
    """Returns the sysfs spelling of an address from NVML, lspci, sysfs or an Xid line."""
    match = _BUS_ID.fullmatch(spelling.strip().lower())
    if not match:
        return None
    domain, bus, device, function = match.groups("0")
    return f"{int(domain, 16):04x}:{bus}:{device}.{function}"


def parse_card_id(spelling: str) -> str | None:
    """Returns a bus address or a UUID as rigd spells it, or None if it is neither."""
    match = _UUID.fullmatch(spelling.strip().lower())
    return f"GPU-{match[1]}" if match else parse_bus_id(spelling)


class BusId(str):
    @classmethod
    def parse(cls, value: object) -> "BusId":
        if not (bus_id := parse_bus_id(str(value))):
            raise ValueError(f'{value!r} is no bus address; write it like "0000:01:00.0"')
        return cls(bus_id)


class CardRef(str):
    """A card as `gpus` lists it: by bus address, UUID, or the name that a [[gpu]] gives it."""

    @classmethod
    def parse(cls, value: object) -> "CardRef":
        if isinstance(value, str) and is_name(value):
            return cls(value.strip())
        if str(value).strip().lower() == "all":
            raise ValueError("'all' names no card; list the cards, or leave gpus out of the only such table")
        return cls(CardId.parse(value))


class CardId(CardRef):
    @classmethod
    def parse(cls, value: object) -> "CardId":
        if not (card_id := parse_card_id(str(value))):
            raise ValueError(
                f'{value!r} is no bus address or UUID; indices can change, so write it like "0000:01:00.0"'
            )
        return cls(card_id)


def is_name(word: str) -> bool:
    """Returns False for a word that --gpus would read as something else."""
    word = word.strip()
    return not (
        "," in word or word.lower() == "all" or word.replace("-", "").isdigit() or parse_card_id(word)
    )


def fold_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()


class PowerLimit(str):
    """A limit in watts, like '240 W', or as a share of a card's default, like '55%'."""

    @classmethod
    def parse(cls, value: object) -> "PowerLimit":
        match = _LIMIT.fullmatch(without_commas(str(value).strip().lower()))
        if not match:
            raise ValueError(f"{value!r} is no power limit; write it like 240, 240W or 55%")
        amount = float(match[1])
        if match[2] == "%":
            if not 10 <= amount <= 200:
                raise ValueError(f"no card runs at {amount:g}% of its default; give 10% to 200%")
            return cls(f"{amount:g}%")
        if 10_000 <= amount <= 2_000_000:
            raise ValueError(f"no card draws {amount:.0f} W; if that is milliwatts, write {amount / 1000:g}")
        if not 10 <= amount <= 2000:
            raise ValueError(
                f"no card has a limit of {amount:g} W; give 10 to 2000 watts, or a share like 55%"
            )
        return cls(f"{amount:g} W")

    @property
    def given_w(self) -> float | None:
        """Returns the limit if it is in watts, and None if it is a share."""
        return self.watts(None)

    def watts(self, default_w: float | None) -> float | None:
        """Returns the limit in watts, or None if it is a share of a default that is unknown."""
        if not self.endswith("%"):
            return float(self.removesuffix(" W"))
        return None if default_w is None else default_w * float(self[:-1]) / 100


class LinkSpec(str):
    """A PCIe link's speed and width, like 'gen4 x4'."""

    @classmethod
    def parse(cls, value: object) -> "LinkSpec":
        match = _LINK.fullmatch(str(value).strip().lower())
        if not match or int(match[1]) not in LANE_GB_PER_S or int(match[2]) not in LINK_WIDTHS:
            raise ValueError(f'{value!r} is no PCIe link; write it like "gen4 x4"')
        return cls(f"gen{match[1]} x{int(match[2])}")

    @property
    def gen(self) -> int:
        return int(self[3])

    @property
    def width(self) -> int:
        return int(self.partition("x")[2])


class Endpoint(str):
    """An IP address with a port, like '127.0.0.1:9835' or '[::1]:9835'."""

    @classmethod
    def parse(cls, value: object) -> "Endpoint":
        host, _, port = str(value).strip().lower().rpartition(":")
        try:
            address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host.strip("[]"))
            if "%" in host or not (port.isascii() and 0 < int(port) < 2**16):
                raise ValueError
        except ValueError:
            raise ValueError(f'{value!r} is no address with a port; write it like "127.0.0.1:9835"') from None
        return cls(f"[{address}]:{int(port)}" if address.version == 6 else f"{address}:{int(port)}")

    @property
    def address(self) -> tuple[str, int]:
        host, _, port = self.rpartition(":")
        return host.strip("[]"), int(port)
