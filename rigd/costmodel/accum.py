"""The --accum setting. It is apart from the cost model, so that rigctl starts without importing that."""

from rigd.errors import BadInput

DEFAULT_EFFICIENCY = 0.9
DEFAULT_MAX_ACCUM = 4  # Time to a loss has been measured up to this k; see docs/performance.md.


def parse_accum(value: str) -> int | None:
    """Returns k, or None for 'auto'."""
    word = value.strip().lower()
    if word in ("auto", "off"):
        return None if word == "auto" else 1
    if not (word.isdecimal() and len(word) < 100) or int(word) < 1:
        raise BadInput(f"{value!r} is no accumulation setting.", "Give auto, off or a whole number from 1.")
    return int(word)
