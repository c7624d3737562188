"""Ends the containers that a job has started, which are children of their engine and not of the job.

The job finds a wrapper for each engine first on its PATH. That labels what it starts, and tells CUDA in there
which cards are the job's.
"""

import os
import shlex
import shutil
import subprocess
from contextlib import suppress

from rigd.base.commandline import CONTAINER_ENGINES
from rigd.runtime import jobfiles

STOP_GRACE_S = 5
PATIENCE_S = 20
_WRAPPER = """#!/bin/sh
[ "$1" = container ] && case "$2" in run | create) shift ;; esac
case "$1" in run | create)
    verb=$1
    shift
    : > {used}
    set -- "$verb" {options} "$@" ;;
esac
exec {engine} "$@"
"""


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
        options = ["--label", self._label]
        if env["CUDA_VISIBLE_DEVICES"].startswith("GPU-"):  # Numbers would mean other cards in a container.
            options += ["--env", f"CUDA_VISIBLE_DEVICES={env['CUDA_VISIBLE_DEVICES']}"]
        for name, engine in self._engines.items():
            used = shlex.quote(os.path.abspath(f"{name}.used"))
            with open(os.open(name, os.O_WRONLY | os.O_CREAT, 0o700), "w") as file:
                file.write(
                    _WRAPPER.format(used=used, options=shlex.join(options), engine=shlex.quote(engine))
                )
            env["PATH"] = os.pathsep.join((os.getcwd(), path))

    def end(self) -> list[str]:
        """Returns a sentence for each engine whose containers may still run."""
        troubles = []
        for name, engine in self._engines.items():
            if os.path.exists(f"{name}.used") and not self._stop(engine):
                troubles.append(
                    f"{name} did not stop the job's containers, which have the label {self._label}."
                )
        return troubles

    def _stop(self, engine: str) -> bool:
        def ask(*words: str) -> str:
            return subprocess.check_output((engine, *words), env=self._env, text=True, timeout=PATIENCE_S)

        with suppress(OSError, subprocess.SubprocessError):
            if running := ask("ps", "--quiet", "--filter", f"label={self._label}").split():
                ask("stop", "-t", str(STOP_GRACE_S), *running)
            return True
        return False
