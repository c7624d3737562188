import compileall
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

# Idle threads of torch and numpy would spin, and take the cores from the tests that run beside them.
os.environ.update(OMP_WAIT_POLICY="passive", OPENBLAS_NUM_THREADS="1")

# `nohup` and `&` ignore these signals. Every child would inherit that, but a handler ends at exec.
for number in (signal.SIGINT, signal.SIGHUP):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)

pytest.register_assert_rewrite("support.harness")

from support import forked, leaks, virtual_harness  # noqa: E402
from support.harness import ROOT, Rig  # noqa: E402


def pytest_sessionstart(session):
    # Tests start these modules thousands of times, and the environment may forbid Python to cache them.
    if not hasattr(session.config, "workerinput"):
        for package in ("rigd", "tui", "benchmarks"):
            compileall.compile_dir(ROOT / package, quiet=2)


def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):  # The quick tests come last, so that all workers end together.
        items.sort(key=lambda item: not item.get_closest_marker("slow"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    mark = item.get_closest_marker("preload")
    forked.preload = mark.args[0] if mark and not item.get_closest_marker("gpu") else None


@pytest.fixture(scope="session", autouse=True)
def no_process_outlives_the_session():
    with leaks.forbidden():
        yield


@pytest.fixture(autouse=True)
def no_process_outlives_its_test():
    with leaks.forbidden():
        yield


@pytest.fixture
def folder():
    """Not tmp_path, which can be too long for a socket."""
    path = Path(tempfile.mkdtemp(prefix="rigd-test-"))
    yield path
    shutil.rmtree(path)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """What a script's ranks run on. See scripts/devices.py."""
    if request.param == "cuda" and not Path("/dev/nvidiactl").exists():
        pytest.skip("there is no NVIDIA driver")
    return request.param


@pytest.fixture
def start(folder, request):
    """Starts a daemon on a built-in rig, or on the text of a rig file."""
    marks = {mark.name for mark in request.node.iter_markers()}
    is_virtual = "virtual" in marks and "real" not in marks
    with ExitStack() as stack:

        def start_rig(sim="demo", config=""):
            own = Path(tempfile.mkdtemp(dir=folder))
            if is_virtual:
                return stack.enter_context(virtual_harness.started(own, sim, config))
            rig = Rig(own, sim, config).start()
            stack.callback(rig.close)
            return rig

        yield start_rig


@pytest.fixture
def rig(start):
    return start()


@pytest.fixture
def stranger():
    """A process that is none of rigd's."""
    with subprocess.Popen(["sleep", "170"]) as process:
        process.kill = lambda: (process.terminate(), process.wait())  # A virtual clock would not wait for it.
        yield process
        process.kill()
