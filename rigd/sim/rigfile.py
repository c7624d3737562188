"""The TOML that describes a simulated rig."""

from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, field

from rigd.errors import BadInput
from rigd.model import faultnames, tomlfile
from rigd.model.config import Circuit, require_unique
from rigd.model.readings import MAX_CARDS
from rigd.model.tomlfile import Table
from rigd.model.values import BusId, CardId, LinkSpec

BUILT_IN = Path(__file__).with_name("rigs")


class Model(NamedTuple):
    device_id: int
    memory_mib: int
    default_w: float
    min_w: float
    max_w: float
    idle_w: float
    tflops: float  # The nominal rate in fp32.
    max_gen: int
    max_width: int
    max_clock_mhz: int


MODELS = {
    "RTX 3060": Model(0x2504, 12288, 170, 100, 190, 12, 12.7, 4, 16, 2100),
    "RTX 3090": Model(0x2204, 24576, 350, 100, 350, 25, 35.6, 4, 16, 2100),
    "RTX 4060 Ti": Model(0x2805, 16380, 165, 100, 165, 8, 22.1, 4, 8, 3105),
    "RTX 4090": Model(0x2684, 24564, 450, 150, 450, 20, 82.6, 4, 16, 3105),
    "RTX 5060 Ti": Model(0x2D04, 16311, 180, 150, 180, 8, 23.7, 5, 8, 3090),
    "RTX 5090": Model(0x2B85, 32607, 575, 400, 575, 25, 104.8, 5, 16, 3090),
}
SENSORS = (
    "fan",
    "power",
    "energy",
    "limit",
    "clocks",
    "temperature",
    "utilization",
    "processes",
    "events",
    "traffic",
)

Watts = Annotated[float, Meta(ge=10, le=2000)]


def _check_faults(faults: tuple[str, ...], of_card: bool) -> None:
    for name, _, value in (fault.partition(" ") for fault in faults):
        try:
            faultnames.check(name, of_card, value or None)
        except BadInput as error:
            raise ValueError(f"faults: {error.cause[:-1]}; {error.advice[:-1]}") from None


class Device(Table, frozen=True):
    """A card or a switch in a slot.

    The slot is one of the switch that `behind` names, or else a root port of its own.
    """

    bus_id: BusId
    link: LinkSpec  # What the slot can do.
    trained: LinkSpec | None = None  # What it gets under load, if a bad riser makes that less.
    behind: str | None = None
    numa_node: Annotated[int, Meta(ge=0, le=63)] | None = None
    port: BusId | None = None
    # The rate of copies, if that is less than its link would carry.
    gb_per_s: Annotated[float, Meta(gt=0, le=1000)] | None = None
    acs: bool = False
    aer: bool = True


class Switch(Device, frozen=True, kw_only=True):
    name: str
    hidden: bool = False  # True if sysfs does not show it, as with the uplink of Intel's chipsets.


class CardSpec(Device, frozen=True, kw_only=True):
    model: Annotated[str, Meta(max_length=64)]
    uuid: CardId | None = None  # Without one, it follows from the address and the model.
    driver: Annotated[str, Meta(pattern=r"^[\w-]*$")] = "nvidia"
    slot: Annotated[str, Meta(pattern=r"^\w[^/\0]{0,63}$")] | None = None
    nvlink: BusId | None = None
    faults: tuple[str, ...] = ()
    memory_mib: Annotated[int, Meta(ge=1, le=2**22)] | None = None
    max_gen: Annotated[int, Meta(ge=1, le=6)] | None = None
    max_width: Literal[1, 2, 4, 8, 12, 16, 32] | None = None
    default_w: Watts | None = None
    min_w: Watts | None = None
    max_w: Watts | None = None
    desktop_mib: Annotated[int, Meta(ge=0)] = 0  # a card that drives a screen keeps its link speed up
    unsupported: tuple[str, ...] = ()
    curve: Literal["amp", "fp32"] = "amp"
    # The relative standard deviation of each step's time and each second's draw.
    noise: Annotated[float, Meta(ge=0, le=0.2)] = 0

    def __post_init__(self) -> None:
        _check_faults(self.faults, True)
        if self.uuid and not self.uuid.startswith("GPU-"):
            raise ValueError(f"uuid: {self.uuid} is a bus address; give a UUID that starts with GPU-")
        if self.model not in MODELS and not self.memory_mib:
            raise ValueError(
                f"no model is called {self.model!r}; choose from {', '.join(MODELS)}, or give memory_mib"
            )
        if unknown := set(self.unsupported) - set(SENSORS):
            raise ValueError(f"no sensor is called {unknown.pop()!r}; choose from {', '.join(SENSORS)}")
        board = self.board
        if not board.min_w <= board.default_w <= board.max_w:
            raise ValueError("default_w is outside min_w to max_w; correct one of the three")

    @property
    def board(self) -> Model:
        model = MODELS.get(self.model, MODELS["RTX 3090"])
        return model._replace(
            memory_mib=self.memory_mib or model.memory_mib,
            max_gen=self.max_gen or model.max_gen,
            max_width=self.max_width or model.max_width,
            default_w=self.default_w or model.default_w,
            min_w=self.min_w or model.min_w,
            max_w=self.max_w or model.max_w,
        )


class Rig(Table, frozen=True):
    cards: Annotated[tuple[CardSpec, ...], Meta(min_length=1, max_length=MAX_CARDS)] = field(name="card")
    switches: tuple[Switch, ...] = field(default=(), name="switch")
    circuits: tuple[Circuit, ...] = field(default=(), name="circuit")
    # The NVML functions of a card that are absent, as in an older driver.
    missing_functions: tuple[str, ...] = ()
    driver_version: Annotated[str, Meta(max_length=32)] = "580.82.07"
    p2p: bool = False  # True if the cards have P2P, as with a patched driver.
    faults: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        _check_faults(self.faults, False)
        card_ports = {card.port for card in self.cards}  # Cards may share one, as in a virtual machine.
        names = (
            *(device.bus_id for device in self.devices),
            *(each.port for each in self.switches),
            *card_ports,
        )
        require_unique("bus_id", filter(None, names))
        require_unique("card.uuid", (card.uuid for card in self.cards if card.uuid))
        for card in (card for circuit in self.circuits for card in circuit.gpus):
            CardId.parse(card)  # The names of cards are in the configuration.
        require_unique("switch.name", (switch.name for switch in self.switches))
        above: set[str | None] = {None}
        for device in self.devices:
            if device.behind not in above:
                raise ValueError(f"behind: no switch is called {device.behind!r}; declare it first")
            if isinstance(device, Switch):
                above.add(device.name)

    @property
    def devices(self) -> tuple[Device, ...]:
        return (*self.switches, *self.cards)


def load_rig(name_or_file: str) -> Rig:
    built_in = {path.stem: path for path in sorted(BUILT_IN.glob("*.toml"))}
    path = built_in.get(name_or_file, Path(name_or_file))
    if not path.exists():
        raise BadInput(
            f"there is no simulated rig {name_or_file!r}.", f"Give {', '.join(built_in)} or a file."
        )
    return tomlfile.load(path, Rig)
