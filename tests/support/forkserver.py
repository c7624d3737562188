"""python forkserver.py SOCKET_FD IMPORTS: runs the imports once, and then starts programs by forking.

In this process `subprocess.Popen` does not execute this venv's Python again. Its child stays a fork, and is
set up as the interpreter would set it up. If torch is preloaded, launchers (the daemon, a supervisor,
torchrun) start their own children in the same way. So each rank is a real child of its launcher, with its
own pipes, signals and command line. Without torch, the daemon forks only its simulated NVML worker.

What differs from a new interpreter: the preloaded modules are there before sitecustomize runs, processes
share a hash seed, the stack begins with the launcher's frames, and modules are not torn down at exit.
"""

import atexit
import ctypes
import functools
import gc
import importlib.machinery
import io
import json
import os
import runpy
import select
import shutil
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NoReturn

BIN = os.path.dirname(sys.executable)
LAUNCHERS = ("rigd", "rigctl", "rigd.runtime.supervisor", "torchrun")
_PR_SET_MM, _PR_SET_MM_MAP = 35, 14

_libc = ctypes.CDLL(None)
_libc.sbrk.restype = ctypes.c_void_p
_server_pid = os.getpid()
_library_path = sys.path[1:]
_start_fresh = subprocess.Popen.__init__
_kept: list[object] = []  # What must not be freed: the parent's objects, and the memory that /proc reads.


@dataclass
class Program:
    command: list[str]  # as /proc shows it
    option: str | None  # -m, -c, or None for a script
    target: str
    arguments: list[str]
    env: dict[str, str]


def _python_path(env: Mapping[str, str]) -> list[str]:
    return [os.path.abspath(each) for each in env.get("PYTHONPATH", "").split(os.pathsep) if each]


def _finds_another_torch(env: Mapping[str, str]) -> bool:
    return any(os.path.isdir(os.path.join(folder, "torch")) for folder in _python_path(env))


def _parse(words: list[str], env: dict[str, str]) -> Program | None:
    """Returns None unless the command is this venv's Python, with options that a fork can honour."""
    if words[0] == "env" and words[1:2] == ["-u"] and len(words) > 3:
        return _parse(words[3:], {name: value for name, value in env.items() if name != words[2]})
    file = shutil.which(words[0], path=env.get("PATH", os.defpath)) or ""
    if os.path.dirname(file) != BIN or _finds_another_torch(env):
        return None
    if os.path.basename(file) in LAUNCHERS:
        words = [sys.executable, file, *words[1:]]
    elif not os.path.basename(file).startswith("python"):
        return None
    match words[2:] if words[1:2] in (["-u"], ["-S"]) else words[1:]:
        case ["-m" | "-c" as option, target, *arguments]:
            return Program(words, option, target, arguments, env)
        case [script, *arguments] if not script.startswith("-"):
            return Program(words, None, script, arguments, env)
    return None


def _start_forked(self: "subprocess.Popen[Any]", args: Any, **options: Any) -> None:
    env = dict(os.environ if options.get("env") is None else options["env"])
    is_plain = not (isinstance(args, str) or any(map(options.get, ("shell", "executable", "user"))))
    program = _parse(list(map(os.fsdecode, args)), env) if is_plain else None
    if program and (os.getpid() == _server_pid or "torch" in sys.modules or program.target == "rigd.sim"):
        # Popen calls this when the child has its pipes, folder and session, in place of the exec.
        options["preexec_fn"] = functools.partial(
            _become, program, options.get("preexec_fn"), set(options.get("pass_fds", ()))
        )
    _start_fresh(self, args, **options)


def _become(program: Program, prepare: Callable[[], None] | None, passed_fds: set[int]) -> NoReturn:
    if prepare:
        prepare()
    _reset_process(program, passed_fds)
    code = 0
    try:
        _reset_interpreter(program)
        _run(program)
    except SystemExit as leaving:
        code = leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
        if not isinstance(leaving.code, int | None):
            print(leaving.code, file=sys.stderr)
    except BaseException as error:
        code = -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename == __file__:
            frames = frames.tb_next
        sys.last_value = error.with_traceback(frames)
        sys.excepthook(type(error), error, frames)
    finally:
        _exit(code)


def _reset_process(program: Program, passed_fds: set[int]) -> None:
    """Does what the kernel does at an exec."""
    gc.freeze()  # Collecting an object of the parent's could close a descriptor that is in use again.
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            _kept.append(signal.signal(number, signal.SIG_DFL))
    _show_in_proc(program.command, program.env)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2} - passed_fds:
        with suppress(OSError):  # The listing's own is closed already.
            os.close(descriptor)


def _show_in_proc(command: list[str], env: Mapping[str, str]) -> bool:
    """Sets /proc/self/cmdline and environ. Returns False if the kernel does not allow that."""
    bounds = []
    for words in (command, [f"{name}={value}" for name, value in env.items()]):
        content = b"".join(os.fsencode(word) + b"\0" for word in words)
        _kept.append(memory := ctypes.create_string_buffer(content))
        bounds += [ctypes.addressof(memory), ctypes.addressof(memory) + len(content)]
    with open("/proc/self/stat") as file:
        stat = dict(enumerate(file.read().rpartition(")")[2].split(), 3))  # numbered as in proc(5)
    code_data_and_heap = [int(stat[field]) for field in (26, 27, 45, 46, 47)]
    layout = struct.pack("12QIi", *code_data_and_heap, _libc.sbrk(0), int(stat[28]), *bounds, 0, 0, -1)
    size, unused = ctypes.c_ulong(len(layout)), ctypes.c_ulong(0)
    return not _libc.prctl(_PR_SET_MM, ctypes.c_ulong(_PR_SET_MM_MAP), layout, size, unused)


def _reset_interpreter(program: Program) -> None:
    """Does what Python does as it starts, and what the preloaded libraries do as they are imported."""
    if signal.getsignal(signal.SIGINT) is signal.SIG_DFL:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_IGN)
    if program.env.get("PYTHONPATH") != os.environ.get("PYTHONPATH"):  # It may hold another copy of rigd.
        _kept.extend(sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "rigd")
    os.environ.clear()
    os.environ.update(program.env)
    if logging := sys.modules.get("logging"):
        logging.root.handlers.clear()
        logging.root.setLevel(logging.WARNING)
    if tempfile := sys.modules.get("tempfile"):
        tempfile.tempdir = None  # type: ignore[attr-defined]
    if torch := sys.modules.get("torch"):
        torch.seed()
        torch.set_num_threads(int(program.env.get("OMP_NUM_THREADS", len(os.sched_getaffinity(0)))))
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()

    own_path = _python_path(program.env)
    sys.path[:] = [*own_path, *_library_path]
    sys.path_importer_cache.clear()
    sys.argv, sys.orig_argv = [program.option or program.target, *program.arguments], program.command
    _kept.append(sys.modules["__main__"])
    sys.modules["__main__"] = main = ModuleType("__main__")
    if not program.option:
        main.__file__ = os.path.abspath(program.target)
    site = importlib.machinery.PathFinder.find_spec("sitecustomize", own_path)
    is_launcher = os.path.basename(program.target) in LAUNCHERS
    if site or not is_launcher:  # Any other program's children would inherit its state.
        subprocess.Popen.__init__ = _start_fresh  # type: ignore[method-assign]
    if site:
        sys.modules.pop("sitecustomize", None)
        importlib.import_module("sitecustomize")


def _run(program: Program) -> None:
    main = vars(sys.modules["__main__"])
    if program.option == "-m":
        sys.path.insert(0, os.getcwd())
        runpy._run_module_as_main(program.target)  # type: ignore[attr-defined]
    elif program.option == "-c":
        sys.path.insert(0, "")
        exec(compile(program.target, "<string>", "exec"), main)
    else:
        sys.path.insert(0, os.path.dirname(os.path.realpath(program.target)))
        with open(program.target, "rb") as file:
            code = compile(file.read(), main["__file__"], "exec")
        exec(code, main)


def _exit(code: int) -> NoReturn:
    try:
        files = [each for each in gc.get_objects() if issubclass(type(each), io.IOBase)]
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        for file in files:
            with suppress(OSError, ValueError):
                file.flush()
        if code == -signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)
    finally:
        os._exit(code)


def serve(connection: socket.socket) -> None:
    """Starts a program for each request, until the connection closes.

    A request brings three descriptors: standard output, standard error, and a pipe that gets a line with the
    pid and later a line with the exit code.
    """
    children: dict[int, subprocess.Popen[bytes]] = {}
    woken, wake = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.signal(signal.SIGINT, lambda *_: None)  # After Ctrl-C the fixtures still need the exit codes.
    while True:
        if woken in select.select([connection.fileno(), woken], [], [])[0]:
            os.read(woken, 4096)
        else:
            request, descriptors, *_ = socket.recv_fds(connection, 2**20, 3)
            if not request:
                return
            output, errors, status = descriptors
            children[status] = subprocess.Popen(**json.loads(request), stdout=output, stderr=errors)
            os.write(status, b"%d\n" % children[status].pid)
            os.close(output)
            os.close(errors)
        for status in [status for status, child in children.items() if child.poll() is not None]:
            with suppress(BrokenPipeError):
                os.write(status, b"%d\n" % children.pop(status).returncode)
            os.close(status)


if __name__ == "__main__":
    gc.disable()
    exec(sys.argv[2], {})
    gc.freeze()
    gc.enable()
    if _show_in_proc(sys.orig_argv, os.environ):  # rigd finds a job's processes through /proc.
        subprocess.Popen.__init__ = _start_forked  # type: ignore[method-assign, assignment]
    serve(socket.socket(fileno=int(sys.argv[1])))
