"""Which waiting jobs would draw what the rig drew when it lost power.

Jobs are compared by their cards' limits, since a job's draw is not known before it runs.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

from rigd.policy.power.budgets import Pool

WHOLE_RIG = "the rig"
NEARLY_THE_SAME = 0.75

Loads = dict[str, float]  # Watts at the cards, by the label of a circuit or a supply, and for the whole rig.


def loads_w(bus_ids: Collection[str], limits_w: Mapping[str, float], pools: Sequence[Pool]) -> Loads:
    members = {WHOLE_RIG: bus_ids} | {
        pool.group.label: [member for member in pool.members if member in bus_ids] for pool in pools
    }
    return {label: sum(limits_w.get(each, 0) for each in own) for label, own in members.items() if own}


def least_w(jobs: Iterable[Loads]) -> Loads:
    """Returns the lightest job's load on each budget, since any of the jobs may have caused the outage."""
    least: Loads = {}
    for loads in jobs:
        least |= {label: min(load_w, least.get(label, load_w)) for label, load_w in loads.items()}
    return least


def repeated_on(own: Loads, together: Loads, at_outage: Loads) -> str | None:
    """Returns where a job, beside those that run already, would bring back the load of the outage."""
    if not at_outage:  # It is not known, as after an upgrade.
        return WHOLE_RIG
    near = (label for label in own if together[label] >= NEARLY_THE_SAME * at_outage.get(label, float("inf")))
    return min(near, key=lambda label: label == WHOLE_RIG, default=None)
