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
from rigd.model.cards import Card
from rigd.model.config import Config
from rigd.model.jobs import Order
from rigd.runtime.probes.report import Task

IMPORT_S = 120  # How long importing torch may take, from a cold disk.
CARDS_A_TIMEOUT = 8  # Each so many cards get one timeout, since NCCL takes longer to connect many.
# A probe gets only these of a job's variables, since every user can read those of a service.
_FINDS_TORCH = ("HOME", "LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONUSERBASE")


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
    host_busbw_gb_per_s: float | None = None
    host_problem: str | None = None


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
    def __init__(
        self, config: Callable[[], Config], python_path: Sequence[str], env: Mapping[str, str]
    ) -> None:
        self.note: str | None = None
        self._config = config
        self._python_path = python_path
        self._env = {"PATH": os.defpath, **loader_variables(), **env}

    @property
    def _python(self) -> str:
        return self._config().bench.python or sys.executable

    async def run(
        self,
        task: Task,
        cards: Sequence[Card],
        env: Mapping[str, str],
        take: Callable[[Line], None],
        like: Order | None = None,
    ) -> Failed | None:
        """Runs a probe, and returns its failure or None. With `like`, it has that job's user and Python.

        Its answers, and one card's failure, go to `take`.
        """
        config, python = self._config(), (like and like.request.python) or self._python
        own = {
            name: value for name, value in (like.request.env if like else {}).items() if name in _FINDS_TORCH
        }
        variables = {
            **self._env,
            **own,
            "PYTHONPATH": os.pathsep.join(filter(None, (*self._python_path, own.get("PYTHONPATH")))),
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
            "CUDA_VISIBLE_DEVICES": ",".join(card.uuid or "" for card in cards),
            "CUDA_CACHE_DISABLE": "1",  # its user may have no home
            "CUDA_MPS_PIPE_DIRECTORY": "/nonexistent",  # it would wait for another user's MPS jobs
            "NCCL_RAS_ENABLE": "0",
            "NCCL_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            **env,
        }
        # NCCL asks after every card that it can open, so a probe has to be confined just as a job is.
        minors = [card.minor for card in cards if card.minor is not None]
        is_confined = config.jobs.confine and len(minors) == len(cards)
        try:
            async with child.running(
                [python, "-m", "rigd.runtime.probes"],
                variables,
                pwd.getpwuid(like.caller.uid) if like and os.geteuid() == 0 else self._user(),
                json.dumps(task).encode(),
                with_cards=True,
                minors=minors if is_confined else None,
            ) as running:
                timeout_s = config.bench.timeout_s * max(1, len(cards) / CARDS_A_TIMEOUT)
                return await self._listen(running, take, timeout_s)
        except (OSError, KeyError, ValueError, RigError) as error:
            return Failed(None, f"{python} cannot be started: {error}", False)

    def _user(self) -> pwd.struct_passwd | None:
        if os.geteuid() != 0:
            return None
        user = child.account(self._config().bench.user)
        # The service cannot look into homes, and its own files are open to all.
        if systemd.is_manager() or child.can_reach(user.pw_uid, [self._python, *self._python_path]):
            return user
        self.note = (
            f"Probes run as root without capabilities, since the user {user.pw_name} cannot reach their files"
        )
        return None

    async def _listen(
        self, running: child.Child, take: Callable[[Line], None], timeout_s: float
    ) -> Failed | None:
        loop, decoder = asyncio.get_running_loop(), msgspec.json.Decoder(Line)
        doing: Doing | None = None
        failure: Failed | None = None
        last_words, deadline = "", loop.time() + max(IMPORT_S, timeout_s)
        try:
            while raw := await asyncio.wait_for(_next_line(running.output), deadline - loop.time()):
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
            code = await asyncio.wait_for(running.process.wait(), timeout_s)
            how = f"it was killed by signal {-code}" if code < 0 else f"it exited with code {code}"
        except asyncio.TimeoutError:
            code, how = 1, f"it made no progress for {text.duration(timeout_s if doing else IMPORT_S)}"
        if not code:
            return None
        if last_words:
            how += f": {last_words}"
        message = failure.message if failure else how
        return Failed(doing.card if doing else None, text.printable(message), doing is not None)
