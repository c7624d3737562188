"""How a job is started on the cards that it was given: its k, its command and each rank's environment."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

from rigd import jobfiles
from rigd.costmodel import Plan
from rigd.errors import BadInput
from rigd.model.cards import Card
from rigd.model.config import JobSettings
from rigd.model.jobs import Forecast, Job, Order, Request
from rigd.model.teams import Seat
from rigd.policy import vram

# Left over in a caller that is itself a rank, these would tell the new job lies.
_STALE_VARIABLES = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "RIGD_ACCUM_STEPS",
    jobfiles.STEPS_VARIABLE,
    jobfiles.ALLOCATOR_VARIABLE,
)
MEETING_PATIENCE_S = 120
_MEASURING = "{accum} is not known for this script, so a short measuring run with 1 comes first."


@dataclass(frozen=True)
class Site:
    """What the daemon adds to every job."""

    package_dir: str
    python_path: tuple[str, ...]
    env: Mapping[str, str]
    prefix: str
    settings: JobSettings


@dataclass(frozen=True)
class Setting:
    """Where and how one job runs."""

    card_ids: Sequence[str]  # as CUDA takes them
    cpus: Sequence[Sequence[int]]  # near each card
    rig: Sequence[str]  # the cards and their slowest link, in words
    folder: str
    ports: tuple[int, int]
    nccl_env: Mapping[str, str]  # the job's own variables win
    may_use_mps: bool  # it serves one user at a time


def plan_at_launch(order: Order, forecast: Forecast, is_measured: bool) -> Plan | None:
    """What is settled before the job starts; its ranks report the rest. None if it needs a measuring run."""
    request = order.request
    whole = Plan(
        forecast.accum, forecast.global_batch, forecast.efficiency, forecast.step_s, forecast.reasons
    )
    if request.fills_accum:
        if forecast.accum is None and (order.measured or request.tune):
            raise BadInput(
                "{accum} cannot be sized, since this model has not been measured.",
                "Give --accum K, or --params and --step-ms, or --global-batch and --micro-batch.",
            )
        return None if forecast.accum is None else whole
    if request.is_driven and (
        request.sizing.accum or (not request.sizing.fixed and (is_measured or request.micro_ms))
    ):
        return whole
    if request.uses_helper and request.sizing.fixed:
        return Plan(forecast.accum, forecast.global_batch)
    return Plan()


def advice_on_accum(request: Request, forecast: Forecast) -> list[str]:
    """For `rigctl plan`: where the job itself would go from here."""
    if request.script and not (request.uses_helper or request.fills_accum or request.accumulate):
        flag = f"--accum {forecast.accum or 'auto'}"
        return [f"Without {flag}, the script keeps its own batch, and rigd measures what the links cost it."]
    if forecast.accum is None:
        missing = "--micro-batch" if request.sizing.global_batch else "--params and --step-ms"
        return [
            f"Accumulation: not known yet. The job measures it as it starts; to see it now, add {missing}."
        ]
    if request.uses_helper and not request.sizing.fixed and len(forecast.gpus) > 1:
        return ["The job measures again when it starts, and a checkpoint keeps the k that it was made with."]
    return []


def _brief(job: Job, order: Order, setting: Setting, site: Site) -> jobfiles.Brief:
    request, plan, kept = order.request, job.plan, order.kept
    settled = None
    if request.is_driven and plan.accum:
        why = next(line for line in plan.reasons if line.startswith("Accumulation: ")).partition(", ")[2]
        settled = round(plan.accum), why.removesuffix(".")
    return jobfiles.Brief(
        sizing={key: value for key, value in asdict(request.sizing).items() if value is not None},
        accum_in_arguments=request.fills_accum,
        kept=(kept.micro_batches, kept.samples)
        if kept and kept.micro_batches and not request.fills_accum
        else None,
        prefix=site.prefix,
        rig=list(setting.rig),
        folder=setting.folder,
        ranks=order.seat.world_size if order.seat else job.ranks or 1,
        observe=request.observe or job.measuring,
        stall_s=site.settings.stall_s,
        accumulate=request.accumulate and not request.fills_accum,  # importing rigd.train is not yet using it
        settled=settled,
        foreseen=(plan.efficiency, plan.step_s) if plan.efficiency and plan.step_s else None,
        measuring=job.measuring,
        fix_sync=request.fix_sync,
        compress=request.compress,
        trace_folder=os.path.join(request.cwd, f"rigd-profile-{job.id}") if request.profile else None,
        mark_ranges=request.profile or bool(request.wrap),
    )


def launch(job: Job, order: Order, setting: Setting, site: Site) -> jobfiles.Launch:
    request, plan, folder, cards = order.request, job.plan, setting.folder, len(setting.card_ids)
    master_port, ras_port = setting.ports
    seat = order.seat if order.seat and len(order.seat.offers) > 1 else None
    world_size = seat.world_size if seat else cards
    hooks = os.path.join(site.package_dir, "rigd", "hooks", "site")
    env = {
        "PYTHONUNBUFFERED": "1",
        "NCCL_RAS_ADDR": f"localhost:{ras_port}",  # by default every job would listen on the same port
        **_interface_variables(None if seat else "lo"),
        **setting.nccl_env,
        **{key: value for key, value in request.env.items() if key not in _STALE_VARIABLES},
        **_interface_variables(seat.interface if seat else None),  # every rig has to be on the same network
        **site.env,
        "PYTHONPATH": os.pathsep.join(
            filter(None, (site.package_dir, hooks, *site.python_path, request.env.get("PYTHONPATH")))
        ),
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "CUDA_VISIBLE_DEVICES": ",".join(setting.card_ids),
        "MASTER_ADDR": seat.address if seat else "127.0.0.1",
        "MASTER_PORT": str(seat.port if seat else master_port),
        "RIGD_JOB_ID": str(job.id),
        "RIGD_ATTEMPT": str(job.attempt),
        jobfiles.FOLDER_VARIABLE: folder,
        jobfiles.LOOPBACK_VARIABLE: str(master_port),
        jobfiles.BRIEF_VARIABLE: json.dumps(_brief(job, order, setting, site)),
    }
    if request.tune:
        env[jobfiles.STEPS_VARIABLE] = os.path.join(folder, jobfiles.STEPS)
    if request.share_bytes:
        env[jobfiles.ALLOCATOR_VARIABLE] = str(request.share_bytes - vram.CONTEXT_BYTES)
    command = [word.replace("{world_size}", str(world_size)) for word in request.command]
    if accum := 1 if job.measuring else plan.accum:
        env["RIGD_ACCUM_STEPS"] = str(accum)
        command = [word.replace("{accum}", str(accum)) for word in command]

    def wrapper(rank: int) -> list[str]:
        return [word.replace("{rank}", str(rank)) for word in request.wrap]

    near = list(map(list, setting.cpus))
    if request.launcher == "none":
        env["PET_MASTER_PORT"] = str(master_port)  # steers a torchrun inside the command
        ranks = [
            jobfiles.Rank(wrapper=wrapper(0), env={}, cpus=sorted(set().union(*near)) if all(near) else [])
        ]
    else:
        env.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
        if cards > 1:
            env.setdefault("OMP_NUM_THREADS", "1")
        ranks = [
            jobfiles.Rank(
                wrapper=wrapper(job.first_rank + local),
                env=_torchrun_variables(job.id, local, cards, seat),
                cpus=near[local],
            )
            for local in range(cards)
        ]
    leads = not job.first_rank
    return jobfiles.Launch(
        command=command,
        cwd=request.cwd,
        umask=request.umask,
        env=env,
        ranks=ranks,
        prefix=site.prefix,
        banner=[*order.notes, *[_MEASURING] * job.measuring, *plan.reasons * request.fills_accum] * leads,
        cancel_grace_s=site.settings.cancel_grace_s,
        time_limit_s=request.time_limit_s,
        memory_bytes=request.memory_bytes,
        log_limit_bytes=site.settings.log_limit_mib * 2**20,
        mps=_mps(request, setting, site),
        first_rank=job.first_rank,
        python=request.python,
        meeting=_meeting(seat) if seat else None,
        tracking=None if job.measuring else _tracking(job, request, seat),
    )


def _interface_variables(interface: str | None) -> dict[str, str]:
    # Without the =, NCCL would take eth1 to mean eth10 too.
    exact = "lo" if interface == "lo" else f"={interface}"
    return {"NCCL_SOCKET_IFNAME": exact, "GLOO_SOCKET_IFNAME": interface} if interface else {}


def _meeting(seat: Seat) -> jobfiles.Meeting:
    return jobfiles.Meeting(
        run_id=seat.run_id,
        names=list(seat.names),
        position=seat.position,
        address=seat.address,
        listen=seat.address,
        port=seat.port,
        patience_s=MEETING_PATIENCE_S,
        offer=None,
    )


def _tracking(job: Job, request: Request, seat: Seat | None) -> jobfiles.Tracking | None:
    if not (asked := request.trackers):
        return None
    name = f"rigd-job-{job.id}" + f".{job.attempt}" * (job.attempt > 1)
    return jobfiles.Tracking(
        job_id=job.id,
        run_name=f"{name}-part{seat.position}" if seat else name,
        socket=asked.socket,
        tensorboard=asked.tensorboard,
        mlflow=asked.mlflow,
    )


def card_ids(request: Request, cards: Sequence[Card], confined: bool) -> list[str]:
    """CUDA counts the cards that it can open, in bus order, as NVML counts them all."""
    if request.card_ids == "uuid":
        return [card.uuid or "" for card in cards]
    indices = [card.index or 0 for card in cards]
    return [str(sorted(indices).index(index) if confined else index) for index in indices]


def _mps(request: Request, setting: Setting, site: Site) -> jobfiles.Mps | None:
    own_folder = request.env.get("CUDA_MPS_PIPE_DIRECTORY")
    if request.share_bytes and (own_folder or setting.may_use_mps):
        limits = (f"{device}={request.share_bytes // 2**20}M" for device in range(len(setting.card_ids)))
        return jobfiles.Mps(folder=own_folder or site.settings.mps_folder, memory_limit=",".join(limits))
    return None if own_folder else jobfiles.Mps(folder=site.settings.mps_folder, memory_limit=None)


def _torchrun_variables(job_id: int, local_rank: int, cards: int, seat: Seat | None) -> dict[str, str]:
    return {
        **dict.fromkeys(("RANK", "ROLE_RANK"), str((seat.first_rank if seat else 0) + local_rank)),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), str(seat.world_size if seat else cards)),
        "LOCAL_RANK": str(local_rank),
        "LOCAL_WORLD_SIZE": str(cards),
        "GROUP_RANK": str(seat.position if seat else 0),
        "GROUP_WORLD_SIZE": str(len(seat.offers) if seat else 1),
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": f"rigd-{seat.run_id if seat else job_id}",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": str(bool(seat)),  # the escort's; on one machine rank 0 hosts it
    }
