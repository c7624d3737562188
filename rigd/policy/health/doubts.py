"""Takes readings that cannot be true out of a sample, so that nothing adds them up or acts on them."""

from msgspec.structs import replace

from rigd.base import text
from rigd.model.readings import Identity, Sensors
from rigd.policy.health.clocks import has_low_clock

LASTS_S = 2.9  # A doubt is reported after this long, since older cards read their spikes too.
MOST_OVER_MAX_LIMIT = 1.2
MOST_OVER_LIMIT = 1.1
STEADY_WITHIN_W = 1
MOST_TEMPERATURE_C = 125  # Cards shut down well below this.
MOST_FAN_PERCENT = 200
MOST_CLOCK_MHZ = 5000


class Doubts:
    """Follows one card."""

    def __init__(self) -> None:
        self._steady: tuple[float, float] | None = None  # A draw, and since when it has been read.
        self._since: float | None = None

    def sift(self, identity: Identity, sensors: Sensors, read_at: float) -> tuple[Sensors, tuple[str, ...]]:
        """Returns the readings that can be true, and words for the others once they have lasted."""
        doubts = {
            name: f"{what} reads {value:,}{unit}"
            for name, what, unit, most in (
                ("temperature_c", "its temperature", " C", MOST_TEMPERATURE_C),
                ("memory_temperature_c", "its memory's temperature", " C", MOST_TEMPERATURE_C),
                ("fan_percent", "its fan", "%", MOST_FAN_PERCENT),
                ("utilization_percent", "its load", "%", 100),
                ("sm_clock_mhz", "its clock", " MHz", MOST_CLOCK_MHZ),
                ("memory_used_bytes", "its memory in use", " bytes", sensors.memory_total_bytes),
            )
            if most and (value := getattr(sensors, name) or 0) > most
        }
        blanks: dict[str, None] = dict.fromkeys(doubts)
        if why := self._doubt_power(identity, sensors, read_at):
            doubts["power_w"] = why
            blanks |= {"power_w": None, "energy_j": None}  # The counter adds up the same sensor.
        if not doubts:
            self._since = None
            return sensors, ()
        if self._since is None:
            self._since = self._steady[1] if why and self._steady else read_at
        lasting = tuple(doubts.values()) if read_at - self._since >= LASTS_S else ()
        return replace(sensors, is_power_doubted="power_w" in doubts, **blanks), lasting

    def _doubt_power(self, identity: Identity, sensors: Sensors, read_at: float) -> str | None:
        """A draw that is merely over the limit is believed, since the limit may be what fails."""
        power_w, most_w = sensors.power_w, identity.max_limit_w
        if power_w is None or most_w is None:
            return None
        if self._steady is None or abs(power_w - self._steady[0]) > STEADY_WITHIN_W:
            self._steady = power_w, read_at
        if power_w > MOST_OVER_MAX_LIMIT * most_w:
            why = f", and the board can take {most_w:g} W"
        elif read_at - self._steady[1] < LASTS_S or power_w <= (identity.default_limit_w or most_w):
            return None
        elif power_w > MOST_OVER_LIMIT * (limit_w := sensors.enforced_limit_w or sensors.limit_w or most_w):
            why = f" without change, under a limit of {limit_w:g} W"
        elif has_low_clock(identity, sensors):
            why = f" without change, at {text.figure(sensors.sm_clock_mhz, ' MHz')}"
        else:
            return None
        return f"its power sensor reads {power_w:,.0f} W{why}"
