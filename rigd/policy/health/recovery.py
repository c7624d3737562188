"""The driver's recovery actions, as Xid 154 and NVML give them."""

from collections.abc import Collection, Mapping

from rigd.model.readings import Sighting

RESETS_CARD = (1, 4, 6)
REBOOTS_HOST = (2, 7)


def reboot_signs(
    logged: Mapping[str, str], sightings: Collection[Sighting], fallen: Collection[str]
) -> list[str]:
    """Returns what shows that the whole host needs a reboot. `logged` has the log's lines by address.

    When CUDA has ended for all, every card says so. One that has fallen off the bus speaks only for itself.
    """
    asking = (seen.bus_id for seen in sightings if seen.sensors.recovery_action in REBOOTS_HOST)
    signs = dict(logged)
    for bus_id in asking:
        signs.setdefault(bus_id, f"NVML gives a reboot as the recovery action of {bus_id}")
    return list(signs.values()) if signs.keys() - fallen else []
