import tarfile

import pytest

from rigd.base.pcifiles import parse_gen, parse_width
from rigd.costmodel.steptime import Wire
from rigd.host.sysfs import Sysfs, parse_cpus
from rigd.model.cards import Link
from rigd.model.readings import Hop, Identity, Sensors, Sighting, Slot
from rigd.policy.links import pcie
from rigd.sim.sysfs import add_device
from support.harness import SHARED

CARD = {"vendor": "0x10de", "class": "0x030200"}


def test_values_as_kernels_spell_them():
    speeds = ("2.5 GT/s PCIe", "8 GT/s", "16.0 GT/s PCIe", "64.0 GT/s PCIe", "Unknown", "Unknown speed", "")
    assert [parse_gen(speed) for speed in speeds] == [1, 3, 4, 6, None, None, None]
    assert [parse_width(width) for width in ("4", "16", "0", "63", "255", "", "x4")] == [4, 16] + [None] * 5
    assert parse_cpus("0-2,72-73,9") == (0, 1, 2, 72, 73, 9)
    assert parse_cpus("") == ()


def test_a_card_below_vmd_with_unreadable_links(tmp_path):
    port = tmp_path / "devices/pci0000:00/0000:00:0e.0/pci10000:e0/10000:e0:06.0"
    add_device(tmp_path, port, "pcieport", {"max_link_speed": "8 GT/s", "max_link_width": 255})
    add_device(tmp_path, port / "10000:e1:00.0", "", {**CARD, "current_link_width": 63, "numa_node": -1})
    add_device(tmp_path, port / "10000:e1:00.1", "", {"vendor": "0x10de", "class": "0x040300"})
    (port / "current_link_speed").mkdir()  # reading it fails, as it can on a real device
    path = (Hop("10000:e0:06.0", None, None, 3, None), Hop("10000:e1:00.0", None, None, None, None))
    assert Sysfs(str(tmp_path)).slots() == [Slot("10000:e1:00.0", None, None, (), path)]


def test_no_sysfs_is_no_slots(tmp_path):
    assert Sysfs(str(tmp_path / "absent")).slots() == []


@pytest.mark.skipif(not SHARED.exists(), reason="needs the captures from real kernels")
def test_the_path_through_a_switch_in_a_real_kernels_tree(tmp_path):
    with tarfile.open(SHARED / "real/sysfs/qemu-switch.tar.gz") as archive:
        archive.extractall(tmp_path, filter="tar")
    devices = [link.resolve() for link in sorted((tmp_path / "sys/bus/pci/devices").iterdir())]
    deepest = max(devices, key=lambda device: len(device.parts))
    for name, value in CARD.items():
        (deepest / name).write_text(value)
    (slot,) = Sysfs(str(tmp_path / "sys")).slots()
    assert [hop.bus_id for hop in slot.path] == list(deepest.parts[-4:])
    assert (slot.path[0].gen, slot.path[0].width, slot.path[0].max_gen) == (1, 1, 3)


def test_without_a_port_in_sight_the_link_comes_from_nvml():
    identity = Identity(0, "GPU-0", "0000:00:05.0", card_max_gen=4, slot_max_gen=3)
    seen = Sighting("0000:00:05.0", 0, identity, Sensors(link_gen=1, link_width=8))
    path = pcie.segments(seen, None, {})
    assert pcie.card_link(seen, path) == Link(gen=1, width=8, expected_gen=3, expected_width=None)
    assert pcie.wires(path) == (Wire("0000:00:05.0", 3, 8),)
    assert pcie.wires(pcie.segments(Sighting("0000:00:05.0"), None, {})) == ()
