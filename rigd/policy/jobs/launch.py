"""How a job is started on the cards that it was given: its k, its command and each rank's environment."""

import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

import msgspec

from rigd.base import commandline, placeholders, text
from rigd.costmodel.batchplan import Plan
from rigd.model.cards import Card
from rigd.model.config import JobSettings
from rigd.model.jobs import Forecast, Job, Order, Request
from rigd.model.multirig import Seat
from rigd.policy.cards import vram
from rigd.runtime import jobfiles

# A caller that is itself a rank, under rigd or torchrun, may have these. They are false for the new job.
_STALE_VARIABLES = re.compile(
    r"((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)"
    r"|TORCHELASTIC_(RUN_ID|RESTART_COUNT|MAX_RESTARTS|USE_AGENT_STORE|ERROR_FILE)"
    r"|RIGD_(ACCUM_STEPS|PROMPT|FRAMEWORK_SETTING)"
    rf"|{jobfiles.STEPS_VARIABLE}|{jobfiles.ALLOCATOR_VARIABLE}|{jobfiles.STARTED_AS_VARIABLE}"
)
_SITE = "rigd/runtime/unedited/site"
_OWN_SITE = re.compile(r"/rigd/[a-z/]+/site\Z")  # A folder with a sitecustomize of any release of rigd.
MEETING_PATIENCE_S = 120


@dataclass(frozen=True)
class Site:
    """What the daemon adds to every job."""

    package_dir: str
    python_path: tuple[str, ...]
    env: Mapping[str, str]
    prefix: str
    settings: JobSettings
    driver_version: str | None
    keeps_measurements: bool = True  # False under `rigctl exec`, which has no database.


@dataclass(frozen=True)
class CardNames:
    ids: Sequence[str]  # As CUDA_VISIBLE_DEVICES takes them.
    numbers: Sequence[str]  # The same cards, as CUDA counts them inside the job.


@dataclass(frozen=True)
class Setting:
    """Where and how one job runs."""

    cards: CardNames
    cpus: Sequence[Sequence[int]]  # The CPUs that are near each card.
    rig: Sequence[str]  # the cards and their slowest link, in words
    folder: str
    ports: tuple[int, int]
    nccl_env: Mapping[str, str]  # the job's own variables win
    may_use_mps: bool  # MPS serves one user at a time.
    foreseen: Forecast
    card_uuids: Sequence[str] = ()
    other_minors: Sequence[int | None] = ()  # The minor numbers of the rig's other cards.
    unconfined: CardNames | None = None  # It replaces `cards` if the job's confinement does not hold.


def plan_at_launch(request: Request, forecast: Forecast, is_measured: bool) -> Plan:
    """Returns what is settled before the job starts."""
    figures = forecast.accum, forecast.global_batch, forecast.efficiency, forecast.step_s
    whole = Plan(
        *figures,
        forecast.reasons,
        forecast.accum_argument,
        forecast.compress,
        host_buffer=forecast.host_buffer,
    )
    if request.fills_accum:
        return whole
    lacks_noise = forecast.awaits_noise and not request.micro_ms
    if request.is_driven and (
        request.sizing.accum
        or (not (request.sizing.fixed or lacks_noise) and (is_measured or request.micro_ms))
    ):
        return whole
    if request.uses_helper and request.sizing.fixed:
        return Plan(forecast.accum, forecast.global_batch)
    return Plan()


def _how_to_size(request: Request, site: Site) -> str:
    if request.measure:
        return "This job measures it, for later runs."
    if not site.keeps_measurements:
        return "To size it, give --params and --step-ms, or --accum K."
    script = f" {shlex.quote(os.path.basename(request.script))}" if request.script else ""
    return (
        f"To size it, run `rigctl plan{script} --measure` once with the same options and arguments, "
        "or give --accum K."
    )


def advice_on_accum(request: Request, forecast: Forecast) -> list[str]:
    """Returns the lines in which `rigctl plan` says how the job itself would settle k."""
    if request.script and not (request.uses_helper or request.fills_accum or request.accumulate):
        flag = f"--accum {forecast.accum or 'auto'}"
        return [f"Without {flag}, the script keeps its own batch, and rigd measures what the links cost it."]
    if forecast.unsized:
        return ["To size {accum}, add --measure, which runs a few steps of the script."]
    if forecast.accum is None:
        step = "add --micro-batch" if request.sizing.global_batch else "add --params and --step-ms"
        if request.params and request.micro_ms and not request.sizing.global_batch:
            step = "run `rigctl bench`"
        elif request.command and not request.sizing.global_batch:
            step = "add --measure, or --params and --step-ms"
        line = f"Accumulation: not known yet. The job measures it as it starts; to see it now, {step}."
        return [line, *_frameworks_keep_theirs(request)]
    if forecast.awaits_noise and not request.fills_accum:
        line = "That k is what the links need. The job takes less where the gradient's noise permits no more."
        return [line, *_frameworks_keep_theirs(request)]
    if forecast.awaits_noise:
        return [
            "The gradient's noise is not known yet. This run measures it, and the next may take a smaller k."
        ]
    if request.uses_helper and not request.sizing.fixed and len(forecast.gpus) > 1:
        return ["The job measures again when it starts, and a resumed run goes on with the k that it had."]
    return []


def _frameworks_keep_theirs(request: Request) -> list[str]:
    if not (request.command and request.is_driven) or request.micro_ms or request.sizing.fixed:
        return []
    return ["Accelerate, Trainer and Lightning keep their own k until a run or --measure has measured it."]


def _brief(job: Job, order: Order, setting: Setting, site: Site, filled_accum: int | None) -> jobfiles.Brief:
    request, plan, kept = order.request, job.plan, order.kept
    settled = (
        (round(plan.accum), setting.foreseen.accum_reason or "") if request.is_driven and plan.accum else None
    )
    return jobfiles.Brief(
        sizing={key: value for key, value in asdict(request.sizing).items() if value is not None},
        filled_accum=filled_accum,
        kept=(kept.micro_batches, kept.samples)
        if kept and kept.micro_batches and not request.fills_accum
        else None,
        kept_grows=bool(kept and kept.grows),
        kept_gain=kept.rate_gain if kept and kept.micro_batches else None,
        prefix=site.prefix,
        rig=list(setting.rig),
        folder=setting.folder,
        ranks=order.seat.world_size if order.seat else job.ranks or 1,
        cards=order.seat.world_size if order.seat else len(setting.cards.ids),
        card_numbers=list(setting.cards.numbers),
        driver_version=site.driver_version,
        observe=request.observe and request.kind == "batch",
        outlasts_scripts=request.kind != "batch",
        stall_s=site.settings.stall_s,
        accumulate=request.accumulate and not request.fills_accum,  # importing rigd.train is not yet using it
        settled=settled,
        foreseen=(plan.efficiency, plan.step_s) if plan.efficiency and plan.step_s else None,
        how_to_size=_how_to_size(request, site),
        measure=request.measure,
        fix_sync=request.fix_sync,
        compress=request.compress,
        fast=request.fast,
        keep_gathered_bytes=request.keep_gathered_bytes,
        noise_scale=setting.foreseen.noise_scale,
        trace_folder=os.path.join(request.cwd, f"rigd-profile-{job.id}") if request.profile else None,
        mark_ranges=request.profile or bool(request.wrap),
    )


def launch(job: Job, order: Order, setting: Setting, site: Site) -> jobfiles.Launch:
    request, plan, folder = order.request, job.plan, setting.folder
    cards = max(1, len(setting.cards.ids))  # A job without cards is one rank on the CPU.
    master_port, ras_port = setting.ports
    seat = order.seat if order.spans_machines else None
    world_size = seat.world_size if seat else cards
    own_path = (site.package_dir, os.path.join(site.package_dir, _SITE), *site.python_path)
    accum = plan.accum
    filled_accum = round(plan.accum_argument or accum) if accum and request.fills_accum else None
    brief = _brief(job, order, setting, site, filled_accum)
    users_env = {key: value for key, value in request.env.items() if not _STALE_VARIABLES.fullmatch(key)}
    env = {
        "PYTHONUNBUFFERED": "1",
        "NCCL_RAS_ADDR": f"localhost:{ras_port}",  # by default every job would listen on the same port
        **_interface_variables(None if seat else "lo"),
        **setting.nccl_env,
        **users_env,
        **_interface_variables(seat.interface if seat else None),  # every rig has to be on the same network
        **site.env,
        "PYTHONPATH": _python_path(own_path, request.env.get("PYTHONPATH", "")),
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        **_card_variables(setting.cards, brief),
        "MASTER_ADDR": seat.address if seat else "127.0.0.1",
        "MASTER_PORT": str(seat.port if seat else master_port),
        "RIGD_JOB_ID": str(job.id),
        "RIGD_ATTEMPT": str(job.attempt),
        jobfiles.FOLDER_VARIABLE: folder,
        jobfiles.LOOPBACK_VARIABLE: str(master_port),
    }
    if "PATH" in env and (callers_folder := request.env.get(jobfiles.FOLDER_VARIABLE)):
        # The job that the caller is in has its wrappers for containers there.
        env["PATH"] = os.pathsep.join(
            each for each in env["PATH"].split(os.pathsep) if each != callers_folder
        )
    if request.kind == "shell":
        env |= _prompt_variables(job, request.env)
    if request.tune:
        env[jobfiles.STEPS_VARIABLE] = os.path.join(folder, jobfiles.STEPS)
    if request.share_bytes:
        env[jobfiles.ALLOCATOR_VARIABLE] = str(request.share_bytes - vram.CONTEXT_BYTES)
    if accum and not (request.is_driven and request.sizing.follows_noise):  # There k may change in the run.
        env["RIGD_ACCUM_STEPS"] = str(accum)
    values = {"world_size": world_size, "accum": filled_accum}
    command = [placeholders.fill(word, values) for word in _keeping_patches(list(request.command), own_path)]
    if deepspeed := _deepspeed(
        request
    ):  # It ignores MASTER_PORT. A port that the user gave comes later, and wins.
        command[deepspeed.arguments_place : deepspeed.arguments_place] = "--master_port", str(master_port)

    def wrapper(rank: int) -> list[str]:
        return [placeholders.fill(word, {"rank": rank}) for word in request.wrap]

    near = list(map(list, setting.cpus)) or [[]]
    if request.launcher == "none":
        env["PET_MASTER_PORT"] = str(master_port)  # steers a torchrun inside the command
        ranks = [
            jobfiles.RankLaunch(
                wrapper=wrapper(0), env={}, cpus=sorted(set().union(*near)) if all(near) else []
            )
        ]
    else:
        env.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
        if cards > 1:
            env.setdefault("OMP_NUM_THREADS", "1")
        ranks = [
            jobfiles.RankLaunch(
                wrapper=wrapper(job.first_rank + local),
                env=_torchrun_variables(job.id, local, cards, seat),
                cpus=near[local],
            )
            for local in range(cards)
        ]
    banner = list(order.notes)
    if request.fills_accum:
        banner += plan.reasons
        if setting.foreseen.unsized:
            banner.append(brief["how_to_size"])
    return jobfiles.Launch(
        command=command,
        cwd=request.cwd,
        umask=request.umask,
        env=env,
        users_env=users_env,
        ranks=ranks,
        prefix=site.prefix,
        banner=[] if job.first_rank else banner,
        cancel_grace_s=site.settings.cancel_grace_s,
        time_limit_s=request.time_limit_s,
        memory_bytes=request.memory_bytes,
        log_limit_bytes=site.settings.log_limit_mib * 2**20,
        mps=_mps(request, setting, site),
        first_rank=job.first_rank,
        python=request.python,
        meeting=_meeting(seat) if seat else None,
        tracking=_tracking(job, request, seat),
        interactive=request.interactive,
        keeps_output=request.logs_screen or not _is_shell_session(request),
        may_start_containers=request.may_start_containers,
        card_uuids=list(setting.card_uuids),
        other_cards=[f"/dev/nvidia{minor}" for minor in setting.other_minors],
        unconfined_env=_card_variables(setting.unconfined or setting.cards, brief),
        source=msgspec.to_builtins(request.source),
        source_file=request.source_file,
    )


def _deepspeed(request: Request) -> commandline.Program | None:
    program = commandline.program(request.command)
    return program if program and program.launcher in commandline.DEEPSPEED else None


def _is_shell_session(request: Request) -> bool:
    """Returns True for `rigctl shell`, and for `run -i` of a shell that has neither a script nor code."""
    is_bare_shell = os.path.basename(request.command[0]) in commandline.INTERACTIVE_SHELLS and all(
        word.startswith("-") for word in request.command[1:]
    )
    return request.kind == "shell" or (request.interactive and is_bare_shell)


def _card_variables(names: CardNames, brief: jobfiles.Brief) -> dict[str, str]:
    return {
        **dict.fromkeys(("CUDA_VISIBLE_DEVICES", jobfiles.VISIBLE_VARIABLE), ",".join(names.ids)),
        jobfiles.BRIEF_VARIABLE: json.dumps({**brief, "card_numbers": list(names.numbers)}),
    }


def card_names(request: Request, cards: Sequence[Card], is_confined: bool) -> CardNames:
    """CUDA numbers the cards that a process can open, in bus order."""
    indices = [card.index or 0 for card in cards]
    numbers = [str(sorted(indices).index(index) if is_confined else index) for index in indices]
    takes_numbers = request.card_ids == "index" or _deepspeed(request)
    return CardNames(numbers if takes_numbers else [card.uuid or "" for card in cards], numbers)


def _prompt_variables(job: Job, callers: Mapping[str, str]) -> dict[str, str]:
    """Debian's and Ubuntu's bash set a prompt of their own, and put `debian_chroot` into it."""
    label = f"rigd {job.id}: {text.numbered('card', job.gpu_indices) if job.gpus else 'no card'}"
    return {"RIGD_PROMPT": label, "debian_chroot": label, "PS1": f"({label}) {callers.get('PS1', '$ ')}"}


def _python_path(own: Sequence[str], callers: str) -> str:
    """Puts rigd's folders first, and drops those of a job that the caller is in, which would run twice."""
    kept = [entry for entry in callers.split(os.pathsep) if callers and not _OWN_SITE.search(entry)]
    return os.pathsep.join((*own, *kept))


def _keeping_patches(command: Sequence[str], own_path: Sequence[str]) -> list[str]:
    """Keeps rigd's folders on the path where the command begins with `env PYTHONPATH=...`."""
    program = commandline.program(command)
    return [
        f"PYTHONPATH={_python_path(own_path, word.partition('=')[2])}"
        if program and place < program.place and word.startswith("PYTHONPATH=")
        else word
        for place, word in enumerate(command)
    ]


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
    name = f"rigd-job-{job.id}" if job.attempt == 1 else f"rigd-job-{job.id}.{job.attempt}"
    return jobfiles.Tracking(
        job_id=job.id,
        run_name=f"{name}-part{seat.position}" if seat else name,
        socket=asked.socket,
        tensorboard=asked.tensorboard,
        mlflow=asked.mlflow,
    )


def _mps(request: Request, setting: Setting, site: Site) -> jobfiles.Mps | None:
    own_folder = request.env.get("CUDA_MPS_PIPE_DIRECTORY")
    if request.share_bytes and (own_folder or setting.may_use_mps):
        limits = (f"{device}={request.share_bytes // 2**20}M" for device in range(len(setting.cards.ids)))
        return jobfiles.Mps(folder=own_folder or site.settings.mps_folder, memory_limit=",".join(limits))
    return None if own_folder else jobfiles.Mps(folder=site.settings.mps_folder, memory_limit=None)


def _torchrun_variables(job_id: int, local_rank: int, cards: int, seat: Seat | None) -> dict[str, str]:
    rank = str((seat.first_rank if seat else 0) + local_rank)
    return {
        **dict.fromkeys(("RANK", "ROLE_RANK"), rank),
        **({jobfiles.STARTED_AS_VARIABLE: rank} if seat or cards > 1 else {}),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), str(seat.world_size if seat else cards)),
        "LOCAL_RANK": str(local_rank),
        "LOCAL_WORLD_SIZE": str(cards),
        "GROUP_RANK": str(seat.position if seat else 0),
        "GROUP_WORLD_SIZE": str(len(seat.offers) if seat else 1),
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": f"rigd-{seat.run_id if seat else job_id}",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": str(bool(seat)),  # A sidecar hosts the store, or on one rig rank 0.
    }
