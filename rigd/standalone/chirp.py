"""HTCondor tells no node where the first one is, so they trade its address through the job's spool folder."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import suppress

from rigd.errors import RigError
from rigd.standalone.schedulers import Allocation, Env

POLL_S = 1
_LIBEXEC = ("/usr/libexec/condor", "/usr/lib/condor/libexec")


def _program(env: Env) -> str:
    folders = [*env.get("PATH", os.defpath).split(os.pathsep), *_LIBEXEC]
    with suppress(OSError):
        folders.append(
            subprocess.run(["condor_config_val", "LIBEXEC"], capture_output=True, text=True).stdout.strip()
        )
    if not (found := shutil.which("condor_chirp", path=os.pathsep.join(filter(None, folders)))):
        raise RigError(
            "condor_chirp is not on this node.", "Put HTCondor's libexec on PATH, or set MASTER_ADDR."
        )
    return found


def _start_count(env: Env) -> str:
    """Returns how often the job has started, so that an evicted one does not read its earlier file."""
    with suppress(OSError), open(env.get("_CONDOR_JOB_AD", ""), errors="replace") as ad:
        for line in ad:
            name, _, value = line.partition("=")
            if name.strip() == "NumShadowStarts" and value.strip().isdecimal():
                return value.strip()
    return "0"


def trade_address(allocation: Allocation, env: Env, patience_s: float) -> str:
    chirp = _program(env)
    file = f"{env['_CONDOR_REMOTE_SPOOL_DIR']}/rigd-address.{_start_count(env)}"
    deadline = time.monotonic() + patience_s

    def call(*words: str, said: str = "") -> "subprocess.CompletedProcess[str]":
        left_s = max(deadline - time.monotonic(), POLL_S)
        try:
            return subprocess.run(
                [chirp, *words], input=said, capture_output=True, errors="replace", timeout=left_s
            )
        except subprocess.TimeoutExpired:
            raise RigError("condor_chirp does not answer.", "Set MASTER_ADDR to do without it.") from None

    if allocation.position == 0:
        address = socket.getfqdn()
        if (done := call("put", "-mode", "cwt", "-", file, said=json.dumps(address))).returncode:
            raise RigError(
                f"condor_chirp cannot write {file}: {done.stderr.strip()[:200]}", "Set MASTER_ADDR."
            )
        return address
    while time.monotonic() < deadline:
        with suppress(ValueError):  # not there yet, or half written
            return str(json.loads(call("fetch", file, "-").stdout))
        time.sleep(POLL_S)
    raise RigError(f"node 0 left no address in {file} within {patience_s:g} s.", "Read its output.")
