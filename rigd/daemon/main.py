"""The `rigd` program: reads its options, chooses the machine and serves until it is told to stop."""

import argparse
import asyncio
import fcntl
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from pathlib import Path

from rigd.base import paths, sdnotify, text
from rigd.base.options import Parser
from rigd.daemon.api import requestlimits, routes
from rigd.daemon.configfile import ConfigFile
from rigd.daemon.lifecycle import Daemon, has_run_before
from rigd.daemon.machine import Machine
from rigd.daemon.store.powerfile import PowerFile
from rigd.errors import BadInput, RigError
from rigd.host import inhibitor, launchers, sockets
from rigd.host.nvml_client import WORKER_MODULE, Nvml
from rigd.model.config import Config
from rigd.policy.health import fan_rules
from rigd.sim import build, faults, past, rigfile
from rigd.sim.hardware import Hardware
from rigd.version import VERSION

log = logging.getLogger("rigd")

BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
RELEASE_DEADLINE_S = 20
WORKER_COMMAND = [sys.executable, "-m", WORKER_MODULE]


def _parser() -> Parser:
    parser = Parser("rigd", "Manages this machine's NVIDIA cards and their jobs. It stays in the foreground.")
    parser.add_argument("--version", action="version", version=f"rigd {VERSION}")
    parser.add_argument("--config", metavar="FILE", type=Path, help=f"default: {paths.config_file()}")
    parser.add_argument("--state-dir", metavar="DIR", type=Path, help=f"default: {paths.state_dir()}")
    parser.add_argument("--socket", metavar="PATH", type=Path, help=f"default: {paths.own_socket()}")
    parser.add_argument("--sim", metavar="NAME|FILE", help="a simulated rig: demo, mixed7, rack26 or a file")
    parser.add_argument("--sysfs", metavar="DIR", type=Path, help="stands for /sys")
    parser.add_argument(
        "--kmsg", metavar="FILE", type=Path, help="stands for /dev/kmsg; a plain file is followed"
    )
    parser.add_argument(
        "--release-fans", action="store_true", help="only give back the fans that a killed rigd had set"
    )
    return parser


class _OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return text.printable(super().formatMessage(record))


def main() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine("%(asctime)s %(message)s" if sys.stderr.isatty() else "%(message)s"))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    try:
        _run(_parser().parse_args())
    except RigError as error:
        print(text.complaint("rigd", error.cause, error.advice), file=sys.stderr)
        sys.exit(error.exit_code)


def _run(options: argparse.Namespace) -> None:
    config_file = ConfigFile((options.config or Path(paths.config_file())).absolute(), bool(options.config))
    simulated_rig = rigfile.load_rig(options.sim) if options.sim is not None else None
    if options.sysfs and not options.sysfs.is_dir():
        raise BadInput(f"--sysfs: {options.sysfs} is not a folder.", "Give one that is laid out like /sys.")
    if options.kmsg and (options.kmsg.is_dir() or not options.kmsg.parent.is_dir()):
        raise BadInput(
            f"--kmsg: {options.kmsg} is no file.", "Give one that holds the kernel's log, or will."
        )
    # A simulated rig's jobs and caps stay out of the real rig's state.
    default_state_dir = Path(paths.state_dir(), f"sim-{Path(options.sim).stem}" if simulated_rig else "")
    state_dir = (options.state_dir or default_state_dir).absolute()
    socket_path = options.socket or Path(paths.own_socket())
    if options.release_fans:
        _release_fans(state_dir, simulated_rig)
        return
    if config_file.error and not has_run_before(state_dir):  # Then there are no caps to bring back.
        raise config_file.error

    with ExitStack() as stack:
        requestlimits.raise_file_limit()
        server, metrics_from_systemd = sockets.from_systemd()
        listen_for_metrics = _listen_for_metrics if server is None else lambda _: metrics_from_systemd
        if server is None:
            server = sockets.listen(socket_path)
            stack.callback(socket_path.unlink, missing_ok=True)
        stack.enter_context(server)
        os.umask(0o022)  # jobs run as their users, and reach their folders through the state folder
        try:
            _claim(state_dir, stack)
            boot_id = BOOT_ID.read_text().strip()
            machine = Machine("/sys", "/dev/kmsg", WORKER_COMMAND, boot_id)
            if simulated_rig:
                machine = _simulated(simulated_rig, state_dir / "sim", boot_id, stack)
            if options.sysfs:
                machine = replace(machine, sysfs_root=str(options.sysfs.absolute()))
            if options.kmsg:
                machine = replace(machine, kernel_log=str(options.kmsg))
        except OSError as error:
            advice = "Check that folder and its disk, or give another --state-dir."
            raise RigError(f"cannot use the state in {state_dir}: {error}.", advice) from None
        machine = replace(machine, launcher=launchers.choose(), inhibit_sleep_command=inhibitor.COMMAND)
        asyncio.run(_serve(lambda: Daemon(machine, config_file, state_dir), server, listen_for_metrics))


def _release_fans(state_dir: Path, simulated_rig: rigfile.Rig | None) -> None:
    if uuids := PowerFile(state_dir).memory.fans:
        with ExitStack() as stack:
            _claim(state_dir, stack)
            command = WORKER_COMMAND
            if simulated_rig:
                command = build.build(simulated_rig, state_dir / "sim").python_command(WORKER_MODULE)
            nvml = Nvml(command)
            asyncio.run(nvml.release_fans_afresh(uuids, RELEASE_DEADLINE_S))
        if stuck := uuids - nvml.released_fans:
            failure = fan_rules.stuck_at_fixed_speed((), ", ".join(sorted(stuck)))
            raise RigError(failure.message, failure.advice)


def _listen_for_metrics(config: Config) -> socket.socket | None:
    try:
        return sockets.listen_tcp(*config.metrics.listen.address) if config.metrics.listen else None
    except OSError as error:  # caps matter more, so this is only a warning
        log.warning("cannot serve metrics on %s: %s", config.metrics.listen, error.strerror)
        return None


def _simulated(rig: rigfile.Rig, folder: Path, boot_id: str, stack: ExitStack) -> Machine:
    simulation = build.build(rig, folder)
    injector = stack.enter_context(closing(faults.Injector(rig, folder)))
    if simulation.new:
        injector.inject_rig_files_faults()
    return Machine(
        sysfs_root=str(simulation.sysfs_root),
        kernel_log=str(folder / "kmsg"),
        nvml_worker_command=simulation.python_command(WORKER_MODULE),
        boot_id=f"{boot_id} {simulation.boot_id}",
        read_host=injector.host_facts,
        circuits=rig.circuits,
        simulated=True,
        job_prefix="rigd (simulated): ",
        job_python_path=(simulation.job_python_path,),
        job_env=simulation.job_env,
        probe_env=simulation.probe_env,
        inject=injector.inject,
        invent_past=lambda *given: past.Story(Hardware(folder), *given).tell(),
    )


def _claim(state_dir: Path, stack: ExitStack) -> None:
    state_dir.mkdir(parents=True, exist_ok=True)
    lock = os.open(state_dir / "lock", os.O_CREAT | os.O_RDONLY, 0o600)  # The disk may be read-only.
    stack.callback(os.close, lock)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise RigError(
            f"another rigd is using {state_dir}.", "Stop it, or give another --state-dir."
        ) from None


async def _serve(
    make_daemon: Callable[[], Daemon],
    server: socket.socket,
    listen_for_metrics: Callable[[Config], socket.socket | None],
) -> None:
    signals = asyncio.Queue[int]()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    daemon = make_daemon()
    try:
        await daemon.start()
        rig = daemon.rig
        for_metrics = listen_for_metrics(rig.config)
        rig.metrics_address = for_metrics.getsockname()[:2] if for_metrics else None
        async with (
            routes.serving(daemon, server),
            routes.serving_metrics(daemon, for_metrics) if for_metrics else nullcontext(),
        ):
            cards = text.counted(len(rig.cards()), "simulated card" if rig.simulated else "card")
            log.info("serving %s on %s", cards, server.getsockname())
            for fault in rig.own_faults():
                log.error("rigd: %s %s %s", fault.message, fault.advice, fault.cost)
            sdnotify.send("READY=1", f"STATUS=serving {cards}")
            running = asyncio.create_task(daemon.run())
            running.add_done_callback(lambda _: signals.put_nowait(signal.SIGTERM))
            while await signals.get() == signal.SIGHUP:
                await daemon.try_reload("SIGHUP")
            log.info("stopping; the cards stay capped and jobs run on")
            sdnotify.send("STOPPING=1")
            daemon.rig.jobs.stopping = True
            running.cancel()
        await daemon.stop()
        if running.done() and not running.cancelled():
            running.result()  # A daemon that has failed exits with an error, and so is started again.
    finally:
        await daemon.close()
