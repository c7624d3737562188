"""Runs a probe as an unprivileged child, and reads its answers."""

import asyncio
import json
import os
import pwd
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import msgspec
from msgspec import Struct

from rigd.base import text
from rigd.errors import RigError
from rigd.host import child, systemd
from rigd.host.package import loader_variables
from rigd.model.config import BenchSettings
from rigd.runtime.probes.report import Task

IMPORT_S = 120  # How long importing torch may take, from a cold disk.
CARDS_A_TIMEOUT = 8  # Each so many cards get one timeout, since NCCL takes longer to connect many.


class Doing(Struct, tag=True):
    step: Literal["open", "copy", "together", "connect", "reduce", "pulse"]
    card: int | None  # The card's index in the task.


class Copied(Struct, tag=True):
    card: int
    h2d_gb_per_s: float
    d2h_gb_per_s: float
    both_gb_per_s: float
    links: list[tuple[int | None, int | None]]
    aer_errors: int | None
    bad_bytes: int


class Together(Struct, tag=True):
    gb_per_s: list[tuple[int, float]]
    groups: list[tuple[str | None, list[int], float]]


class Reduced(Struct, tag=True):
    busbw_gb_per_s: float
    algbw_gb_per_s: float
    size_bytes: int


class Failed(Struct, tag=True):
    card: int | None
    message: str
    started: bool  # False if the probe never got as far as the cards, and so says nothing about them.


Line = Doing | Copied | Together | Reduced | Failed


async def _next_line(output: asyncio.StreamReader) -> bytes:
    try:
        return await output.readline()
    except ValueError:  # The line is too long to be an answer, and is dropped.
        return b"\n"


class Runner:
    def __init__(self, settings: BenchSettings, python_path: Sequence[str], env: Mapping[str, str]) -> None:
        self.note: str | None = None
        self.settings = settings
        self._python_path = python_path
        self._env = {
            "PATH": os.defpath,
            "PYTHONPATH": os.pathsep.join(python_path),
            **loader_variables(),
            **env,
        }

    @property
    def _python(self) -> str:
        return self.settings.python or sys.executable

    async def run(
        self, task: Task, uuids: Sequence[str], env: Mapping[str, str], take: Callable[[Line], None]
    ) -> Failed | None:
        """Runs a probe, and returns its failure or None.

        Its answers, and one card's failure, go to `take`.
        """
        variables = {
            **self._env,
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
            "CUDA_VISIBLE_DEVICES": ",".join(uuids),
            "CUDA_CACHE_DISABLE": "1",  # its user may have no home
            "CUDA_MPS_PIPE_DIRECTORY": "/nonexistent",  # it would wait for another user's MPS jobs
            "NCCL_RAS_ENABLE": "0",
            "NCCL_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            **env,
        }
        try:
            async with child.running(
                [self._python, "-m", "rigd.runtime.probes"], variables, self._user(), True
            ) as process:
                assert process.stdin
                process.stdin.write(json.dumps(task).encode())
                process.stdin.close()
                return await self._listen(
                    process, take, self.settings.timeout_s * max(1, len(uuids) / CARDS_A_TIMEOUT)
                )
        except (OSError, RigError) as error:
            return Failed(None, f"{self._python} cannot be started: {error}", False)

    def _user(self) -> pwd.struct_passwd | None:
        if os.geteuid() != 0:
            return None
        user = child.account(self.settings.user)
        # The service cannot look into homes, and its own files are open to all.
        if systemd.is_manager() or child.can_reach(user.pw_uid, [self._python, *self._python_path]):
            return user
        self.note = (
            f"Probes run as root without capabilities, since the user {user.pw_name} cannot reach their files"
        )
        return None

    async def _listen(
        self, process: asyncio.subprocess.Process, take: Callable[[Line], None], timeout_s: float
    ) -> Failed | None:
        assert process.stdout
        loop, decoder = asyncio.get_running_loop(), msgspec.json.Decoder(Line)
        doing: Doing | None = None
        failure: Failed | None = None
        last_words, deadline = "", loop.time() + max(IMPORT_S, timeout_s)
        try:
            while raw := await asyncio.wait_for(_next_line(process.stdout), deadline - loop.time()):
                try:
                    line = decoder.decode(raw)
                except (msgspec.DecodeError, UnicodeError):  # torch or NCCL has printed this line.
                    last_words = raw.decode(errors="replace").strip()[:200] or last_words
                    continue
                if isinstance(line, Failed) and line.card is None:
                    failure = failure or line  # the later ones follow from it
                    continue
                doing = line if isinstance(line, Doing) else doing
                deadline = loop.time() + timeout_s
                take(line)
            code = await asyncio.wait_for(process.wait(), timeout_s)
            how = f"it was killed by signal {-code}" if code < 0 else f"it exited with code {code}"
        except asyncio.TimeoutError:
            code, how = 1, f"it made no progress for {text.duration(timeout_s if doing else IMPORT_S)}"
        if not code:
            return None
        if last_words:
            how += f": {last_words}"
        message = failure.message if failure else how
        return Failed(doing.card if doing else None, text.printable(message), doing is not None)
