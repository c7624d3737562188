"""Names in braces within a command. What stands after a dollar sign is the shell's own."""

import re
from collections.abc import Iterable, Mapping

_PLACEHOLDER = re.compile(r"(?<!\$)\{([A-Za-z_][A-Za-z0-9_-]*)\}")


def names(words: Iterable[str]) -> list[str]:
    return [name for word in words if "{" in word for name in _PLACEHOLDER.findall(word)]


def fill(word: str, values: Mapping[str, object]) -> str:
    """Fills in the names that have a value, and leaves all others as they are."""
    return _PLACEHOLDER.sub(lambda found: str(values.get(found[1], found[0])), word)
