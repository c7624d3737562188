"""The limit that is asked of a card, before any budget."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from rigd.model.config import Config
from rigd.model.power import InForce
from rigd.model.readings import Identity
from rigd.model.tuning import Setpoint
from rigd.model.values import PowerLimit
from rigd.policy import schedule

ALL_CARDS = "all"  # The key of a `power set` for the whole rig. The other keys are UUIDs.


@dataclass(frozen=True)
class LimitRequest:
    limit_w: float | None  # It is within the board's range, or None if the board has no adjustable limit.
    reason: str
    given_w: float | None = None  # The limit as its source gave it; None if that gave no figure in watts.


@dataclass(frozen=True)
class JobUse:
    """What a job wants of one of its cards."""

    job_id: int | None  # None in a plan
    started: bool
    limit: PowerLimit | Setpoint | None = None
    source: str = "--power"
    clock_mhz: int | None = None
    lends_watts: bool = False


def fit(identity: Identity, asked_w: float | None, reason: str, given_w: float | None = None) -> LimitRequest:
    low_w, high_w = identity.min_limit_w, identity.max_limit_w
    if asked_w is None or low_w is None or high_w is None:
        return LimitRequest(None, f"{reason}, but this card has no adjustable limit")
    limit_w = float(min(max(round(asked_w), low_w), high_w))
    if limit_w != round(asked_w):
        reason += f", clamped to this board's range of {low_w:g} to {high_w:g} W"
    return LimitRequest(limit_w, reason, given_w)


def _from(identity: Identity, limit: PowerLimit | None, source: str) -> LimitRequest | None:
    if not limit:
        return None
    return fit(identity, limit.watts(identity.default_limit_w), f"{limit} from {source}", limit.given_w)


def _explicit(identity: Identity, config: Config, overrides: Mapping[str, PowerLimit]) -> LimitRequest | None:
    """Returns the limit from `power set` or from the card's [[gpu]] table.

    Only a `power set` that names the card may raise it above its [[gpu]] limit.
    """
    named = overrides.get(identity.uuid)
    typed = _from(identity, named or overrides.get(ALL_CARDS), "`rigctl power set`")
    own = _from(identity, config.settings_for(identity.bus_id, identity.uuid).limit, "[[gpu]] limit")
    if not (typed and typed.limit_w and own and own.limit_w and own.limit_w < typed.limit_w):
        return typed or own
    if named:
        return replace(typed, reason=f"{typed.reason}, above the card's [[gpu]] limit of {own.limit_w:g} W")
    return replace(own, reason=f"{own.reason}, which `rigctl power set` raises only if it names the card")


def follows_rig_wide(identity: Identity, config: Config, limit: PowerLimit) -> bool:
    """Returns False for a card that its [[gpu]] limit keeps below a `power set` for the whole rig."""
    rig_wide, named = (_explicit(identity, config, {key: limit}) for key in (ALL_CARDS, identity.uuid))
    return bool(rig_wide and named and rig_wide.limit_w == named.limit_w)


def overridden(identity: Identity, config: Config, overrides: Mapping[str, PowerLimit]) -> str | None:
    """Says which limit holds, where a stored one keeps the configuration's from being in force."""
    configured, holds = of_owner(identity, config, {}), of_owner(identity, config, overrides)
    if configured and holds and configured.limit_w != holds.limit_w:
        return f"{holds.reason} holds, and not {configured.reason}"
    return None


def of_owner(identity: Identity, config: Config, overrides: Mapping[str, PowerLimit]) -> LimitRequest | None:
    return _explicit(identity, config, overrides) or _from(identity, config.power.limit, "[power] limit")


def under_schedule(identity: Identity, ask: LimitRequest | None, now: InForce) -> LimitRequest | None:
    """Lowers a limit to the schedule's ceiling."""
    for limit in map(PowerLimit, now.limits):
        ceiling = _from(identity, limit, f"the schedule, {schedule.until(now.until_unix_s)}")
        if ask and ceiling and (ceiling.limit_w or math.inf) < (ask.limit_w or 0):
            ask = replace(ceiling, reason=f"{ceiling.reason}; otherwise {ask.reason}")
    return ask


def scheduled_limits_w(identity: Identity, config: Config) -> list[float]:
    requests = (_from(identity, each.limit, "the schedule") for each in config.schedules)
    return [request.limit_w for request in requests if request and request.limit_w]


def lasting_clock_mhz(identity: Identity, config: Config, overrides: Mapping[str, int]) -> int | None:
    """As with limits, only a `power set` that names the card may raise it above its [[gpu]] table's."""
    own_mhz = config.settings_for(identity.bus_id, identity.uuid).clock_mhz
    explicit_mhz = min(filter(None, (own_mhz, overrides.get(ALL_CARDS))), default=None)
    return overrides.get(identity.uuid) or explicit_mhz or config.power.clock_mhz


def of_default(identity: Identity) -> LimitRequest:
    return fit(identity, identity.default_limit_w, "the card's default")


def of_floor(identity: Identity, why: str) -> LimitRequest:
    reason = f"its lowest limit, since {why}"
    return LimitRequest(identity.min_limit_w, reason) if identity.min_limit_w else fit(identity, None, reason)


def of_job(
    identity: Identity, use: JobUse, config: Config, overrides: Mapping[str, PowerLimit]
) -> LimitRequest | None:
    if use.limit is None:
        return None
    if isinstance(use.limit, PowerLimit):
        asked_w, amount = use.limit.watts(identity.default_limit_w), str(use.limit)
        given_w = use.limit.given_w
    else:
        asked_w = _scaled_w(use.limit, identity)
        given_w = None if asked_w is None else round(asked_w)
        amount = "a cap" if given_w is None else f"{given_w} W"
    source = f"{use.source} of job {use.job_id}" if use.job_id else use.source
    ask = fit(identity, asked_w, f"{amount} from {source}", given_w)
    bound = (
        _explicit(identity, config, overrides)
        or _from(identity, config.power.job_limit, "[power] job_limit")
        or _from(identity, config.power.limit, "[power] limit")
    )
    if bound and bound.limit_w and ask.limit_w and bound.limit_w < ask.limit_w:
        return replace(bound, reason=f"{bound.reason}, which {source} cannot pass")
    return ask


def _scaled_w(setpoint: Setpoint, identity: Identity) -> float | None:
    if identity.model == setpoint.model:
        return setpoint.limit_w
    return identity.default_limit_w and identity.default_limit_w * setpoint.limit_w / setpoint.default_w
