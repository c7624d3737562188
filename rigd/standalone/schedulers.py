"""What Slurm, HTCondor or Metaflow has allocated, from the variables that each sets."""

import itertools
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from rigd.base.text import counted
from rigd.errors import BadInput

Env = Mapping[str, str]

PORTS = range(29_600, 31_600, 2)


@dataclass(frozen=True)
class Allocation:
    scheduler: str | None
    run_id: str = "0"
    nodes: int = 1
    position: int = 0
    names: tuple[str, ...] = ()  # The machines' names, where they are known.
    address: str | None = None  # The first machine's address, or None until the nodes have traded it.
    port: int = PORTS[0]
    shares_machine: bool = False  # every node was given the same cards


def is_loopback(address: str) -> bool:
    return address == "localhost" or address.startswith("127.")


def _need(env: Env, name: str, because: str, advice: str) -> str:
    if not env.get(name):
        raise BadInput(f"{because} is set, but {name} is not.", advice)
    return env[name]


def _number(env: Env, name: str, least: int, most: int) -> int:
    if not (re.fullmatch(r"[0-9]{1,9}", env[name].strip()) and least <= int(env[name]) <= most):
        raise BadInput(f"{name} is {env[name]!r}.", f"It has to be a number from {least} to {most}.")
    return int(env[name])


def _place(env: Env, count: str, index: str, because: str, advice: str) -> tuple[int, int]:
    _need(env, count, because, advice)
    _need(env, index, because, advice)
    nodes = _number(env, count, 1, 100_000)
    return nodes, _number(env, index, 0, nodes - 1)


def _port(env: Env, run_id: str) -> int:
    """Returns a port that all nodes agree on, and that two jobs on one machine rarely share."""
    if env.get("MASTER_PORT"):
        return _number(env, "MASTER_PORT", 1, 65_534)
    return PORTS[zlib.crc32(run_id.encode(errors="replace")) % len(PORTS)]


def expand_nodelist(nodelist: str) -> list[str]:
    """Returns the names in a list of Slurm's, such as 'a[01-03,7],b'."""
    names: list[str] = []
    for item in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", nodelist):
        parts = re.split(r"\[([^\]]*)\]", item)
        choices = [_expand_spans(part) if odd % 2 else [part] for odd, part in enumerate(parts)]
        names += map("".join, itertools.islice(itertools.product(*choices), 100_001))
    return names


def _expand_spans(spans: str) -> list[str]:
    found = re.findall(r"([0-9]{1,6})(?:-([0-9]{1,6}))?", spans)
    return [
        str(n).zfill(len(first)) for first, last in found for n in range(int(first), int(last or first) + 1)
    ]


def _slurm(env: Env) -> Allocation:
    advice = "Start it with `srun --ntasks-per-node=1 rigctl exec ...`."
    in_step = "SLURM_STEP_NUM_NODES" in env
    count = "SLURM_STEP_NUM_NODES" if in_step else "SLURM_JOB_NUM_NODES"
    nodes, position = _place(env, count, "SLURM_NODEID", "SLURM_JOB_ID", advice)
    # Only a batch script has this variable without being in a step.
    if nodes > 1 and not in_step and env.get("ENVIRONMENT") == "BATCH":
        raise BadInput(f"the job has {nodes} nodes, and a batch script runs on only one.", advice)
    tasks = "SLURM_STEP_NUM_TASKS" if in_step else "SLURM_NTASKS"
    if (
        (in_step or env.get("SLURM_LOCALID", "0") != "0")
        and tasks in env
        and _number(env, tasks, 1, 10**8) > nodes
    ):
        raise BadInput(
            f"Slurm has started {env[tasks]} tasks on {counted(nodes, 'node')}, and rigd starts the ranks.",
            advice,
        )
    names: list[str] = []
    if nodes > 1:
        listed = "SLURM_STEP_NODELIST" if "SLURM_STEP_NODELIST" in env else "SLURM_JOB_NODELIST"
        names = expand_nodelist(_need(env, listed, "SLURM_JOB_ID", advice))
        if len(names) != nodes:
            raise BadInput(f"{listed} names {len(names)} nodes, and {count} is {nodes}.", advice)
    run_id = f"{env['SLURM_JOB_ID']}.{env.get('SLURM_STEP_ID', 0)}"
    address = env.get("MASTER_ADDR") or next(iter(names), None)
    return Allocation("Slurm", run_id, nodes, position, tuple(names), address, _port(env, run_id))


def _htcondor(env: Env, because: str) -> Allocation:
    advice = "Submit it with `universe = parallel`."
    nodes, position = _place(env, "_CONDOR_NPROCS", "_CONDOR_PROCNO", because, advice)
    if nodes > 1 and not env.get("MASTER_ADDR"):
        _need(env, "_CONDOR_REMOTE_SPOOL_DIR", because, advice)
    spool = env.get("_CONDOR_REMOTE_SPOOL_DIR", "")
    run_id = next(
        iter(re.findall(r"cluster([0-9]+)", spool)), str(zlib.crc32(spool.encode(errors="replace")))
    )
    return Allocation(
        "HTCondor", run_id, nodes, position, (), env.get("MASTER_ADDR") or None, _port(env, run_id)
    )


def _metaflow(env: Env, because: str) -> Allocation:
    """Reads Metaflow's variables, but never WORLD_SIZE, which counts nodes under @pytorch_parallel."""
    advice = "Run it from a step with @parallel or @pytorch_parallel."
    if because.startswith("MF_"):
        count, index, main = "MF_PARALLEL_NUM_NODES", "MF_PARALLEL_NODE_INDEX", "MF_PARALLEL_MAIN_IP"
    else:
        count, index, main = "NUM_NODES", "NODE_RANK", "MASTER_ADDR"
    nodes, position = _place(env, count, index, because, advice)
    address = env.get("MASTER_ADDR") or _need(env, main, because, advice)
    # The id of the control task is not the same text in every task.
    run_id = env.get("METAFLOW_RUN_ID", "0")
    return Allocation(
        "Metaflow", run_id, nodes, position, (), address, _port(env, run_id), is_loopback(address)
    )


def read(env: Env) -> Allocation:
    """Returns the allocation of the innermost scheduler, since a flow may run inside a Slurm job."""
    if found := next((name for name in sorted(env) if name.startswith("MF_PARALLEL_")), None):
        return _metaflow(env, found)
    if found := next((name for name in ("_CONDOR_PROCNO", "_CONDOR_NPROCS") if name in env), None):
        return _htcondor(env, found)
    if "SLURM_JOB_ID" in env:
        return _slurm(env)
    if found := next((name for name in ("SLURM_NODEID", "SLURM_JOB_NODELIST") if name in env), None):
        return _slurm({**env, "SLURM_JOB_ID": _need(env, "SLURM_JOB_ID", found, "Start it with srun.")})
    if found := next((name for name in ("NODE_RANK", "NUM_NODES") if name in env), None):
        return _metaflow(env, found)
    return Allocation("HTCondor" if "_CONDOR_SCRATCH_DIR" in env else None)
