"""The harness's `Rig` on the virtual clock, for tests with the `virtual` mark.

The real daemon, its HTTP API, the simulator and rigctl all run in the test's own thread. Time passes only
while the test sleeps or waits for an answer, so a test cannot race the daemon. Stand-ins replace the
processes of the NVML worker and the supervisors, and the only probe is the check of CUDA.
"""

import asyncio
import io
import json
import logging
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from unittest.mock import patch

import msgspec
import pynvml
import pytest

from rigd.cli import main as rigctl
from rigd.client import Client
from rigd.daemon import main as rigd
from rigd.daemon.configfile import ConfigFile
from rigd.daemon.lifecycle import Daemon
from rigd.errors import EXIT_CANCELLED, RigError
from rigd.host import nvml, nvml_watch, nvml_worker, sockets
from rigd.host.nvml_protocol import Glance, Hello, Question, Watching, Xid
from rigd.host.probe import Failed
from rigd.runtime import jobfiles
from rigd.sim import faults, rigfile
from rigd.sim.hardware import Hardware
from rigd.sim.nvml import DESKTOP_PID, Library
from support import virtual_rig
from support.harness import Rig, until

STEP_S = 0.2  # Stand-ins poll this often, and no sleep of a test's is shorter.
LONGEST_WAIT_S = 600
_WAITS = re.compile(
    rf"(?:^|; )({re.escape(until('FILE')).replace('FILE', '[^ ]+')}|(?:exec )?sleep [0-9.]+)(?:; |$)"
)


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(virtual_rig.Clock())
        self.signal_handlers = {}
        self._trouble = None

    def call_exception_handler(self, context):
        """Has the test fail at once."""
        self._trouble = context
        self.stop()

    def run_until_complete(self, future):
        try:
            return super().run_until_complete(future)
        finally:
            trouble, self._trouble = self._trouble, None
            assert trouble is None

    def add_signal_handler(self, number, callback, *arguments):
        self.signal_handlers[number] = lambda: callback(*arguments)

    def pass_time(self, seconds):
        if not self.is_running():  # Otherwise it is one of the simulated driver's small delays.
            self.run_until_complete(asyncio.sleep(max(seconds, STEP_S)))

    def wait_for(self, awaitable, timeout_s):
        return self.run_until_complete(asyncio.wait_for(awaitable, timeout_s or LONGEST_WAIT_S))

    def cancel(self, tasks):
        while tasks := {
            task for task in tasks if not task.done()
        }:  # It repeats for those that would tidy up.
            for task in tasks:
                task.cancel()
            self.run_until_complete(asyncio.sleep(0))


class _Connection(socket.socket):
    """A client's socket, which lets the daemon run while it waits for an answer."""

    loop: _Loop

    def recv_into(self, *arguments):
        readable = asyncio.Event()
        self.loop.add_reader(self.fileno(), readable.set)
        try:
            self.loop.wait_for(readable.wait(), self.gettimeout())
        finally:
            self.loop.remove_reader(self.fileno())
        return super().recv_into(*arguments)


class _Worker:
    """The NVML worker's own functions on the simulated driver, with a task in place of each thread."""

    pid = DESKTOP_PID  # No real process has it, so the daemon may send it signals.

    def __init__(self, folder, option=None):
        assert option in (None, "--check"), f"the worker's {option} needs real processes"
        self.returncode, self.stdin, self.stdout = None, self, asyncio.StreamReader()
        self._hardware, self._tasks, self._gpus = Hardware(folder), set(), []
        self._binding = {"nvmlLib": Library(self._hardware), "_nvmlGetFunctionPointer_cache": {}}
        try:
            driver = self._call(nvml.start)
        except pynvml.NVMLError as error:
            self._send(Hello(fault=nvml.fault_of(error)))
            return
        self._send(Hello(driver))
        self._listed = [board for board in self._hardware.boards if not self._hardware.state(board).absent]
        if not option:
            self._gpus = list(map(nvml.Gpu, range(driver.card_count)))
            self._start(self._watch())

    def _call(self, function, *arguments):
        vars(pynvml).update(self._binding)
        return function(*arguments)

    def _start(self, work):
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def _send(self, message):
        self.stdout.feed_data(msgspec.json.encode(message) + b"\n")

    async def _reach(self, boards):
        """Waits for as long as a call into the driver would block."""
        await asyncio.sleep(0.001)
        while (self._hardware.folder / "stall").exists() or any(
            self._hardware.state(board).fault == "hung" for board in boards
        ):
            await asyncio.sleep(STEP_S)

    async def _watch(self):
        await self._reach(self._listed)
        self._call(nvml_watch.survey_peers, len(self._gpus), self._send)
        events, indices = self._call(nvml_watch.register, len(self._gpus))
        self._send(Watching(tuple(indices.values())))
        while indices:
            await asyncio.sleep(2 * STEP_S)
            with suppress(pynvml.NVMLError):
                event = self._call(pynvml.nvmlEventSetWait_v2, events, 0)
                self._send(Xid(indices[nvml_watch._address(event.device)], event.eventData))

    def write(self, line):
        if self.returncode is None:
            self._start(self._answer(msgspec.json.decode(line, type=Question | Glance)))

    async def _answer(self, question):
        if isinstance(question, Glance):
            await self._reach(self._listed)
            self._call(nvml_worker._glance, self._gpus, self._send)
        else:
            await self._reach([self._listed[question.index]])
            self._send(self._call(nvml_worker._answer, self._gpus[question.index], question))

    def kill(self):
        if self.returncode is None:
            self.returncode = -signal.SIGKILL
            for task in self._tasks:
                task.cancel()
            self.stdout.feed_eof()

    close = kill

    async def wait(self):
        pass


async def _emit_errors(injector, folder):
    """Does the work of the injector's thread."""
    owed = Counter()
    while True:
        for key, (per_s, emit) in injector._sources(Hardware(folder)).items():
            count, owed[key] = divmod(owed[key] + per_s * faults.TICK_S, 1)
            if count:
                emit(int(count))
        await asyncio.sleep(faults.TICK_S)


async def _run_command(launch, log):
    """Runs a job's command in a real shell, which takes no time, but for its `until` and `sleep` steps."""
    command, (rank,) = launch["command"], launch["ranks"]
    script = command[2] if command[:2] == ["sh", "-c"] and len(command) == 3 else shlex.join(command)
    code = 0
    for step in filter(None, _WAITS.split(script)):
        if step.startswith(("sleep ", "exec sleep ")):
            await asyncio.sleep(float(step.split()[-1]))
        elif _WAITS.fullmatch(step):
            while not os.path.exists(os.path.join(launch["cwd"], step.split()[4])):
                await asyncio.sleep(STEP_S)
        else:
            assert "sleep" not in step, f"{script!r} needs real processes"
            env = launch["env"] | rank["env"]
            code = subprocess.run(step, shell=True, cwd=launch["cwd"], env=env, stdout=log).returncode
    return code


async def _supervise(folder, launch, control):
    loop, cancelled = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(control, cancelled.set)
    with open(folder / jobfiles.JOB_LOG, "wb") as log:
        command, cancel = map(asyncio.create_task, (_run_command(launch, log), cancelled.wait()))
        for task in (command, cancel):
            task.set_name("job")
        try:
            await asyncio.wait((command, cancel), return_when=asyncio.FIRST_COMPLETED)
            if cancel.done():
                outcome = jobfiles.outcome(EXIT_CANCELLED, "cancelled", "cancelled")
            else:
                code = command.result()
                outcome = jobfiles.outcome(code, f"the command exited with code {code}" if code else "")
            outcome.update(ended_unix_s=time.time(), ended_monotonic_s=time.monotonic())
            jobfiles.write_json(folder / jobfiles.OUTCOME, outcome, durable=False)
        finally:
            command.cancel()
            cancel.cancel()
            loop.remove_reader(control)
            os.close(control)


async def _start_supervisor(_launcher, spawn):
    folder = spawn.folder.path
    taken = (folder / jobfiles.ticket_file(spawn.ticket)).rename(folder / jobfiles.LAUNCH)
    control = os.open(folder / jobfiles.CONTROL, os.O_RDWR)
    asyncio.create_task(_supervise(folder, json.loads(taken.read_text()), control), name="job")  # noqa: RUF006 (the loop's reader holds it)


class _Daemon:
    """A daemon in this process, with as much of Popen's interface as `Rig` needs."""

    def __init__(self, rig, loop):
        self._loop, self._code = loop, None
        self._task = loop.create_task(self._serve(rig))
        self._task.add_done_callback(lambda _: self._stack.close())
        self._stack = ExitStack()

    async def _serve(self, rig):
        stack, folder = self._stack, rig.state / "sim"
        server = stack.enter_context(sockets.listen(rig.socket))
        stack.callback(rig.socket.unlink)
        rig.state.mkdir(exist_ok=True)
        machine = rigd._simulated(rigfile.load_rig(str(rig._sim)), folder, "virtual", stack)
        if rig.options:
            option, file = rig.options
            assert option == "--kmsg"
            machine = rigd.replace(machine, kernel_log=str(file))
        stack.callback(asyncio.create_task(_emit_errors(machine.inject.__self__, folder)).cancel)
        config_file = ConfigFile(rig.folder / "rigd.toml", required=True)
        self.daemon = Daemon(machine, config_file, rig.state)
        await rigd._serve(lambda: self.daemon, server, lambda _: None)

    def _end_tasks(self):
        self._loop.cancel(task for task in asyncio.all_tasks(self._loop) if task.get_name() != "job")

    def poll(self):
        if self._code is None and self._task.done():
            self._end_tasks()
            try:
                self._code = self._task.result() or 0
            except RigError as error:
                self._code = error.exit_code
        return self._code

    def terminate(self):
        if self.poll() is None:
            self._loop.signal_handlers[signal.SIGTERM]()

    def kill(self):
        with patch.object(self.daemon, "close"):
            self._end_tasks()
        self.daemon.rig.store.close()
        self._code = -signal.SIGKILL

    def wait(self, timeout_s):
        self._loop.run_until_complete(asyncio.wait([self._task], timeout=timeout_s))
        assert self.poll() is not None, f"rigd is still running after {timeout_s} s"
        return self._code


class VirtualRig(Rig):
    def __init__(self, loop, *arguments):
        super().__init__(*arguments)
        self._loop = loop

    def _launch(self, _options):
        daemon = _Daemon(self, self._loop)
        self._loop.run_until_complete(asyncio.sleep(0))  # It listens by then.
        return daemon

    def ctl(self, *words, env=None, input=""):
        out, err = (io.TextIOWrapper(io.BytesIO(), write_through=True) for _ in range(2))
        with (
            pytest.MonkeyPatch.context() as changes,
            patch.dict(os.environ, self.env(**env or {}), clear=True),
        ):
            changes.chdir(self.folder)
            changes.setattr(sys, "argv", ["rigctl", *map(str, words)])
            changes.setattr(sys, "stdin", io.StringIO(input))
            for name in ("signal", "pthread_sigmask"):  # Their effects would outlast this command.
                changes.setattr(signal, name, lambda *_: ())
            with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as ended:
                rigctl.main()
        said = (stream.buffer.getvalue().decode() for stream in (out, err))
        return subprocess.CompletedProcess(words, ended.value.code, *said)

    def spawn(self, *words, **env):
        pytest.fail("rigctl in the background needs real processes")

    def worker(self):
        return self.process.daemon.rig.inventory.nvml._worker

    def cut_power(self):
        self.client.call("POST", "reload")
        self.stop(kill=True)
        self._loop.cancel(asyncio.all_tasks(self._loop))
        self.hardware.power_cycle()


@contextmanager
def started(folder, sim, config):
    """Yields a running rig. The process's clocks are virtual meanwhile, so there is one rig at a time."""
    assert time.monotonic() != virtual_rig.Clock.now, "a second rig needs real processes"
    loop, connect = _Loop(), Client._connect

    def connect_and_run(client):
        connection = _Connection(fileno=connect(client).detach())
        connection.loop = loop
        return connection

    async def start_worker(*command, **_):
        assert rigd.WORKER_MODULE in command, f"{command} needs real processes"
        return _Worker(folder / "state" / "sim", *command[command.index(rigd.WORKER_MODULE) + 1 :])

    def refuse_probe(_runner, task, *_):
        if task["kind"] == "driver":
            is_dead = Hardware(folder / "state" / "sim").host.is_cuda_dead
            return asyncio.sleep(0.3, Failed(None, "cuInit returns 999", True) if is_dead else None)
        loop.call_exception_handler({"message": "a probe needs real processes"})
        return asyncio.Event().wait()

    stand_ins = {
        "time.sleep": loop.pass_time,
        "asyncio.create_subprocess_exec": start_worker,
        "pynvml.nvmlLib": None,
        "pynvml._nvmlGetFunctionPointer_cache": {},
        "rigd.client.Client._connect": connect_and_run,
        "rigd.cli.quick.jobs": lambda: False,
        "rigd.host.child.kill": _Worker.kill,
        "rigd.host.launchers.Detached.start": _start_supervisor,
        "rigd.host.probe.Runner.run": refuse_probe,
        "rigd.sim.faults.Injector._emit_errors": lambda _: None,
        "rigd.sim.hardware.Hardware.open_cards": lambda _: None,
        # It would tell versions of a file apart by real times, which may be the same.
        "rigd.sim.hardware.Hardware._read": lambda _, path, build: build(json.loads(_read(path))),
    }
    with ExitStack() as stack:
        stack.enter_context(virtual_rig.clocks())
        for name, stand_in in (virtual_rig.NO_HOST | stand_ins).items():
            stack.enter_context(patch(name, stand_in))
        log = logging.getLogger("rigd")
        stack.callback(log.setLevel, log.level)
        log.setLevel(logging.INFO)
        log.addHandler(handler := logging.FileHandler(folder / "rigd.log"))
        stack.callback(handler.close)
        stack.callback(log.removeHandler, handler)
        stack.callback(loop.close)
        stack.callback(lambda: loop.cancel(asyncio.all_tasks(loop)))
        rig = VirtualRig(loop, folder, sim, config).start()
        stack.callback(rig.close)
        yield rig


def _read(path):
    with open(path) as file:
        return file.read()
