"""Ends the containers that a job has started, which are children of their engine and not of the job.

The job finds a wrapper for each engine first on its PATH, which runs engine.py.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

from rigd.base import procfs
from rigd.base.commandline import CONTAINER_ENGINES
from rigd.runtime import jobfiles
from rigd.runtime.supervisor import engine

STOP_GRACE_S = 5
PATIENCE_S = 20


def is_pause_process(pid: int) -> bool:
    """Rootless podman leaves this process to hold the namespaces of all its user's containers."""
    name = procfs.contents(pid, "comm").strip()
    return name == b"podman pause" or (name == b"catatonit" and procfs.command(pid)[1:] == ["-P"])


def _is_podman(path: str) -> bool:
    """The package podman-docker installs `docker` as a script that runs podman."""
    with suppress(OSError), open(path, "rb") as file:
        start = file.read(1024)
        if start.startswith(b"#!") and b"/podman" in start:
            return True
    return os.path.basename(os.path.realpath(path)) == "podman"


class Containers:
    def __init__(self, launch: jobfiles.Launch) -> None:
        self._env = env = launch["env"]
        self._label = f"rigd.job={env['RIGD_JOB_ID']}-{os.urandom(8).hex()}"
        path = env.get("PATH", os.defpath)
        self._engines = {
            name: found for name in CONTAINER_ENGINES if (found := shutil.which(name, path=path))
        }
        if (name := os.path.basename(launch["command"][0])) in CONTAINER_ENGINES and (
            named := shutil.which(launch["command"][0], path=path)
        ):
            self._engines[name], launch["command"][0] = named, name
        for name, program in self._engines.items():
            setting = engine.Setting(
                engine=program,
                is_podman=_is_podman(program),
                label=self._label,
                uuids=launch["card_uuids"],
                card_ids=env["CUDA_VISIBLE_DEVICES"].split(","),
                has_every_card=not launch["other_cards"],
                record=os.path.abspath(f"{name}.used"),
            )
            # The supervisor's own Python may need these.
            loader = [f"{key}={value}" for key, value in os.environ.items() if key.startswith("LD_")]
            words = "env", *loader, sys.executable, "-IS", engine.__file__, json.dumps(setting)
            with open(os.open(name, os.O_WRONLY | os.O_CREAT, 0o700), "w") as file:
                file.write(f'#!/bin/sh\nexec /usr/bin/{shlex.join(words)} "$@"\n')
            env["PATH"] = os.pathsep.join((os.getcwd(), path))

    def end(self) -> list[str]:
        """Returns a sentence for each engine whose containers may still run."""
        troubles = []
        for name, program in self._engines.items():
            started: dict[tuple[str, ...], list[str]] = {}
            with suppress(OSError, ValueError), open(f"{name}.used") as file:
                for use in map(json.loads, file):
                    started.setdefault((program, *use["global_options"]), []).extend(use["started"])
            if [command for command, ids in started.items() if not self._stop(command, ids)]:
                troubles.append(
                    f"{name} did not stop the job's containers, which have the label {self._label}."
                )
        return troubles

    def _stop(self, command: Sequence[str], started: Sequence[str]) -> bool:
        def ask(*words: str) -> str:
            return subprocess.check_output((*command, *words), env=self._env, text=True, timeout=PATIENCE_S)

        with suppress(OSError, subprocess.SubprocessError):
            filters = f"label={self._label}", *(f"id={each}" for each in dict.fromkeys(started))
            if running := [
                found for each in filters for found in ask("ps", "--quiet", "--filter", each).split()
            ]:
                ask("stop", "-t", str(STOP_GRACE_S), *dict.fromkeys(running))
            return True
        return False
