"""The faults of a simulated rig, as `rigctl sim` and rig files name them."""

import difflib

from rigd.errors import BadInput

# What each fault does, and its default value, which is None if it takes no value.
OF_CARDS: dict[str, tuple[str, str | None]] = {
    "link": ("its link trains at this", "gen1 x1"),
    "slow": ("it moves only these GB/s, whatever its link says", "2"),
    "corrupt": ("copies to it come back changed", None),
    "aer": ("correctable errors on its port, so many a second", "50"),
    "aer-log": ("the same, where only firmware sees them and logs them", "50"),
    "aer-fatal": ("one fatal error on its port", None),
    "given-up": ("a fatal error, from which the kernel cannot recover it", None),
    "dpc": ("its port cuts the link off, and does not bring it back", None),
    "iommu": ("the IOMMU blocks its copies, in the words of amd or intel", "amd"),
    "replays": ("PCIe replays, so many a second", "50"),
    "xid": ("this Xid; with 79 it also falls off the bus", "79"),
    "reset": ("the driver asks for a reset of it", None),
    "lost": ("NVML says that it is lost", None),
    "fragile": ("it falls off the bus under load", None),
    "bad-slot": ("whichever card is in its slot falls off the bus under load", None),
    "unknown": ("every NVML call fails with error 999", None),
    "hung": ("every NVML call hangs", None),
    "missing": ("it leaves the PCI bus", None),
    "bar": ("it gets no address space, and so no driver", None),
    "hidden": ("the driver has it and NVML does not list it, as in a container without it", None),
    "open-module": ("the driver's open module does not support it", None),
    "legacy": ("it is too old for the driver, like a GT 710", None),
    "vfio": ("vfio-pci takes it for a virtual machine, once nothing has it open", None),
    "emulated": ("its port is QEMU's, and claims Gen4 x32", None),
    "tunnel": ("it is behind a USB4 tunnel, whose port shows Gen1 x1", None),
    "garbled": ("its name is not UTF-8", None),
    "stuck": ("it stays in P8 at 210 MHz under load", None),
    "sensor": ("its power sensor reads these watts, and it slows itself", "588"),
    "counter": ("its energy counter runs at half speed", None),
    "desktop": ("an idle desktop holds these MiB", "2560"),
    "thermal": ("thermal slowdown while its core is cool", None),
    "hot": ("its core is hotter by these degrees, and slows under load", "20"),
    "dust": ("it runs hotter by these degrees, which in a made-up history it did not a month ago", "10"),
    "restless": ("it stays in P0 at these watts while nothing runs on it", "112"),
    "fan": ("its second fan stands still below this percent, by default always", "101"),
    "brake": ("the power brake", None),
    "drift": ("another tool sets this limit", "300"),
    "mobile": ("its limit can be neither read nor set, although it has a range", None),
    "deaf": ("writes to it succeed and change nothing", None),
    "denied": ("writes to it need root", None),
}
OF_HOST: dict[str, tuple[str, str | None]] = {
    "mismatch": ("the driver's library is upgraded, and new processes fail", None),
    "reboot": ("a fatal error in the driver ends CUDA on every card", None),
    "stall": ("one call holds the driver's lock, and every card falls silent", None),
    "shm": ("/dev/shm has only these MiB", "64"),
    "container": ("rigd runs in a container", None),
    "remove-ipc": ("logind removes shared memory at logout", None),
    "cuda-dead": ("CUDA does not start although NVML answers, as after a suspend", None),
    "nccl-hang": ("all-reduce hangs unless P2P is off", None),
    "nccl-cumem": ("NCCL fails unless NCCL_CUMEM_HOST_ENABLE is 0", None),
    "nccl-broken": ("NCCL does not start, as after losing a card", None),
    "flood": ("the kernel logs so many lines a second", "10000"),
}
# What each change to the rig does, and how many cards it takes.
MOVES: dict[str, tuple[str, int]] = {
    "swap": ("two cards trade risers, at the next start of rigd", 2),
    "move": ("a card goes to an empty slot, at the next start", 1),
    "bridge": ("two cards share one bridge, as in a virtual machine, at the next start", 2),
    "renumber": ("every bus number rises by one, as with a new NVMe drive, at the next start", 0),
    "add": ("a card is plugged in now, of the given model or else like the first", 0),
}
HISTORY = "history"  # In place of a fault, this makes up the rig's past.
USUAL_DAYS, MOST_DAYS = 31, 400


def takes_cards(name: str) -> bool:
    return MOVES[name][1] > 0 if name in MOVES else name not in (*OF_HOST, HISTORY)


def parse_days(value: str | None) -> int:
    digits = (value or str(USUAL_DAYS)).lower().removesuffix("days").removesuffix("d").strip()
    if not (digits.isdecimal() and len(digits) < 9 and 1 <= int(digits) <= MOST_DAYS):
        raise BadInput(f"history takes 1 to {MOST_DAYS} days, not {value!r}.", "See `rigctl sim --help`.")
    return int(digits)


def check(name: str, has_cards: bool, value: str | None) -> str:
    """Checks a fault's name and arguments, and returns its value or else its default."""
    known = OF_CARDS | OF_HOST
    if name not in known:
        close = difflib.get_close_matches(name, known, n=1)
        raise BadInput(
            f"there is no fault {name!r}.",
            f"Did you mean {close[0]}?" if close else "See `rigctl sim --help`.",
        )
    if has_cards != (name in OF_CARDS):
        whose = "the whole rig, and takes no card" if has_cards else "a card, and needs one"
        raise BadInput(f"{name} is a fault of {whose}.", "See `rigctl sim --help`.")
    default = known[name][1]
    if value is not None and default is None:
        raise BadInput(f"{name} takes no value.", f"Leave {value!r} out.")
    return value or default or ""
