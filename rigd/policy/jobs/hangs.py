"""Finds the rank that a job's other ranks wait for, and says where each of them is.

A rank waits if it has a collective that is unfinished, or that another rank has not started. The ranks that
do not wait are the culprits.
"""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from rigd.base import text
from rigd.model.jobs import Stall
from rigd.policy.jobs.observation import Observations
from rigd.runtime.reports import Observation

T = TypeVar("T")

SILENT_S = 10  # A rank that is this late and has reported nothing cannot even run its thread.
MOST_CHARACTERS = 600
_FRAME = re.compile(r'^ *File "(.*)", line (\d{1,9}),? in (\S+)', re.MULTILINE)
_PACKAGE = re.compile(r"/(site|dist)-packages/")
_NOT_THE_SCRIPT = re.compile(r"^<|/lib(64)?/python3[.\dt]*/|/rigd/(runtime|train|sim)/")
_PATCH_FILE = re.compile(r"/rigd/(runtime|sim)/|/torch/_dynamo/eval_frame\.py$")
_COLLECTIVES_FILE = re.compile(r"/torch/distributed/(distributed_c10d|rendezvous)\.py$")
_LEAVES_THE_GROUP = ("destroy_process_group", "_shutdown_backend")
_COLLECTIVE_WORDS = re.compile(r"(all|reduce)_?(reduce|gather|scatter|to_all)")


class _Frame(NamedTuple):
    file: str
    line: str
    function: str

    def __str__(self) -> str:
        place = f"{os.path.basename(self.file)}:{self.line}"
        return f"at {place}" if self.function == "<module>" else f"in {self.function} ({place})"


@dataclass(frozen=True)
class Ranks:
    """What a job's ranks on this machine have left in its folder."""

    observed: Observations
    dumps: Mapping[int, str]  # faulthandler's output, from the ranks that cannot run Python
    expected: Collection[int] = ()  # the ranks that should have reported

    @property
    def answering(self) -> Observations:
        """Leaves out the frozen ranks, whose reports are out of date."""
        return {number: each for number, each in self.observed.items() if number not in self.dumps}

    def stack(self, number: int) -> str | None:
        """Returns the stack of the rank's main thread, with the most recent call last."""
        if dump := self.dumps.get(number):
            frames = _FRAME.findall(dump.rpartition("(most recent call first)")[2])  # That thread comes last.
            own = (each for each in reversed(frames) if not _PATCH_FILE.search(each[0]))
            return "".join(f'  File "{file}", line {line}, in {name}\n' for file, line, name in own)
        return self.observed[number].stack if number in self.observed else None

    def frames(self, number: int) -> list[_Frame]:
        return [_Frame(*each) for each in _FRAME.findall(self.stack(number) or "")]


@dataclass(frozen=True)
class Hang:
    culprits: tuple[int, ...]  # empty if all ranks wait, or if none does
    summary: str
    is_uneven: bool  # True if some ranks have left the training loop after fewer steps than others


def name_ranks(numbers: Iterable[int]) -> str:
    ordered = sorted(numbers)
    return f"ranks {ordered[0]} and {ordered[1]}" if len(ordered) == 2 else text.numbered("rank", ordered)


def explain(ranks: Ranks) -> Hang:
    return _explain(ranks, _find_waits(ranks), is_over=False)


def explain_timeout(ranks: Ranks, reporter: int | None) -> Hang:
    """Describes the last moments of a job in which this rank's collective has timed out."""
    waits = _find_waits(ranks)
    if reporter is not None and reporter not in waits:
        alike = (
            each
            for each in ranks.observed
            if ranks.frames(each) and ranks.frames(each) == ranks.frames(reporter)
        )
        waits |= dict.fromkeys((reporter, *alike), "a collective")
    return _explain(ranks, waits, is_over=True)


def _explain(ranks: Ranks, waits: Mapping[int, str], is_over: bool) -> Hang:
    others = sorted({*ranks.observed, *ranks.dumps, *ranks.expected} - waits.keys())
    verbs = ("waited", "waited") if is_over else ("waits", "wait")
    # With no culprit, the ranks may wait in different collectives, so each one's line matters.
    waiting = {
        number: (*verbs, f"in {what}{'' if others else _called_from(ranks.frames(number))}")
        for number, what in waits.items()
        if not (is_over and others)
    }
    parts = [
        *_grouped(waiting),
        *_grouped({number: _describe_place(ranks, number, is_over) for number in others}),
    ]
    by_steps = _by_steps(ranks.answering)
    differ = bool(waits) and len(by_steps) > 1
    # A host runs ahead of its card, so ranks that wait in the same collective may differ by a step.
    wait_apart = len(set(waits.values())) > 1
    is_uneven = differ and any(
        (wait_apart and each in waits) or _has_left(ranks, each, is_over) for each in by_steps[min(by_steps)]
    )
    if is_uneven or (differ and not is_over):
        parts.append(describe_steps(ranks.answering))
    return Hang(tuple(others) if waits else (), "; ".join(parts)[:MOST_CHARACTERS], is_uneven)


def find_finished_early(ranks: Observations) -> list[int]:
    """Returns the ranks that have ended by themselves, after fewer steps than another has begun."""
    by_steps = _by_steps(ranks)
    return (
        [each for each in by_steps[min(by_steps)] if ranks[each].due_unix_s is None]
        if len(by_steps) > 1
        else []
    )


def _by_steps(ranks: Observations) -> dict[int, list[int]]:
    return _by_value({number: each.position.steps_begun for number, each in ranks.items()})


def describe_steps(ranks: Observations) -> str:
    by_steps = _by_steps(ranks)
    counts = (f"{steps:,} on {name_ranks(numbers)}" for steps, numbers in sorted(by_steps.items()))
    return f"the ranks have begun different numbers of steps ({', '.join(counts)})"


def _find_waits(ranks: Ranks) -> dict[int, str]:
    """Returns what each waiting rank waits in."""
    known = ranks.answering
    fewest: dict[str, int] = {}
    for each in known.values():
        for group, count in each.position.collectives.items():
            fewest[group] = min(count, fewest.get(group, count))
    waits = {
        number: what
        for number, each in known.items()
        if (what := _awaited(each, ranks.frames(number), fewest))
    }
    if waits or not any(each.ranks > 1 and each.layout != "copies" for each in known.values()):
        return waits
    # torch counts neither the host buffer's collectives, nor a frozen rank's since its last report.
    fewest_calls = min(each.position.backward_calls for each in known.values())
    return {
        number: "a collective"
        for number, each in known.items()
        if ranks.dumps or each.position.backward_calls > fewest_calls
    }


def _awaited(rank: Observation, frames: list[_Frame], fewest: Mapping[str, int]) -> str | None:
    position = rank.position
    # The first collective that some rank has not started is the same for all that wait.
    missing = {
        group: fewest[group] + 1 for group, count in position.collectives.items() if count > fewest[group]
    }
    if position.unfinished:
        group, (number, name) = min(position.unfinished.items())
        return f"{_name_collective(name)} {missing.get(group, number):,}"
    if missing:
        return f"collective {missing[min(missing)]:,}"
    calls = [frame.function for frame in frames if _COLLECTIVES_FILE.search(frame.file)]
    return calls[0] if calls and calls[0] not in _LEAVES_THE_GROUP else None


def _name_collective(recorded: str) -> str:
    """Turns the flight recorder's names, such as _all_gather_base and all_reduce_barrier, into words."""
    if "barrier" in recorded:
        return "barrier"
    words = _COLLECTIVE_WORDS.search(recorded)
    return "-".join(words.groups()).replace("_", "-") if words else recorded


def _has_left(ranks: Ranks, number: int, is_over: bool) -> bool:
    """Returns True for a rank that has finished by itself, and was not ended where it hung."""
    if any(frame.function in _LEAVES_THE_GROUP for frame in ranks.frames(number)):
        return True
    rank = ranks.observed.get(number)
    return rank is not None and rank.due_unix_s is None and not (is_over and rank.stack)


def _describe_place(ranks: Ranks, number: int, is_over: bool) -> tuple[str, str, str]:
    """Returns the verb for one rank and for several, and the rest of the sentence."""
    be, have = (("was", "were"), ("had", "had")) if is_over else (("is", "are"), ("has", "have"))
    if _has_left(ranks, number, is_over):
        return *have, "finished"
    if not (frames := ranks.frames(number)):
        return (*be, "still working") if number in ranks.observed else (*have, "not joined the process group")
    packaged = [frame for frame in frames if _PACKAGE.search(frame.file)]
    own = _innermost_of_script(frames)
    place = str(own or (packaged or frames)[-1])
    if own and packaged and frames.index(packaged[-1]) > frames.index(own):
        place += f", and below that {packaged[-1]}"
    return *be, place + (", frozen in native code" if number in ranks.dumps else "")


def _innermost_of_script(frames: list[_Frame]) -> _Frame | None:
    outside = (each for each in reversed(frames) if not _PACKAGE.search(each.file))
    return next((each for each in outside if not _NOT_THE_SCRIPT.search(each.file)), None)


def _called_from(frames: list[_Frame]) -> str:
    return f", {own}" if (own := _innermost_of_script(frames)) else ""


def _by_value(values: Mapping[int, T]) -> dict[T, list[int]]:
    grouped = defaultdict(list)
    for number, value in sorted(values.items()):
        grouped[value].append(number)
    return grouped


def _grouped(sentences: Mapping[int, tuple[str, str, str]]) -> list[str]:
    return [
        f"{name_ranks(numbers)} {plural if len(numbers) > 1 else singular} {rest}"
        for (singular, plural, rest), numbers in _by_value(sentences).items()
    ]


def stall(ranks: Ranks, now_unix_s: float) -> Stall | None:
    """Returns the job's stall, once a rank is overdue and the others have had time to say where they are."""
    living = {number: each for number, each in ranks.observed.items() if each.due_unix_s}
    overdue = {number for number, each in living.items() if _is_overdue(each, now_unix_s)}
    stuck = overdue | ranks.dumps.keys()
    # A rank that has not joined the others yet may be at work.
    is_total = stuck >= {*living, *(set(ranks.expected) - ranks.observed.keys())}
    is_late = any(now_unix_s > (living[number].due_unix_s or 0) + SILENT_S for number in overdue)
    if not (overdue and (is_total or is_late)):
        return None
    hang = explain(ranks)
    return Stall(
        since_unix_s=max(each.idle_since_unix_s for each in living.values()),
        stacks={str(number): ranks.stack(number) for number in sorted({*living, *ranks.dumps})},
        summary=text.printable(hang.summary),
        culprits=hang.culprits,
        is_total=is_total,
        is_uneven=hang.is_uneven,
    )


def _is_overdue(rank: Observation, now_unix_s: float) -> bool:
    reported = bool(rank.stack) if rank.is_overdue is None else rank.is_overdue
    return reported or now_unix_s > (rank.due_unix_s or 0) + SILENT_S
