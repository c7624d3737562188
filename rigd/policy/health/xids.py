"""What each Xid means for the card. The classes follow NVIDIA's catalogue."""

from typing import Literal, NamedTuple

from rigd.model.health import XidCount

SAME_WITHIN_S = 3  # NVML and the kernel log both report an Xid, so reports this close count as one.
MOST_KEPT = 16
FELL_OFF = 79

# program: most often the program's own bug. companion: it follows another error. suspect: the card may be at
# fault. fatal: the card is quarantined, and its job is stopped. stall: like fatal, but a running job goes on,
# since a slow call from a monitor looks the same.
XidClass = Literal["program", "companion", "suspect", "stall", "fatal"]


class Meaning(NamedTuple):
    kind: XidClass
    words: str
    advice: str


_PROGRAM = (
    "Most often a bug in the program. If it follows this card from one program to another, suspect the card."
)
RESET = (
    "Reboot, or reset the card with rigd.socket and rigd.service stopped. If it returns, try another driver "
    "version, and take back any overclock."
)
POWER_AND_RISER = (
    "Power off. Reseat or swap its riser, check its power cables and the riser's, and try a lower cap or "
    "--clock: a supply that sags under a spike does this too."
)
_MEANINGS = {
    13: Meaning("program", "a graphics engine exception", _PROGRAM),
    31: Meaning("program", "a memory page fault", _PROGRAM),
    32: Meaning(
        "suspect", "a corrupt command stream", "Restart the job. If it repeats, run `rigctl bench` on it."
    ),
    43: Meaning("companion", "work was stopped", "Look for the error before it."),
    45: Meaning(
        "companion", "clean-up after an earlier error or a killed program", "Look for the error before it."
    ),
    48: Meaning("fatal", "an uncorrectable memory error", RESET),
    54: Meaning("fatal", "auxiliary power is not connected", "Power off, and check its power cables."),
    62: Meaning("fatal", "a microcontroller halted", RESET),
    63: Meaning(
        "suspect", "memory was remapped", "Reboot when it is free, or reset it while rigd is stopped."
    ),
    64: Meaning("fatal", "remapping memory failed", RESET),
    74: Meaning("suspect", "an NVLink error", "Power off, and reseat the NVLink bridge."),
    79: Meaning("fatal", "it fell off the bus", POWER_AND_RISER),
    94: Meaning("suspect", "a contained memory error", "Restart the job."),
    95: Meaning("fatal", "an uncontained memory error", RESET),
    109: Meaning("fatal", "a context switch timed out", RESET),
    119: Meaning("stall", "its firmware (GSP) timed out", RESET),
    120: Meaning("fatal", "its firmware (GSP) failed", RESET),
    154: Meaning("companion", "the driver recommends a recovery", "Look for the error before it."),
    158: Meaning("fatal", "a fatal timeout", RESET),
}


def meaning(code: int) -> Meaning:
    return _MEANINGS.get(code) or Meaning(
        "suspect", "an error that rigd does not know", "Look it up in NVIDIA's Xid catalogue."
    )


def count(seen: list[XidCount], code: int, detail: str | None, now_unix_s: float) -> None:
    earlier = next((entry for entry in seen if entry.code == code), None)
    if earlier is None:
        seen.append(XidCount(code, 1, now_unix_s, detail))
        del seen[:-MOST_KEPT]
        return
    if abs(now_unix_s - earlier.last_unix_s) > SAME_WITHIN_S:
        earlier.count, earlier.last_unix_s = earlier.count + 1, now_unix_s
    earlier.detail = earlier.detail or detail


def describe(entry: XidCount) -> str:
    words = f"Xid {entry.code} ({meaning(entry.code).words})"
    if entry.count > 1:
        words += f", {entry.count} times"
    if entry.detail:
        words += f": {entry.detail}"
    return words
