"""The steps of `rigctl selftest`. They go through the daemon, as a user's own work does."""

import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from rigd.base import paths, text
from rigd.cli.jobs import attach, commands, jobargs, submit
from rigd.cli.probing import follow_probe
from rigd.client import Client, rows
from rigd.errors import Forbidden

if TYPE_CHECKING:
    from rigd.client import records

DATA = Path(paths.PACKAGE, "data")
SETTLE_S = 15
START_S = 60
JOB_LIMIT = "10m"
LOWER_BY_W = 10
CLOCK_MHZ = 1200
ENERGY_TOLERANCE = 0.3  # The comparison takes two seconds, and both figures lag by up to one.

Result = tuple[Literal["ok", "failed", "skipped"], list[str]]


def _soon(condition: Callable[[], object]) -> bool:
    deadline = time.monotonic() + SETTLE_S
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.2)
    return bool(met)


def _sees_cuda(python: str) -> bool:
    code = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([python, "-c", code], capture_output=True, check=False).returncode == 0


@dataclass
class Checks:
    client: Client
    cards: "list[records.Card]"  # These are the idle ones.
    python: str | None

    def _now(self, card: "records.Card") -> "records.Card":
        status: records.Status = self.client.call("GET", "status")
        return next(each for each in status["gpus"] if each["uuid"] == card["uuid"])

    @contextmanager
    def _job(self, cards: "list[records.Card]", *words: str) -> "Iterator[records.JobAnswer]":
        gpus = "".join(f"{card['uuid']}," for card in cards)
        own = ["--gpus", gpus, "--name", "selftest", "--time-limit", JOB_LIMIT]
        own += ["--python", self.python] if self.python else []
        asked = jobargs.parse(jobargs.parser_for("selftest", "", ""), [*own, *words])
        job: records.Submitted = self.client.call(
            "POST", "jobs", {**submit.in_context(asked), "cwd": tempfile.gettempdir()}
        )
        try:
            yield attach.wait_for(self.client, job["id"], "started", START_S)
        finally:
            attach.until_ended(self.client, self.client.call("POST", f"jobs/{job['id']}/cancel"))

    def nvml(self) -> Result:
        survey: records.NvmlSurvey = self.client.call("POST", "selftest/nvml")
        calls = survey["calls"]
        lines = [
            f"{name}: {text.duration(survey['median_s'][name])}, "
            f"at most {text.duration(survey['longest_s'][name])}"
            + "".join(f"; {count} x {how}" for how, count in seen.items() if set(seen) != {"ok"})
            for name, seen in calls.items()
        ]
        broken = any(set(seen) - {"ok", "unsupported"} for seen in calls.values())
        for each in survey["energy"]:
            counted_j, from_power_j = each["counted_j"], each["from_power_j"]
            agree = abs(counted_j - from_power_j) <= ENERGY_TOLERANCE * from_power_j
            broken |= not agree
            lines.append(
                f"Card {each['index']}: its energy counter added {counted_j:.0f} J, "
                f"{'and' if agree else 'BUT'} its power readings come to {from_power_j:.0f} J."
            )
        return "failed" if broken or not calls else "ok", [f"{len(calls)} functions were called.", *lines]

    def cap(self) -> Result:
        """Sets a limit as a job's own cap, which the daemon undoes even if this program is killed."""
        card = self.cards[0]
        before_w, floor_w = card["limit_w"], card["min_limit_w"]
        if before_w is None or floor_w is None:
            return "skipped", ["The card does not tell its limits."]
        tried_w = round(max(floor_w, before_w - LOWER_BY_W) if before_w > floor_w else floor_w + LOWER_BY_W)
        with self._job([card], "--power", str(tried_w), "--launcher", "none", "--", "sleep", "600") as job:
            was_set = job["state"] == "running" and _soon(lambda: self._now(card)["limit_w"] == tried_w)
            found = self._now(card)
        restored = _soon(lambda: self._now(card)["limit_w"] == before_w)
        line = (
            f"Card {card['index']}: {before_w:g} W, asked for {tried_w} W and read "
            f"{text.figure(found['limit_w'])}, then {text.figure(self._now(card)['limit_w'])} W."
        )
        why = [] if was_set else [job["reason"] or found["cap"]["reason"]]
        return "ok" if was_set and restored else "failed", [line, *why]

    def clocks(self) -> Result:
        card = self.cards[0]
        with self._job([card], "--clock", str(CLOCK_MHZ), "--launcher", "none", "--", "sleep", "600") as job:
            cap = self._now(card)["cap"]
        if not (job["state"] == "running" and cap["clock_mhz"] and cap["state"] in ("held", "none")):
            return "failed", [job["reason"] or cap["reason"]]
        unlocked = _soon(lambda: self._now(card)["cap"]["state"] in ("held", "none"))
        return "ok" if unlocked else "failed", [
            f"Card {card['index']} took a lock at {cap['clock_mhz']} MHz."
        ]

    def fans(self) -> Result:
        card = self.cards[0]
        try:
            answer: records.Identified = self.client.call(
                "POST", "gpus/identify", {"gpus": card["uuid"], "seconds": SETTLE_S}
            )
        except Forbidden as error:
            return "skipped", [error.cause]
        if answer["probe"]:
            self.client.call("POST", f"probes/{answer['probe']['id']}/cancel")
            return "skipped", answer["probe"]["notes"]
        rose = _soon(lambda: (self._now(card)["fan_percent"] or 0) > (card["fan_percent"] or 0))
        self.client.call("POST", "gpus/identify", {"gpus": card["uuid"], "seconds": 0})
        return "ok" if rose else "failed", [
            f"The fans of card {card['index']} {'sped up' if rose else 'stayed'}."
        ]

    def probes(self) -> Result:
        asked = {"kind": "bench", "gpus": ",".join(card["uuid"] or card["bus_id"] for card in self.cards)}
        probe = follow_probe(self.client, self.client.call("POST", "probes", asked))
        lines = [
            f"{link['bus_id']}: {link['h2d_gb_per_s']:.1f} GB/s in and {link['d2h_gb_per_s']:.1f} out at "
            f"{text.link(link['gen'], link['width'])}, {link['bad_bytes']} bad bytes."
            for link in probe["links"]
        ]
        if reduced := probe["allreduce"]:
            lines.append(
                f"All-reduce: {reduced['busbw_gb_per_s']:.1f} GB/s. {text.variables(reduced['env'])}".strip()
            )
            lines += rows.host_buffer(reduced)
        sound = sum(not link["bad_bytes"] for link in probe["links"]) == len(self.cards)
        return "ok" if probe["state"] == "done" and sound else "failed", [*lines, *probe["errors"]]

    def _train(self, *words: str) -> Result:
        with self._job(self.cards, "--no-fast", *words) as job:
            job = attach.until_ended(self.client, job) if job["state"] != "queued" else job
        output = b"".join(self.client.stream(f"jobs/{job['id']}/log", tail_bytes=2**14)).decode(
            errors="replace"
        )
        lines = output.replace(os.path.expanduser("~") + os.sep, "~/").splitlines()
        if job["state"] != "succeeded":
            return "failed", [job["reason"] or job["state"], *lines[-15:]]
        said = [
            line for line in lines if re.search("Measured|^loss|^Fused kernels|^Shared host memory", line)
        ] + job["advice"][:1]
        if job["simulated"] or not _sees_cuda(commands.find_python(self.python)):
            return "skipped", ["It trained on the CPU, so CUDA and NCCL went untested; see --python.", *said]
        return "ok", said

    def syncs(self) -> Result:
        return self._train(
            "--no-observe", "--", commands.find_python(self.python), "-m", "rigd.runtime.probes.syncs"
        )

    def helper_job(self) -> Result:
        return self._train(str(DATA / "train.py"), "--compress", "auto", "--", "--steps", "6")

    def unedited_job(self) -> Result:
        return self._train(str(DATA / "ddp.py"), "--accum", "2", "--compress", "fp16")
