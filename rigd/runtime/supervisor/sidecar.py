"""The supervisor's end of a program from rigd.runtime.sidecars."""

import json
import math
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

from rigd.base import prctl, text
from rigd.errors import EXIT_NOT_RUN
from rigd.runtime import jobfiles

EXIT_WAIT_S = 20
# Without the job's folder on the path, where a file might bear the name of a module.
_START = "import sys; del sys.path[0]; from rigd.runtime.sidecars.{} import main; main()"


class Sidecar:
    def __init__(
        self,
        name: Literal["rendezvous", "trackers"],
        orders: object,
        python: str,
        env: Mapping[str, str],
        cwd: str,
        umask: int,
    ) -> None:
        self.offers: list[Any] | None = None  # Every part's offer, once all the parts have met.
        self.verdict: jobfiles.Outcome | None = None  # How the job as a whole has ended.
        self.remarks: list[str] = []
        self._name = name
        self._rest = b""
        self._last_words = "it said nothing"
        self._told = False
        self._due_at = math.inf
        self._process = subprocess.Popen(
            [python, "-c", _START.format(name)],
            env={key: value for key, value in env.items() if key != jobfiles.BRIEF_VARIABLE}
            | {"CUDA_VISIBLE_DEVICES": ""},
            cwd=cwd,
            umask=umask,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=prctl.die_with_parent,
        )
        self._send(orders)

    def fileno(self) -> int:
        assert self._process.stdout
        return self._process.stdout.fileno()

    def feed(self, data: bytes) -> None:
        """Takes in the sidecar's output. Empty data means that the sidecar has ended."""
        *lines, self._rest = (self._rest + data).split(b"\n")
        for line in (each.decode(errors="replace") for each in lines if each.strip()):
            if not line.startswith(jobfiles.NEWS_MARK):
                self._last_words = line[:200]
                continue
            with suppress(ValueError):
                news = json.loads(line.removeprefix(jobfiles.NEWS_MARK))
                self.offers = self.offers or news.get("offers")
                self.verdict = self.verdict or news.get("verdict")
                self.remarks += [text.printable(news["remark"])] if "remark" in news else []
        if not data and self._name == "trackers" and not self._told:
            self.remarks.append(
                f"No tracker is recording: {text.printable(self._last_words)}. The job goes on."
            )
        elif not data:
            why = f"its watch on the other machines ended: {self._last_words}"
            self.verdict = self.verdict or jobfiles.outcome(EXIT_NOT_RUN, why)

    def tell(self, ending: jobfiles.Outcome) -> None:
        if not self._told:
            self._told = True
            # The error is from the job's output, and stays on this machine.
            self._send({**ending, "error": None})

    def dismiss(self, now: float) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        self._due_at = min(self._due_at, now + EXIT_WAIT_S)

    def spared(self, now: float) -> int | None:
        """Returns the sidecar's pid while it may still finish by itself, and None after that."""
        return self._process.pid if now < self._due_at else None

    def _send(self, value: object) -> None:
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.write(json.dumps(value).encode() + b"\n")
