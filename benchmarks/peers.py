"""pueue and gflow, each with a daemon of its own in a folder.

gflow is `runqd` on PyPI, and pueue is on conda-forge.
"""

import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from racks import BIN

Env = dict[str, str]


@contextmanager
def _daemon(folder: Path, start: Sequence[object], check: Sequence[object]) -> Iterator[Env]:
    places = ("HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_RUNTIME_DIR")
    env = {"PATH": f"{BIN}:{os.environ['PATH']}", "USER": "owner", **dict.fromkeys(places, str(folder))}
    if not shutil.which(str(start[0]), path=env["PATH"]):
        sys.exit(f"{start[0]} is not on PATH; see the top of {__file__}")
    quiet = subprocess.DEVNULL
    with subprocess.Popen(list(map(str, start)), env=env, cwd=folder, stdout=quiet, stderr=quiet) as daemon:
        try:
            while subprocess.run(list(map(str, check)), env=env, capture_output=True).returncode:
                assert daemon.poll() is None, f"{start[0]} has ended"
                time.sleep(0.1)
            yield env
        finally:
            daemon.terminate()


@contextmanager
def pueue(folder: Path) -> Iterator[Env]:
    with _daemon(folder, ["pueued"], ["pueue", "status"]) as env:
        yield env


@contextmanager
def gflow(folder: Path) -> Iterator[Env]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (folder / "gflow").mkdir()
    settings = f'[daemon]\nhost = "127.0.0.1"\nport = {port}\n[executor]\ntype = "process"\n'
    (folder / "gflow" / "gflow.toml").write_text(settings)
    with _daemon(folder, ["gflowd"], ["gqueue"]) as env:
        yield env
