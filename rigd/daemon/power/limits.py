"""What the owner, jobs and heat ask of each card, and what a card gets back afterwards."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from rigd.daemon.cards.cabling import Cabling
from rigd.daemon.events import Events
from rigd.daemon.store.powerfile import PowerFile
from rigd.daemon.store.store import Store
from rigd.errors import RigError
from rigd.model.config import Config
from rigd.model.power import Cap, InForce, Loan, Loans
from rigd.model.readings import Identity, Sighting
from rigd.model.values import PowerLimit
from rigd.policy.cards import fans
from rigd.policy.cards.foreign import foreign_use
from rigd.policy.power import asks, heat
from rigd.policy.power.asks import JobUse, LimitRequest
from rigd.policy.power.governor import matches, read_limit_w


def _restoring(limit_w: float) -> Loan:
    return Loan(limit_w, f"the {limit_w:g} W that it had")


class Limits:
    def __init__(
        self, cabling: Cabling, file: PowerFile, store: Store, events: Events, boot_id: str, jobs_known: bool
    ) -> None:
        self._cabling = cabling
        self._file = file
        self._store = store
        self._events = events
        saved = file.memory.loans
        self.has_rebooted = saved is not None and saved.boot_id != boot_id
        saved = saved if saved and saved.boot_id == boot_id else Loans(boot_id)
        self.found_locked = saved.locked
        self._boot_id = boot_id
        self._loans = dict(saved.limits)
        self._borrowed: set[str] = set()  # cards whose loan a job or the heat still needs
        self._looked_at: set[str] = set()
        self._throttles: dict[str, heat.Throttle] = {}
        self.lowers_cards_on_no_circuit = True
        self.scheduled = InForce()
        self.under_fan_ceiling: Collection[str] = ()  # The cards, by UUID, whose fans are being held down.
        self._jobs_known = jobs_known
        # While jobs are not known, a card that was found at work may have a job's own cap. None for the rest.
        self._found_w: dict[str, float | None] = {}

    @property
    def _config(self) -> Config:
        return self._cabling.config

    @property
    def _overrides(self) -> dict[str, PowerLimit]:
        return self._file.memory.limits or {}

    def configure(self, config: Config) -> None:
        self._file.update(config=config)

    def are_set_with(self, written: Config | None) -> bool:
        """Returns True if the owner has set any limit or budget, given this configuration."""
        return bool(self._overrides or (written and written.sets_limits))

    @property
    def trouble(self) -> str | None:
        """Returns why the latest change could not be stored."""
        return self._file.trouble

    def is_left_to_unknown_job(self, uuid: str) -> bool:
        return self._found_w.get(uuid) is not None

    def set(self, limit: PowerLimit, uuids: Sequence[str] | None) -> None:
        """Sets the limit of these cards, or with None of the whole rig and any card that joins it."""
        self._override(self._with(limit, uuids), uuids)

    def if_set(
        self, limit: PowerLimit, uuids: Sequence[str] | None, identity: Identity
    ) -> LimitRequest | None:
        return asks.of_owner(identity, self._config, self._with(limit, uuids))

    def _with(self, limit: PowerLimit, uuids: Sequence[str] | None) -> dict[str, PowerLimit]:
        return {asks.ALL_CARDS: limit} if uuids is None else self._overrides | dict.fromkeys(uuids, limit)

    def reset(self, uuids: Sequence[str] | None, everyone: Sequence[Identity]) -> None:
        overrides = {} if uuids is None else dict(self._overrides)
        if rig_wide := overrides.pop(asks.ALL_CARDS, None):
            followers = (
                each.uuid for each in everyone if asks.follows_rig_wide(each, self._config, rig_wide)
            )
            overrides = dict.fromkeys(followers, rig_wide) | overrides
        self._override({uuid: limit for uuid, limit in overrides.items() if uuid not in (uuids or ())}, uuids)

    def return_to_default(self, identities: Iterable[Identity]) -> None:
        """Has each card set to its default once, after which it is left alone."""
        for identity in identities:
            if identity.default_limit_w:
                reason = "the card's default, after `rigctl power reset`"
                self._loans[identity.uuid] = Loan(identity.default_limit_w, reason)

    def of_owner(self, identity: Identity) -> LimitRequest | None:
        return asks.of_owner(identity, self._config, self._overrides)

    def overridden(self, identity: Identity) -> str | None:
        return asks.overridden(identity, self._config, self._overrides)

    def ask(self, identity: Identity, use: JobUse | None, budgeted: bool) -> LimitRequest | None:
        ask = asks.under_schedule(identity, self._when_cool(identity, use, budgeted), self.scheduled)
        found_w = self._found_w.get(identity.uuid)
        if ask and found_w and found_w < (ask.limit_w or 0):
            ask = LimitRequest(
                found_w, "the limit that it was found working at, since its job cannot be looked up"
            )
        throttle = self._throttles.get(identity.uuid)
        if throttle is None or (ask and (ask.limit_w or 0) <= throttle.limit_w):
            return ask
        lowered = f"lowered to keep it at or under {self._ceiling_c(identity.uuid)} C"
        return asks.fit(identity, throttle.limit_w, f"{lowered}, from {ask.reason}" if ask else lowered)

    def lasting(self, identity: Identity, budgeted: bool) -> LimitRequest | None:
        """Returns the limit that a card has without a job, a schedule or heat."""
        return self.of_owner(identity) or (asks.of_default(identity) if budgeted else None)

    def borrow(self, seen: Sighting, use: JobUse | None, budgeted: bool) -> bool:
        """Saves the limit of a card that gets a passing cap, so that it can be restored.

        Returns True if the card has a lasting cap too. The caller then passes that to `save_lasting`.
        """
        if seen.identity is None:
            return False
        uuid, found_w = seen.identity.uuid, read_limit_w(seen)
        self._borrowed.discard(uuid)
        if not self._jobs_known and found_w:
            self._found_w[uuid] = self._found_w.get(uuid, found_w) if foreign_use(seen.sensors) else None
        is_passing = bool((use and use.limit) or uuid in self._throttles or self.scheduled.limits)
        if self.lasting(seen.identity, budgeted):
            self._loans.pop(uuid, None)
            return is_passing
        if found_w and uuid not in self._loans:
            self._store_limit_before_schedule(seen.identity, found_w, is_passing)
        if is_passing or self._unknown or self._found_w.get(uuid):
            self._borrowed.add(uuid)
            if found_w:
                self._loans.setdefault(uuid, _restoring(found_w))
        return False

    def save_lasting(self, uuid: str, limit_w: float) -> None:
        """The owner may remove the lasting cap before the passing one ends, and the card then keeps it."""
        self._borrowed.add(uuid)
        self._loans[uuid] = _restoring(limit_w)

    def _store_limit_before_schedule(self, identity: Identity, found_w: float, is_passing: bool) -> None:
        """Stores a card's limit ahead of a schedule, since the disk may be full by the time that it begins.

        A new daemon that finds the card at a schedule's limit restores the stored one.
        """
        uuid, usual_w = identity.uuid, self._file.memory.usual_limits_w
        is_first_look = uuid not in self._looked_at
        self._looked_at.add(uuid)
        if not (scheduled_w := asks.scheduled_limits_w(identity, self._config)):
            return
        if is_first_look and usual_w.get(uuid, 0) > found_w and any(matches(found_w, w) for w in scheduled_w):
            self._loans[uuid] = _restoring(usual_w[uuid])
        elif not is_passing or uuid not in usual_w:
            self._file.update(usual_limits_w=usual_w | {uuid: found_w})

    def repay(self, sightings: Iterable[Sighting], caps: Mapping[str, Cap], state: str) -> None:
        for seen in sightings:
            if seen.uuid and seen.uuid not in self._borrowed and caps.get(seen.bus_id, Cap()).state == state:
                self._loans.pop(seen.uuid, None)

    def save(self, locked: frozenset[str]) -> None:
        """Call it before writing to a card, so that a later daemon can undo the write."""
        self._file.update(loans=Loans(self._boot_id, dict(self._loans), locked))
        self._file.save(self._store)

    def check_heat(self, seen: Sighting, label: str, use: JobUse | None, budgeted: bool, now: float) -> None:
        ceiling_c, identity, limit_w = self._ceiling_c(seen.uuid), seen.identity, read_limit_w(seen)
        if not ceiling_c:
            self._throttles.pop(seen.uuid or "", None)
        if not (ceiling_c and identity and identity.min_limit_w and limit_w):
            return
        cool = self._when_cool(identity, use, budgeted)
        top_w = (cool and cool.limit_w) or limit_w
        before = self._throttles.pop(identity.uuid, None)
        if after := heat.step(before, seen.sensors, ceiling_c, identity.min_limit_w, top_w, now):
            self._throttles[identity.uuid] = after
        at = f"{label} is at {seen.sensors.temperature_c} C"
        if after and not before:
            message = f"{at}, over the ceiling of {ceiling_c} C; lowering its cap to {after.limit_w:g} W"
            self._events.record("heat", message, [seen.bus_id])
        elif before and not after:
            self._events.record("heat", f"{at}; its cap is no longer lowered", [seen.bus_id])

    def _ceiling_c(self, uuid: str | None) -> int | None:
        return self._config.power.max_temperature_c or (
            fans.HOT_C if uuid in self.under_fan_ceiling else None
        )

    def clock_mhz(self, identity: Identity) -> int | None:
        return asks.lasting_clock_mhz(identity, self._config, self._file.memory.clocks_mhz)

    def set_clock(
        self, clock_mhz: int | None, uuids: Sequence[str] | None, everyone: Sequence[Identity]
    ) -> None:
        """Sets a lasting clock lock, or with None ends it. Without `uuids` that is for the whole rig."""
        stored = {} if uuids is None else dict(self._file.memory.clocks_mhz)
        if not clock_mhz and asks.ALL_CARDS in stored:
            stored = {each.uuid: own_mhz for each in everyone if (own_mhz := self.clock_mhz(each))}
        changed = stored | dict.fromkeys([asks.ALL_CARDS] if uuids is None else uuids, clock_mhz)
        self._file.update(clocks_mhz={card: each for card, each in changed.items() if each})

    @property
    def _unknown(self) -> str | None:
        """Returns what the caps would have to be known from, if that cannot be read."""
        if self._file.memory.config is None:
            return "the configuration"
        return "what `rigctl power set` stored" if self._file.memory.limits is None else None

    def _when_cool(self, identity: Identity, use: JobUse | None, budgeted: bool) -> LimitRequest | None:
        if self._unknown:
            return asks.of_floor(identity, f"{self._unknown} cannot be read")
        on_no_circuit = identity.uuid in self._cabling.resolved.on_no_circuit
        if budgeted and on_no_circuit and self.lowers_cards_on_no_circuit:
            return asks.of_floor(identity, "it is on no circuit")
        if ask := (use and asks.of_job(identity, use, self._config, self._overrides)) or self.of_owner(
            identity
        ):
            return ask
        if budgeted:
            return asks.of_default(identity)
        loan = self._loans.get(identity.uuid)
        return asks.fit(identity, loan.limit_w, loan.reason) if loan else None

    def _override(self, overrides: dict[str, PowerLimit], uuids: Sequence[str] | None) -> None:
        if uuids is not None and self._file.memory.limits is None:
            raise RigError(
                "the other cards' stored limits cannot be read.", "Leave out --gpus to replace them all."
            )
        self._file.update(limits=overrides)
