"""Findings on the host and the probes, and what rigd cannot see."""

from collections.abc import Iterator, Mapping

from rigd.base import text
from rigd.model.health import Finding, HostFacts
from rigd.policy.health.facts import Facts

SHM_WANTED_BYTES = 10**9  # This is NVIDIA's advice for NCCL.
REBOOT_SIGNS_SHOWN = 4


def shared_memory(host: HostFacts) -> Iterator[Finding]:
    if host.shm_free_bytes is not None and host.shm_free_bytes < SHM_WANTED_BYTES:
        yield Finding(
            "shm",
            "warn",
            (),
            f"/dev/shm has {text.size(host.shm_free_bytes)} free of "
            f"{text.size(host.shm_total_bytes or 0)}, and NCCL wants 1 GB.",
            "Clear it, or enlarge it: `sudo mount -o remount,size=8G /dev/shm`, "
            "or --shm-size for a container.",
            "NCCL may fail to start, and a data loader's workers may die of a bus error.",
        )
    if host.removes_ipc:
        yield Finding(
            "shm_logout",
            "warn",
            (),
            "logind removes a user's shared memory when they log out.",
            "Set RemoveIPC=no in /etc/systemd/logind.conf, and restart systemd-logind.",
            "A job may crash when its user's last session ends.",
        )


def host(facts: Facts) -> Iterator[Finding]:
    if signs := facts.reboot_signs:
        more = len(signs) - REBOOT_SIGNS_SHOWN
        yield Finding(
            "reboot",
            "fail",
            (),
            "Reboot needed: NVIDIA's driver has had a fatal error, after which CUDA starts on no card.",
            "Reboot the host. If it happens again, look for the first Xid before it in `dmesg`.",
            "No job starts until then. Running jobs are left alone, and will probably fail.",
            (
                *signs[:REBOOT_SIGNS_SHOWN],
                *([f"the same on {text.counted(more, 'more card')}"] if more > 0 else []),
            ),
        )
    if facts.stalled and not facts.driver_fault:
        yield Finding(
            "driver",
            "warn",
            (),
            f"NVIDIA's driver has stalled: {len(facts.stalled)} cards have fallen silent at once.",
            "One card's firmware can hold the driver's lock for 45 s, and `dmesg` then names it with Xid "
            "119. If the stall lasts, reboot.",
            "No job starts until it answers again. Running jobs go on, and no card counts as lost.",
        )
    if fault := facts.driver_fault:
        advice = (
            "Reboot once the running jobs have ended. To keep it from recurring, hold the driver's "
            "packages back from unattended upgrades."
        )
        if fault.kind != "mismatch":
            advice = "rigd keeps trying. Check that `nvidia-smi` works, and read `dmesg`."
        yield Finding(
            "driver", "fail", (), f"{fault.message}.", advice, "No job starts. Running jobs are left alone."
        )
    yield from shared_memory(facts.host)


def probes(facts: Facts) -> Iterator[Finding]:
    results = facts.results
    if results.nccl_broken and not facts.reboot_signs:
        advice = "Reboot. `rigctl bench` tries again, and lifts this if NCCL starts."
        message = "Reboot needed: NCCL no longer starts since a card was lost."
        yield Finding(
            "nccl", "fail", (), message, advice, "Jobs on several cards wait.", (results.nccl_broken,)
        )
    elif failure := results.allreduce_failure:
        advice = (
            "Run `rigctl bench --gpus` on fewer cards to find the one at fault. "
            "Try with the IOMMU and ACS off."
        )
        message = f"All-reduce fails on {facts.named(failure.gpus)}, with every known workaround."
        yield Finding(
            "allreduce",
            "fail",
            failure.gpus,
            message,
            advice,
            "DDP jobs there will probably fail too.",
            (failure.message,),
        )
    if works := results.workaround:
        advice = (
            "Try with the IOMMU and ACS off, or another driver. `rigctl bench` drops "
            "the setting once it is not needed."
        )
        message = (
            f"All-reduce works only with {text.variables(works.env)}, which jobs on several cards now get."
        )
        yield Finding("nccl_workaround", "warn", (), message, advice, "Traffic may take a slower path.")
    again = "rigd does not repeat it unasked. Run `rigctl bench --gpus` on {} when you are ready."
    yield from _by_reason(facts, results.barred, "Check the riser and the power first. " + again)
    yield from _by_reason(
        facts, results.failed, "If rigd's torch does not suit these cards, set python under [bench]. " + again
    )
    if facts.probe_note:
        yield Finding(
            "probe_user", "info", (), f"{facts.probe_note}.", "Install rigd where every user can read it."
        )


def _by_reason(facts: Facts, reasons: Mapping[str, str], advice: str) -> Iterator[Finding]:
    for reason in dict.fromkeys(reasons.values()):
        if gpus := tuple(card.bus_id for card in facts.cards if reasons.get(card.uuid or "") == reason):
            cost = "Plans go by the link rates. Jobs run as usual."
            yield Finding(
                "probe",
                "warn",
                gpus,
                f"{facts.named(gpus)}: {reason}.",
                advice.format("it" if len(gpus) == 1 else "them"),
                cost,
            )


def blind_spots(facts: Facts) -> Iterator[Finding]:
    def unseen(check: str, bus_ids: list[str], what: str, advice: str) -> Iterator[Finding]:
        if bus_ids:
            yield Finding(check, "info", tuple(bus_ids), f"{facts.named(bus_ids)}: {what}.", advice)

    paths = facts.paths
    hidden = {bus_id: path[-1].port_kind for bus_id, path in paths.items() if path[-1].port_kind != "slot"}
    yield from unseen(
        "link_unverified",
        [bus_id for bus_id, path in paths.items() if not all(segment.loaded_gen for segment in path)],
        "link speed is not verified, since an idle link rests at Gen1",
        "`rigctl health --load` loads idle cards.",
    )
    yield from unseen(
        "link_unknown",
        [bus_id for bus_id, path in paths.items() if not (path[-1].expected_width or bus_id in hidden)],
        "rigd cannot see how wide the slot is",
        "Set `expect` under [[gpu]].",
    )
    for kind in dict.fromkeys(hidden.values()):
        yield from unseen(
            "link_unknown",
            [bus_id for bus_id in hidden if hidden[bus_id] == kind and not paths[bus_id][-1].expected_width],
            f"the port is {kind}, and so says nothing about the slot",
            "`rigctl bench` measures the link, and `expect` under [[gpu]] says what it should be.",
        )
    yield from unseen(
        "aer_unavailable",
        [
            b
            for b, path in paths.items()
            if not all((end, "correctable", False) in facts.tallies for end in path[-1].ends)
        ],
        "rigd cannot see AER counters at both ends of the link, and goes by the kernel log and replays",
        "Turn AER on in the firmware, and take pci=noaer off the kernel's command line.",
    )
    yield from unseen(
        "xid_unavailable",
        list(facts.without_xid_events),
        "NVML reports no Xids, so rigd sees them in the kernel log alone",
        "Nothing needs doing while that log is readable.",
    )
    if facts.log_problem:
        message = (
            f"rigd cannot see the kernel log ({facts.log_problem}), and so no errors that firmware "
            "handles or that came before it started."
        )
        advice = "Read it on the container's host" if facts.host.is_container else "Run rigd as root"
        yield Finding("log_unavailable", "info", (), message, f"{advice}, or give --kmsg.")
