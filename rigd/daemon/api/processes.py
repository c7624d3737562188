"""The API's handler for `rigctl ps`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from rigd.base import text
from rigd.daemon.api.call import Call, Fields
from rigd.host import launchers, processes
from rigd.model import answers
from rigd.model.cards import Card, name_cards
from rigd.model.processes import GpuProcess
from rigd.model.readings import CardProcess
from rigd.policy.cards import cardlist, foreign


class _Cards(Fields):
    gpus: str = "all"


async def ps(call: Call) -> answers.Processes:
    rig = call.rig
    cards = [
        card for card in cardlist.select(call.query(_Cards).gpus, rig.cards()) if card.state != "unmanaged"
    ]
    by_pid: dict[int, list[tuple[Card, CardProcess]]] = defaultdict(list)
    for card in cards:
        for process in card.processes or ():
            by_pid[process.pid].append((card, process))
    details = {pid: found for pid in by_pid if (found := processes.read_details(pid))}
    readable = [pid for pid, found in details.items() if call.root or found.uid == call.caller.uid]
    commands, jobs = await rig.command_reader.read(readable), rig.jobs.by_supervisor()
    listed = []
    for pid, uses in by_pid.items():
        first, own = uses[0][1], details.get(pid)
        if first.name and not own:  # It has ended since the cards were read.
            continue
        entry = jobs.get(launchers.supervisor_of(pid)) if own else None
        sizes_bytes = [process.memory_bytes for _, process in uses]
        listed.append(
            GpuProcess(
                pid=pid,
                user=first.user,
                name=first.name,
                command=commands.get(pid),
                gpus=tuple(card.bus_id for card, _ in uses),
                gpu_indices=tuple(card.index for card, _ in uses if card.index is not None),
                memory_used_bytes=None if None in sizes_bytes else sum(filter(None, sizes_bytes)),
                is_graphics=any(process.graphics for _, process in uses),
                job=entry.job.id if entry else None,
                job_name=call.view(entry.job).name if entry else None,
                container=own.container if own else None,
                age_s=own.age_s if own else None,
                start_ticks=own.start_ticks if own else None,
            )
        )
    return {"simulated": rig.simulated, "processes": listed, "notes": list(_find_blind_spots(cards))}


def _find_blind_spots(cards: Sequence[Card]) -> Iterator[str]:
    if unlisted := [card for card in cards if card.processes is None]:
        yield f"The driver does not list the processes on {name_cards(unlisted)}."
    if stale := [card for card in cards if card.processes is not None and card.state == "unresponsive"]:
        yield f"The driver does not answer for {name_cards(stale)}, so the processes there may have changed."
    for card in cards:
        if card.processes is not None and not foreign.is_accounted_for(
            card.processes, card.memory_used_bytes or 0
        ):
            listed_bytes = sum(process.memory_bytes or 0 for process in card.processes)
            hidden = text.gib((card.memory_used_bytes or 0) - listed_bytes)
            yield f"A process that rigd cannot see, as in another container, holds {hidden} on {card.label}."
