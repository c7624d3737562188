"""Lays a rig file out as sysfs files and cards."""

import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from rigd.base import cudafit
from rigd.base.pcifiles import AER_KINDS
from rigd.costmodel.steptime import Wire
from rigd.errors import BadInput
from rigd.sim import moves, sysfs
from rigd.sim.hardware import FOLDER_VARIABLE, Board, Hardware
from rigd.sim.rigfile import CardSpec, Device, Rig


@dataclass(frozen=True)
class Simulation:
    folder: Path
    new: bool

    @property
    def sysfs_root(self) -> Path:
        return self.folder / "sys"

    @property
    def boot_id(self) -> str:
        return Hardware(self.folder).boot_id

    def python_command(self, module: str) -> list[str]:
        """Returns the command that runs a module with this rig as its NVML."""
        return [sys.executable, "-m", "rigd.sim", str(self.folder), module]

    @property
    def job_env(self) -> dict[str, str]:
        return {FOLDER_VARIABLE: str(self.folder), cudafit.ALLOW_CPU_VARIABLE: "1"}  # The CPU is its card.

    @property
    def probe_env(self) -> dict[str, str]:
        return {**self.job_env, "RIGD_SIM_CUDA": "1"}

    @property
    def job_python_path(self) -> str:
        return str(Path(__file__).with_name("site"))


@dataclass(frozen=True)
class _Place:
    folder: Path | None  # None for what sysfs does not show, right below the root
    wires: tuple[Wire, ...]
    numa_node: int | None


def build(rig: Rig, folder: Path) -> Simulation:
    """Lays the rig out for a daemon that starts. Cards that have been moved make that a new boot."""
    simulation = Simulation(folder, new=not (folder / "boot").exists())
    made = moves.read(folder)
    shutil.rmtree(simulation.sysfs_root, ignore_errors=True)
    _lay_out(moves.apply(rig, made), folder, added=0)
    hardware = Hardware(folder)
    if len(made) > hardware.moves_booted:
        if any(move.needs_reboot for move in made[hardware.moves_booted :]):
            hardware.power_cycle()
        hardware.moves_booted = len(made)
    return simulation


def plug_in(rig: Rig, folder: Path, added: moves.Move) -> None:
    """Adds a card to a rig that is running."""
    made, booted = [*moves.read(folder), added], Hardware(folder).moves_booted
    if any(move.needs_reboot for move in made[booted:]):
        raise BadInput("cards are being moved, so the rig is about to reboot.", "Restart rigd first.")
    _lay_out(moves.apply(rig, made), folder, added=len(made) - booted)
    moves.append(folder, added)


def _lay_out(rig: Rig, folder: Path, added: int) -> None:
    """Writes the devices that are not there yet. The last `added` cards came after the boot."""
    bus = _Bus(rig, folder / "sys")
    switches: dict[str | None, _Place] = {}
    for switch in rig.switches:
        ends = switch.link.gen, switch.link.width
        above = switches.get(switch.behind)
        if switch.hidden:
            wires = (*(above.wires if above else ()), Wire(switch.bus_id, *ends, switch.gb_per_s))
            switches[switch.name] = _Place(above.folder if above else None, wires, switch.numa_node)
        else:
            switches[switch.name] = bus.plug(switch, above, ends, None, "pcieport", _BRIDGE)

    managed: list[tuple[CardSpec, _Place]] = []
    for card in rig.cards:
        model = card.board
        ids = {"vendor": "0x10de", "device": f"{model.device_id:#06x}", "class": "0x030000"}
        ends = model.max_gen, model.max_width
        idle_gen = None if card.desktop_mib else 1
        place = bus.plug(card, switches.get(card.behind), ends, idle_gen, card.driver, ids)
        assert place.folder
        if card.slot:
            sysfs.add_slot(bus.root, card.slot, card.bus_id)
        audio = {**ids, "device": "0x1aef", "class": "0x040300"}
        if card.bus_id.endswith(".0"):
            sysfs.add_device(bus.root, place.folder.with_suffix(".1"), "snd_hda_intel", audio)
        if card.driver == "nvidia":
            managed.append((card, place))

    # On real rigs the minor number often differs from the index.
    minors = [*reversed(range(len(managed) - added)), *range(len(managed) - added, len(managed))]
    boards = [_board(index, minors[index], *found) for index, found in enumerate(managed)]
    Hardware.create(folder, rig.driver_version, rig.missing_functions, rig.p2p, boards)


def _board(index: int, minor: int, card: CardSpec, place: _Place) -> Board:
    assert place.folder and card.uuid
    return Board(
        folder=str(place.folder),
        port=place.folder.parent.name,
        nvlink=card.nvlink,
        index=index,
        minor=minor,
        uuid=card.uuid,
        bus_id=card.bus_id,
        model=f"NVIDIA GeForce {card.model}",
        slot_gen=card.link.gen,
        slot_width=card.link.width,
        idle_gen=(place.wires[-1].gen or 1) if card.desktop_mib else 1,
        desktop_mib=card.desktop_mib,
        curve=card.curve,
        noise=card.noise,
        unsupported=list(card.unsupported),
        wires=list(place.wires),
        **card.board._asdict(),
    )


_BRIDGE = {"vendor": "0x1022", "device": "0x1483", "class": "0x060400"}


class _Bus:
    def __init__(self, rig: Rig, root: Path) -> None:
        self.root = root
        self._nodes = 1 + max(device.numa_node or 0 for device in rig.devices)

    def plug(
        self,
        device: Device,
        switch: _Place | None,
        capability: tuple[int, int],
        idle_gen: int | None,
        driver: str,
        ids: dict[str, str],
    ) -> _Place:
        """Adds the device and the port that it sits in."""
        limit = device.trained or device.link
        gen = min(capability[0], device.link.gen, limit.gen)
        width = min(capability[1], device.link.width, limit.width)
        node = switch.numa_node if switch and switch.numa_node is not None else device.numa_node
        assert device.port
        root_complex = self.root / "devices" / f"pci{device.bus_id.partition(':')[0]}:00"
        port = ((switch and switch.folder) or root_complex) / device.port
        for folder, (max_gen, max_width), its_driver, its_ids in (
            (port, (device.link.gen, device.link.width), "pcieport", _BRIDGE),
            (port / device.bus_id, capability, driver, ids),
        ):
            attributes: dict[str, object] = {
                **its_ids,
                "current_link_speed": sysfs.speed_text(idle_gen or gen),
                "current_link_width": width,
                "max_link_speed": sysfs.speed_text(max_gen),
                "max_link_width": max_width,
                "numa_node": -1 if node is None else node,
                "local_cpulist": ",".join(map(str, self._cpus(node))),
                "config": sysfs.port_config(device.acs and folder is port),
                **{f"aer_dev_{kind}": sysfs.aer_text(kind, 0) for kind in AER_KINDS if device.aer},
            }
            sysfs.add_device(self.root, folder, its_driver, attributes)
        wires = (*(switch.wires if switch else ()), Wire(device.bus_id, gen, width, device.gb_per_s))
        return _Place(port / device.bus_id, wires, node)

    def _cpus(self, node: int | None) -> list[int]:
        """Returns a node's share of this machine's own CPUs, so that jobs can really be pinned."""
        cpus = sorted(os.sched_getaffinity(0))
        return cpus if node is None else cpus[node :: self._nodes] or cpus
