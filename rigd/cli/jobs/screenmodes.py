"""Follows the modes that a job's output switches on in a terminal, so that they can be switched off."""

import re

_SWITCH = re.compile(rb"\x1b\[\?([0-9;]{1,40})([hl])")
# The cursor keys' mode, the second screen, the mouse, focus and bracketed paste are off by default.
_USUAL = dict.fromkeys(b"1 47 1047 1049 1000 1002 1003 1004 1006 2004".split(), b"l") | {b"25": b"h"}


class ScreenModes:
    def __init__(self) -> None:
        self._now = dict(_USUAL)
        self._tail = b""

    def follow(self, output: bytes) -> None:
        for numbers, state in _SWITCH.findall(self._tail + output):
            self._now |= dict.fromkeys(_USUAL.keys() & numbers.split(b";"), state)
        self._tail = (self._tail + output)[-48:]

    def undoing(self) -> bytes:
        changed = (mode for mode, state in _USUAL.items() if self._now[mode] != state)
        return b"".join(b"\x1b[?" + mode + _USUAL[mode] for mode in changed) + b"\x1b[m"
