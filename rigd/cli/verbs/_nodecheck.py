"""`rigctl health --node-check`: the rig's health in the form that another scheduler acts on."""

import json
import os
import re
import socket
import subprocess
from typing import TYPE_CHECKING

from rigd.base import text
from rigd.cli.common import say
from rigd.client import Client
from rigd.errors import RigError

if TYPE_CHECKING:
    from rigd.client import records

REASON_PREFIX = "rigd: "  # It starts the reason of a node that this check has drained


def unfit(card: "records.Card", findings: "list[records.Finding]") -> str | None:
    """Returns why a card is unfit. Foreign use is no reason: another scheduler's jobs are all foreign."""
    if not card["schedulable"]:
        return "which has schedulable = false"
    if card["hold"]:
        return f"which is {card['hold']['kind']}: {card['hold']['reason']}"
    if card["state"] not in ("idle", "busy", "foreign"):
        return f"which is {card['state']}: {card['reason']}"
    if card["minor"] is None:
        return "whose device file is not known"
    failed = (f for f in findings if f["severity"] == "fail" and card["bus_id"] in f["gpus"])
    return next((f"which fails the check {finding['check']}" for finding in failed), None)


def trouble(client: Client, strict: bool) -> str | None:
    """Returns why the node is unfit for jobs. Cards with schedulable = false do not count."""
    try:
        status: records.Status = client.call("GET", "status")
        health: records.Health = client.call("GET", "health")
    except RigError as error:
        return error.cause  # Without the daemon, nothing enforces the caps.
    offered = {card["bus_id"]: card for card in status["gpus"] if card["schedulable"]}
    for finding in health["findings"]:
        counts = finding["severity"] == "fail" or (strict and finding["severity"] == "warn")
        if counts and (not finding["gpus"] or offered.keys() & finding["gpus"]):
            return finding["message"]
    return next((f"{bus_id}, {why}" for bus_id, card in offered.items() if (why := unfit(card, []))), None)


def report(scheduler: str, client: Client, strict: bool) -> int:
    why = text.printable(found)[:200] if (found := trouble(client, strict)) else None
    if scheduler == "htcondor":
        say(f"RigdHealthy = {why is None}", f"RigdReason = {json.dumps(re.sub(r'[^ -~]', '?', why or ''))}")
        return 0  # HTCondor reads the attributes, and takes any other code for a broken script
    _tell_slurm(why)
    return int(why is not None)


def _tell_slurm(why: str | None) -> None:
    """Drains or resumes the node, since slurmd ignores what its check returns.

    A node that someone else has drained is left to them.
    """
    node = os.environ.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]
    found = re.search(r"^\s*Reason=(.*)", _scontrol("show", "node", node), re.MULTILINE)
    if why and not found:
        _scontrol("update", f"NodeName={node}", "State=DRAIN", f"Reason={REASON_PREFIX}{why}")
    elif not why and found and found[1].startswith(REASON_PREFIX):
        _scontrol("update", f"NodeName={node}", "State=RESUME")
    say(f"{node} is not fit for jobs: {why}" if why else f"{node} is fit for jobs.")


def _scontrol(*words: str) -> str:
    env = {**os.environ, "PATH": f"{os.environ.get('PATH', os.defpath)}:/usr/local/bin:/usr/bin"}
    try:
        done = subprocess.run(["scontrol", *words], env=env, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise RigError(f"scontrol does not run: {error.strerror}.", "Put Slurm's programs on PATH.") from None
    if done.returncode:
        said = (done.stderr or done.stdout).strip().partition("\n")[0]
        raise RigError(
            f"scontrol {words[0]} failed: {said}", "Run the check as root, on a node of the cluster."
        )
    return done.stdout
