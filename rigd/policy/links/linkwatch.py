"""Learns what each link does under load. An idle link slows down, which says nothing about it."""

from collections.abc import Mapping, Sequence

from rigd.model.links import Segment, SlotMemory
from rigd.model.readings import Sensors

LOADED_PERCENT = 50
LOADED_PSTATE = 2  # a desktop can keep a card half busy in P8, with its link at rest
SLOW_AFTER_S = 1.9  # a link takes a moment to speed up


def is_loaded(sensors: Sensors) -> bool:
    return (sensors.utilization_percent or 0) >= LOADED_PERCENT and (sensors.pstate or 0) <= LOADED_PSTATE


class LinkWatch:
    def __init__(self, slots: dict[str, SlotMemory]) -> None:
        self._slots = slots
        self._slow_since: dict[str, float] = {}
        self._widths: dict[str, int] = {}

    def observe(
        self, paths: Mapping[str, Sequence[Segment]], sensors: Mapping[str, Sensors], now: float
    ) -> None:
        """Learns from one sample. `paths` and `sensors` cover the cards that answer, by bus address."""
        working = {segment.place for b, path in paths.items() if is_loaded(sensors[b]) for segment in path}
        # Copies alone may not count as load, and wake a link all the same.
        in_use = working | {
            segment.place for b, path in paths.items() if sensors[b].processes for segment in path
        }
        for place, segment in {s.place: s for path in paths.values() for s in path}.items():
            memory = self._slots.setdefault(place, SlotMemory())
            self._follow_width(memory, segment, place in in_use, place in working)
            if segment.gen is None:
                continue
            # Its full speed proves itself at any time. A lower one has to last under load.
            full_gen = max(segment.expected_gen or 0, segment.best_gen or 0)
            if (full_gen and segment.gen >= full_gen) or segment.gen > (memory.loaded_gen or 99):
                self._slow_since.pop(place, None)
                self.prove(place, segment.gen, segment.width)
            elif place not in working:
                self._slow_since.pop(place, None)
            elif now - self._slow_since.setdefault(place, now) >= SLOW_AFTER_S:
                self.prove(place, segment.gen, segment.width)

    def prove(self, place: str, gen: int, width: int | None) -> None:
        """Records the speed and width that a link was seen to have under load."""
        memory = self._slots.setdefault(place, SlotMemory())
        memory.loaded_gen = gen
        memory.best_gen = max(gen, memory.best_gen or 0)
        memory.best_width = max(width or 0, memory.best_width or 0) or None
        if memory.accepted and memory.accepted_gen is None:
            memory.accepted_gen = gen

    def accept(self, path: Sequence[Segment]) -> None:
        for segment in path:
            gen, width = segment.loaded_gen, segment.working_width
            old = self._slots.get(segment.place, SlotMemory())
            earlier = (
                (old.unaccepted_gen, old.unaccepted_width) if old.accepted else (old.best_gen, old.best_width)
            )
            self._slots[segment.place] = SlotMemory(
                gen, width, True, gen, width, gen, old.resting_width, *earlier
            )

    def unaccept(self, path: Sequence[Segment]) -> bool:
        """Returns False if none of these links had been accepted."""
        accepted = [
            segment.place for segment in path if self._slots.get(segment.place, SlotMemory()).accepted
        ]
        for place in accepted:
            old = self._slots[place]
            self._slots[place] = SlotMemory(
                max(old.unaccepted_gen or 0, old.best_gen or 0) or None,
                max(old.unaccepted_width or 0, old.best_width or 0) or None,
                loaded_gen=old.loaded_gen,
                resting_width=old.resting_width,
            )
        return bool(accepted)

    def _follow_width(self, memory: SlotMemory, segment: Segment, in_use: bool, working: bool) -> None:
        if segment.width is None:
            return
        before, self._widths[segment.place] = self._widths.get(segment.place, segment.width), segment.width
        if before < segment.width and in_use:
            memory.resting_width = before
        elif before == segment.width == memory.resting_width and working:
            memory.resting_width = None
