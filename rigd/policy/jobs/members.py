"""What [access] allows a member who is no admin, and how users take turns."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from msgspec.structs import replace

from rigd.base import text
from rigd.errors import BadInput, Forbidden
from rigd.model.config import AccessSettings
from rigd.model.jobs import Order

T = TypeVar("T")


def limited(order: Order, access: AccessSettings) -> Order:
    """Returns a member's order within the limits, or refuses one that could never start."""
    request, want, notes = order.request, replace(order.want, member_uid=order.caller.uid), order.notes
    if request.priority > access.max_priority:
        request = replace(request, priority=access.max_priority)
        notes += (
            f"Its priority is {access.max_priority}, the most that [access] max_priority gives a member.",
        )
    if access.max_cards and (want.count or len(want.uuids)) > access.max_cards:
        raise BadInput(f"the job can never start: {card_limit(access.max_cards)}.", "Ask for fewer.")
    return replace(order, request=request, want=want, notes=notes)


def card_limit(most: int) -> str:
    return f"[access] max_cards gives a member {text.counted(most, 'card')} at once"


def not_for_members(what: str, way_out: str) -> Forbidden:
    return Forbidden(f"only an admin may {what}.", f"{way_out}, or ask one.")


def over_energy(used_kwh: float, access: AccessSettings) -> str | None:
    if not access.max_monthly_kwh or used_kwh < access.max_monthly_kwh:
        return None
    return (
        f"waiting for the next month: its user's jobs have used {used_kwh:,.4g} kWh in this one, and "
        f"[access] max_monthly_kwh is {access.max_monthly_kwh:g}"
    )


def in_turns(
    queue: Sequence[T], standing: Callable[[T], tuple[object, int]], last_start: Mapping[int, int]
) -> list[T]:
    """Lets users take turns among neighbours of one rank, from the user whose last job started longest ago.

    `standing` returns a job's rank and its user's id. Each user's own jobs keep their order.
    """
    ranks: dict[object, int] = {}
    ahead = Counter[tuple[object, int]]()

    def place(job: T) -> tuple[int, int, int]:
        rank, uid = own = standing(job)
        ahead[own] += 1
        return ranks.setdefault(rank, len(ranks)), ahead[own], last_start.get(uid, 0)

    places = list(map(place, queue))
    return [queue[index] for index in sorted(range(len(queue)), key=places.__getitem__)]
