"""Reduces a stream of output to what a terminal would be left showing."""

import re

from rigd.runtime.jobfiles import LONGEST_LINE_BYTES

SETTLE_S = 0.2
# tqdm draws an inner bar by going down, drawing and going up again. Here it takes turns with the outer one.
_INNER_BAR = re.compile(rb"\n{1,8}(\r[^\n]{0,4096}?)(?:\x1b\[A)+")


def _last_frame(line: bytes) -> bytes:
    return line.rstrip(b"\r").rpartition(b"\r")[2]


class Lines:
    """Finished lines, with only the last frame of each progress bar, and the line still being drawn."""

    def __init__(self) -> None:
        self._rest = b""
        self._since = 0.0

    def feed(self, data: bytes, now: float) -> bytes:
        """Returns the lines that this finishes."""
        if not self._rest:
            self._since = now
        self._rest += data
        if b"\r" in self._rest:
            undecided = b"\n" in self._rest[: -len(data)]
            self._rest, inner_bars = _INNER_BAR.subn(rb"\1", self._rest.replace(b"\r\n", b"\n"))
            if b"\n" in self._rest and (inner_bars or not undecided):
                self._since = now
        return self._take(self._certain_bytes(), now)

    def settle(self, now: float) -> bytes:
        """Returns the lines that were kept back, once it is clear that no inner bar follows."""
        return self._take(self._rest.rfind(b"\n") + 1, now) if now - self._since >= SETTLE_S else b""

    def open_line(self, now: float) -> bytes:
        """Returns the unfinished line.

        A new one counts as empty for a moment, since its end often follows in a write of its own.
        """
        fresh = now - self._since < SETTLE_S and b"\r" not in self._rest
        return b"" if fresh else _last_frame(self._rest.partition(b"\n")[0])

    def _certain_bytes(self) -> int:
        before, newline, last = self._rest.rpartition(b"\n")
        start = before.rstrip(b"\n").rfind(b"\n") + 1
        may_go_up = last[:1] in (b"", b"\r") and b"\r" in before[start:] and len(self._rest) - start < 2**16
        return start if may_go_up else len(before) + len(newline)

    def _take(self, length: int, now: float) -> bytes:
        lines, rest = self._rest[:length], self._rest[length:]
        if b"\r" in lines:
            lines = b"\n".join(map(_last_frame, lines.split(b"\n")))
        if b"\r" in rest and b"\n" not in rest:
            ending = b"\r" if rest.endswith(b"\r") else b""
            rest = b"\r" + _last_frame(rest) + ending
        if len(rest) >= LONGEST_LINE_BYTES:
            lines, rest = lines + rest + b"\n", b""
        self._rest, self._since = rest, now if lines else self._since
        return lines
