"""A configuration in words, and what is probably not meant in it."""

from collections.abc import Iterator, Sequence

from rigd.base import text
from rigd.model.config import Circuit, Config, Curve, GpuSettings, Group, Schedule
from rigd.model.times import WEEK_MINUTES

CardIds = Sequence[Sequence[str | None]]  # The bus address and the UUID of each of the rig's cards.


def _joined(*parts: object) -> str:
    return ", ".join(part for part in parts if part and isinstance(part, str))


def _curve(curve: Curve | None) -> str:
    return ", ".join(f"{percent:g}% at {degrees_c:g} C" for degrees_c, percent in sorted(curve or ()))


def _budget(group: Group, is_only: bool) -> str:
    cards = text.counted(len(group.gpus), "card") if group.gpus or not is_only else "every card"
    rating = f"{group.volts:g} V, {group.amps:g} A" if isinstance(group, Circuit) else f"{group.watts:,g} W"
    return f"{group.label}: {rating}, which leaves {group.room_w:,.0f} W for {cards}"


def _card(gpu: GpuSettings) -> str:
    return _joined(
        gpu.name and f"named {gpu.name}",
        gpu.limit and f"cap {gpu.limit}",
        gpu.clock_mhz and f"clock at most {gpu.clock_mhz} MHz",
        gpu.expect and f"link must be {gpu.expect}",
        gpu.curve and f"fans {_curve(gpu.curve)}",
        gpu.foreign_above_gib and f"foreign above {gpu.foreign_above_gib:g} GiB",
        not gpu.schedulable and "takes no jobs",
    )


def _schedule(each: Schedule, currency: str) -> str:
    effects = _joined(
        each.limit and f"caps at most {each.limit}",
        each.fan_max and f"fans at most {each.fan_max}%",
        not each.start_jobs and "no job starts",
        each.price_per_kwh is not None and f"a kWh costs {text.money(each.price_per_kwh, currency)}",
    )
    return f"{each.start} to {each.end} on {', '.join(each.days)}: {effects}"


def describe(config: Config) -> Iterator[str]:
    power, energy, access = config.power, config.energy, config.access
    topics = {
        "all cards": _joined(
            power.limit and f"cap {power.limit}",
            power.job_limit and f"a job may ask for {power.job_limit}",
            power.clock_mhz and f"clock at most {power.clock_mhz} MHz",
            power.max_temperature_c and f"cap lowered above {power.max_temperature_c} C",
        ),
        "fans": _curve(config.fans.curve),
        **{f"card {gpu.id}": _card(gpu) for gpu in config.gpus},
        "energy": _joined(
            energy.price_per_kwh is not None
            and f"a kWh costs {text.money(energy.price_per_kwh, energy.currency)}"
        ),
        "jobs": _joined(
            config.jobs.scheduler != "rigd" and f"left to {config.jobs.scheduler}",
            config.jobs.keep_days and f"deleted with their logs after {config.jobs.keep_days:g} days",
            not config.jobs.confine and "not confined to their cards",
        ),
        "members": _joined(
            access.max_priority and f"priority at most {access.max_priority}",
            access.max_cards and f"at most {text.counted(access.max_cards, 'card')}",
            access.max_monthly_kwh and f"at most {access.max_monthly_kwh:g} kWh a month",
        ),
        "metrics": _joined(config.metrics.listen and f"served on {config.metrics.listen}"),
    }
    yield from (f"{topic}: {words}" for topic, words in topics.items() if words)
    yield from (_budget(group, len(kind) == 1) for kind in (config.circuits, config.psus) for group in kind)
    yield from (_schedule(each, energy.currency) for each in config.schedules)
    yield from (f"notify through {each.command[0]} on: {', '.join(each.on)}" for each in config.notify)
    if any("report" in each.on for each in config.notify):
        yield f"the daily report is sent at {config.report.at}"


def warnings(config: Config, rig: CardIds) -> Iterator[str]:
    """`rig` is empty if the rig's cards are not known."""
    barred = {gpu.id for gpu in config.gpus if not gpu.schedulable}
    is_for_this_rig = any(barred.intersection(ids) for ids in rig)
    if is_for_this_rig and all(barred.intersection(ids) for ids in rig):
        yield "no card can take a job, since each has schedulable = false."
    elif not is_for_this_rig and barred and len(barred) == len(config.gpus):
        yield "no card in this file can take a job, since each has schedulable = false."
    if (
        len({minute for each in config.schedules if not each.start_jobs for minute in each.minutes})
        == WEEK_MINUTES
    ):
        yield "no job can ever start, since start_jobs = false covers the whole week."
    rig_wide_w = config.power.limit and config.power.limit.given_w
    above = [gpu for gpu in config.gpus if rig_wide_w and gpu.limit and (gpu.limit.given_w or 0) > rig_wide_w]
    if above:
        names = ", ".join(gpu.name or gpu.id for gpu in above)
        yield f"[power] limit does not hold for {names}, since a higher [[gpu]] limit wins over it."
