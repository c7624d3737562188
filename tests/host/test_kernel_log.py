"""The kernel log's parser and reader, and the files that health reads."""

import random
import tarfile
from collections import Counter

import pytest

from rigd.base import pcifiles
from rigd.host import hostfacts
from rigd.host.kernellog import KernelLog
from rigd.host.logparse import LogParser
from rigd.host.sysfs import Sysfs, parse_acs, parse_bar1_bytes
from rigd.model.health import OomKill
from rigd.model.links import SlotMemory
from rigd.model.readings import Hop, Sensors, Sighting, Slot
from rigd.policy.health.errors import Tally
from rigd.policy.links import pcie
from rigd.policy.links.linkwatch import LinkWatch, is_loaded
from rigd.sim.sysfs import add_device
from support.harness import SHARED

needs_captures = pytest.mark.skipif(not SHARED.exists(), reason="needs the captures from real rigs")
XID = "NVRM: Xid (PCI:0000:c1:00): 79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus."
CARD = "0000:c1:00.0"


def parse(*lines):
    parser = LogParser()
    return [(entry.kind, entry.bus_id, entry.code) for line in lines if (entry := parser.parse(line))]


@pytest.mark.parametrize(
    "prefix",
    [
        "",
        "4,1234,5678,-;",
        "4,1234,5678,-,caller=T7;",
        "[ 110.213481] ",
        "<4>[ 1.5][  T291] ",
        "[Sun Feb 23 16:24:18 2025] ",
        "Sep 19 16:18:02 rig kernel: [68183.615790] ",
        "2026-12-25T09:00:00+00:00 rig kernel: ",
    ],
)
def test_an_xid_in_every_form(prefix):
    assert parse(prefix + XID) == [("xid", CARD, 79)]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["NVRM: Xid (0000:C1:00): 13, Graphics Exception"], [("xid", CARD, 13)]),
        (["NVRM: GPU 0000:c1:00.0: GPU has fallen off the bus."], [("fell_off", CARD, 0)]),
        (
            [
                "NVRM: The NVIDIA GPU 0000:c1:00.0",
                "NVRM: (PCI ID: 10de:2684) installed in this system has",
                "NVRM: fallen off the bus and is not responding to commands.",
            ],
            [("fell_off", CARD, 0)],
        ),
        (
            [
                "4,9,9,-;NVRM: The NVIDIA GPU 0000:c1:00.0\\x0aNVRM: installed in this system "
                "has\\x0aNVRM: fallen off the bus"
            ],
            [("fell_off", CARD, 0)],
        ),
        (["NVRM: GPU 0000:c1:00.0: RmInitAdapter failed! (0x24:0x72:1447)"], [("init_failed", CARD, 0)]),
        (["pci 0000:c1:00.0: BAR 1: no space for [mem size 0x10000000 64bit pref]"], [("bar", CARD, 0)]),
        (["pci 0000:c1:00.0: BAR 1 [mem size 0x10000000 64bit pref]: failed to assign"], [("bar", CARD, 0)]),
        (["pci 0000:c1:00.0: BAR 5: no space for [io  size 0x0080]"], []),  # CUDA needs no I/O ports.
        (["NVRM: BAR1 is 0M @ 0x0 (PCI:0000:c1:00.0)"], [("bar", CARD, 0)]),
        (["NVRM: API mismatch: the client has the version 2"], [("mismatch", None, 0)]),
        (
            ["nvidia 10000:01:00.0: AER: PCIe Bus Error: severity=Uncorrectable (Fatal), type=x"],
            [("fatal", "10000:01:00.0", 0)],
        ),
        (
            [
                "[ 5.1] {1}[Hardware Error]: event severity: recoverable",
                "[Hardware Error]:   device_id: 0000:c1:00.0",
                "nvidia 0000:c1:00.0: AER: aer_status: 0x00000040, aer_mask: 0x0",
            ],
            [("nonfatal", CARD, 0)],
        ),
        (["nvidia 0000:c1:00.0: AER: aer_status: 0x00000040, aer_mask: 0x0"], [("correctable", CARD, 0)]),
        (["nvidia 0000:c1:00.0: AER: aer_status: 0x00000000, aer_mask: 0x0"], []),
        ([f'6,1,1,-;audit: type=1400 name="/tmp/{XID}"', f"[ 1.0] audit: denied a kernel: {XID}"], []),
    ],
)
def test_what_the_kernel_and_the_driver_say(lines, expected):
    assert parse(*lines) == expected


@pytest.mark.parametrize(
    ("kind", "line"),
    [
        ("given_up", f"pcieport {CARD}: AER: device recovery failed"),
        ("given_up", f"pcieport {CARD}: AER: Device recovery failed"),
        ("given_up", f"pcieport {CARD}: AER: subordinate device reset failed"),
        ("given_up", f"nvidia {CARD}: AER: can't recover (no error_detected callback)"),
        ("given_up", f"nvidia {CARD}: not ready 65535ms after DPC; giving up"),
        ("given_up", f"nvidia {CARD}: Unable to change power state from D3cold to D0, device inaccessible"),
        (
            "contained",
            f"pcieport {CARD}: DPC: containment event, status:0x1f11: unmasked uncorrectable error",
        ),
        ("contained", f"dpc {CARD}:pcie010: DPC containment event, status:0x1f00 source:0x0000"),
        ("recovered", f"pcieport {CARD}: AER: device recovery successful"),
        ("iommu", f"nvidia {CARD}: AMD-Vi: Event logged [IO_PAGE_FAULT domain=0x000a address=0xb0139070]"),
        ("iommu", "AMD-Vi: Event logged [IO_PAGE_FAULT device=c1:00.0 domain=0x000a address=0xb0139070]"),
        ("iommu", f"pci 0000:00:00.2: AMD-Vi: Event logged [INVALID_DEVICE_REQUEST device={CARD} pasid=0x0]"),
        ("iommu", "DMAR: [DMA Read] Request device [c1:00.0] PASID ffffffff fault addr 9c000000"),
        ("iommu", "DMAR: [DMA Write NO_PASID] Request device [0xc1:0x00.0] fault addr 0x70ad5000"),
        (
            "iommu",
            f"arm-smmu-v3 arm-smmu-v3.0.auto: event: F_TRANSLATION client: {CARD} sid: 0x100 ssid: 0x0",
        ),
        (
            "init_failed",
            f"nvidia {CARD}: Direct firmware load for nvidia/580.1/gsp_ga10x.bin failed with error -2",
        ),
        (None, f"pcieport {CARD}: DPC: error containment capabilities: Int Msg #0, RPExt+"),
        (None, f"pcieport {CARD}: AER: Root Port link has been reset (0)"),
        (None, f"pci {CARD}: Adding to iommu group 14"),
        (None, "DMAR: DRHD: handling fault status reg 2"),
    ],
)
def test_the_many_words_of_aer_dpc_and_the_iommus(tmp_path, kind, line):
    assert read_all(tmp_path, f"[ 7.1] {line}", lambda entry: (entry.kind, entry.bus_id)) == (
        [(kind, CARD)] if kind else []
    )


def read_all(folder, content, pick):
    (folder / "log").write_text(content + "\n")
    log = KernelLog(str(folder / "log"), "boot")
    found = [pick(logged.entry) for logged in log.read()]
    log.close()
    return found


@pytest.mark.parametrize(
    "between",
    ["\\x0a", "#012", "\n               ", "\n[ 7.1] ", "\n4,2,9,-;", "\r\nSep 19 16:18:02 rig kernel: "],
)
@pytest.mark.parametrize(
    ("cause", "lines"),
    [
        (
            "needs_proprietary",
            ["installed in this system is not supported by open", "nvidia.ko, having no (GSP)."],
        ),
        ("needs_open", ["installed in this system requires use of the NVIDIA", "open kernel modules."]),
        (
            "needs_other_version",
            ["installed in this system is not supported by the", "NVIDIA 520.56.06 release."],
        ),
        (None, ["installed in this system has a trouble", "that is new."]),
    ],
)
def test_a_record_of_several_lines_is_one_record(tmp_path, between, cause, lines):
    lines = [f"The NVIDIA GPU {CARD} (PCI ID: 10de:1b38)", *lines]
    content = between.join(f"NVRM: {line}" for line in (*lines, "Please see the README.", "And more."))
    found = read_all(tmp_path, content, lambda entry: (entry.bus_id, entry.cause, entry.text))
    assert found[-1] == (CARD, cause, " ".join(lines)[:-1])
    assert all(found[-1][2].startswith(words) for _, _, words in found)


@pytest.mark.parametrize(
    ("to", "action"), [("0x2 (Node Reboot Required)", 2), ("0x2 (OS Reboot)", 2), ("0x0 (None)", 0)]
)
def test_the_recovery_action_is_the_one_that_it_has_changed_to(to, action):
    line = (
        f"NVRM: Xid (PCI:0000:c1:00): 154, GPU recovery action changed from 0x1 (GPU Reset Required) to {to}"
    )
    assert LogParser().parse(line).recovery_action == action


def test_no_line_makes_the_parser_raise():
    generator, parser = random.Random(6), LogParser()
    seeds = [
        XID,
        "{1}[Hardware Error]: device_id: 0000:c1:00.0",
        "x 0000:c1:00.0: PCIe Bus Error: severity=Corrected",
    ]
    parsed = 0
    for _ in range(3000):
        letters = list(generator.choice(seeds))
        for _ in range(generator.randint(0, 3)):
            letters[generator.randrange(len(letters))] = generator.choice(
                ["", "9" * 30, "\0", "[", ";", "\u0663"]
            )
        if entry := parser.parse("".join(letters)):
            parsed += 1
            assert entry.code < 10_000
    assert parsed > 1000


@needs_captures
def test_real_logs():
    def found(name):
        return Counter(parse(*(SHARED / "real/kernel-log" / name).read_text().splitlines()))

    assert found("dmesg-with-xid-119.log") == {("xid", "0000:9b:00.0", 119): 5}
    assert found("qemu-aer.log") == {
        ("nonfatal", "0000:06:00.0", 0): 1,
        ("unrecovered", "0000:06:00.0", 0): 1,
        ("unrecovered", "0000:04:01.0", 0): 1,
        ("correctable", "0000:02:00.0", 0): 5,
        ("correctable", "0000:05:00.0", 0): 2,
        ("correctable", "0000:04:00.0", 0): 3,
        ("correctable", "0000:00:11.0", 0): 1,
    }


def test_a_file_is_followed_through_half_lines_rotation_and_absence(tmp_path):
    path = tmp_path / "log"
    log = KernelLog(str(path), "boot")
    assert (log.read(), "No such file" in log.problem) == ([], True)
    path.write_text(XID[:20])
    assert log.read() == []
    with open(path, "ab") as file:
        file.write(XID[20:].encode() + b"\n" + b"\xff" * 10**6 + b"\n" + XID.encode() + b"\n")
    assert [logged.entry.code for _ in range(10) for logged in log.read()] == [79, 79]
    path.rename(tmp_path / "old")
    path.write_text(XID + "\n")
    assert [logged.live for logged in log.read()] == [True]
    log.close()


@needs_captures
def test_counters_slots_and_acs_in_real_files(tmp_path):
    for kind in pcifiles.AER_KINDS:
        assert pcifiles.parse_aer((SHARED / f"real/sysfs/aer_dev_{kind}").read_text()) == 0
    with tarfile.open(SHARED / "real/sysfs/qemu-switch.tar.gz") as archive:
        archive.extractall(tmp_path, filter="tar")
    root, devices = str(tmp_path / "sys"), tmp_path / "sys/bus/pci/devices"
    assert [
        pcifiles.aer_errors(root, bus_id, "correctable") for bus_id in ("0000:02:00.0", "0000:00:01.0")
    ] == [5, None]
    (devices / "0000:05:00.0/vendor").write_text("0x10de")
    (devices / "0000:05:00.0/class").write_text("0x030000")
    (slot,) = Sysfs(root).slots()
    assert (slot.name, slot.bar1_bytes, slot.acs_ports) == ("1", 4096, ())


@pytest.mark.parametrize(
    ("kind", "ports"),
    [
        ("slot", [{"vendor": "0x8086", "device": "0x1901"}]),
        ("emulated", [{"vendor": "0x15ad"}]),
        ("emulated", [{"vendor": "0x8086", "device": "0x3420"}, {}, {}]),
        ("emulated", [{"subsystem_vendor": "0x1af4"}]),
        ("tunnelled", [{}, {"removable": "removable"}, {"removable": "removable"}]),
        ("tunnelled", [{}, {"vendor": "0x8086", "device": "0x15ef"}, {}]),
        ("slot", [{}, {"removable": "fixed"}, {}]),
    ],
)
def test_ports_that_say_nothing_about_the_slot(tmp_path, kind, ports):
    folder = tmp_path / "devices/pci0000:00"
    for bus, attributes in enumerate([*ports, {"vendor": "0x10de", "class": "0x030000"}]):
        folder /= f"0000:{bus:02x}:00.0"
        add_device(tmp_path, folder, "", attributes)
    assert [slot.port_kind for slot in Sysfs(str(tmp_path)).slots()] == [kind]


def test_odd_values():
    assert pcifiles.parse_aer("Receiver Error 2\nBad TLP 3\nTOTAL_ERR_COR 4\n") == 4
    assert pcifiles.parse_aer("Receiver Error 2\nBad TLP 3") == 5
    assert [pcifiles.parse_aer(content) for content in ("", "TOTAL_ERR_COR -1", "\0\0")] == [None] * 3
    assert [parse_bar1_bytes(content) for content in ("", "0x1 0x2 0x0\n0x0 0x0 0x0")] == [None, 0]
    acs = bytes(256) + bytes([1, 0, 0x01, 0x14]).ljust(0x40, b"\0") + bytes([0x0D, 0, 1, 0, 0x1F, 0, 0x1D, 0])
    loop = bytes(256) + bytes([1, 0, 0x01, 0x10, 0, 0, 0, 0])
    assert [parse_acs(config) for config in (acs, loop, b"\xff" * 4096, bytes(64))] == [
        True,
        False,
        False,
        None,
    ]


def test_logind_is_read_with_its_drop_ins(tmp_path):
    assert not hostfacts.removes_ipc(tmp_path)
    (tmp_path / "run/systemd/seats").mkdir(parents=True)
    (tmp_path / "etc/systemd/logind.conf.d").mkdir(parents=True)
    (tmp_path / "etc/systemd/logind.conf").write_text("[Login]\n#RemoveIPC=no\n")
    assert hostfacts.removes_ipc(tmp_path)
    (tmp_path / "etc/systemd/logind.conf.d/rig.conf").write_text("[Login]\nRemoveIPC = no\n")
    assert not hostfacts.removes_ipc(tmp_path)


def test_a_dozen_errors_in_half_an_hour_are_no_warning_and_a_storm_is_remembered():
    tally = Tally()
    for second in range(1800):
        tally.read(500 + second // 150, second)
        assert tally.grade("correctable", second) == "info"
    tally.read(5000, 1800)
    assert [tally.grade("correctable", at) for at in (1801, 1900, 9000)] == ["fail", "warn", "info"]
    tally.read(3, 9001)  # The counter was reset.
    assert tally.within(60, 9001) == 0


def test_a_link_that_narrows_at_rest_or_is_slow_for_a_moment_is_sound():
    slots: dict[str, SlotMemory] = {}
    watch = LinkWatch(slots)

    def look(now, gen, width, loaded):
        slot = Slot(
            CARD, "nvidia", None, (), (Hop("0000:00:01.0", gen, width, 4, 4), Hop(CARD, gen, width, 4, 16))
        )
        seen = Sighting(CARD, 0, slot=slot)
        watch.observe(
            {CARD: pcie.segments(seen, None, slots)},
            {CARD: Sensors(utilization_percent=100 if loaded else 0)},
            now,
        )
        (segment,) = pcie.segments(seen, None, slots)
        return segment.loaded_gen, segment.working_width

    assert look(0, 1, 1, False) == (None, 1)
    assert [look(1, 1, 4, True), look(2, 4, 4, True), look(3, 1, 1, False)] == [(None, 4), (4, 4), (4, 4)]
    assert [look(now, 1, 1, True) for now in (4, 5, 6)] == [(4, 1), (4, 1), (1, 1)]
    assert not is_loaded(Sensors(utilization_percent=60, pstate=8))


SIZES = "total-vm:41000000kB, anon-rss:3000kB, file-rss:4kB, shmem-rss:72kB"


@pytest.mark.parametrize(
    ("line", "shortage"),
    [
        (
            f"3,9,5,-;Out of memory: Killed process 4711 (pt_data_worker) {SIZES}, UID:1000 pgtables:9kB",
            "host",
        ),
        (f"[ 9.5] Memory cgroup out of memory: Killed process 4711 (python) {SIZES}", "limit"),
        (f"Out of memory (oom_kill_allocating_task): Killed process 4711 (a (b) c) {SIZES}", "host"),
        (f"Jan  4 03:00:00 rig kernel: [ 9.5] Killed process 4711 (python), UID 0, {SIZES}", "host"),
        (f'audit: type=1400 name="Out of memory: Killed process 4711 (python) {SIZES}"', None),
    ],
)
def test_a_kill_for_memory_is_read_with_its_pid_and_size(line, shortage):
    entry = LogParser().parse(line)
    assert (entry and entry.oom_kill) == (shortage and OomKill(4711, 3072 * 1024, shortage))
