"""The API's JSON as types, so that mypy checks the keys that rigctl and the dashboard use.

Import this under TYPE_CHECKING only, since building these classes would slow every start of rigctl.
The daemon's records of the same names say what the fields mean, and tests/cli/test_records.py holds the two
together. A record with `total=False` is sent to the daemon, which has a default for each key.
"""

from typing import Literal, TypedDict

from rigd.base.source import Source

CardState = Literal[
    "idle", "busy", "foreign", "drained", "quarantined", "unresponsive", "lost", "missing", "unmanaged"
]
JobState = Literal["queued", "held", "running", "succeeded", "failed", "cancelled", "timed_out", "lost"]
Verdict = Literal["ok", "warn", "fail"]


class Answer(TypedDict):
    """The key that every whole answer of the daemon has."""

    simulated: bool


class CardProcess(TypedDict):
    pid: int
    name: str | None
    user: str | None
    memory_bytes: int | None
    graphics: bool
    compute: bool


class Hop(TypedDict):
    bus_id: str
    gen: int | None
    width: int | None
    max_gen: int | None
    max_width: int | None


class Wire(TypedDict):
    bus_id: str
    gen: int | None
    width: int | None
    measured_gb_per_s: float | None


class Finding(TypedDict):
    check: str
    severity: Literal["info", "warn", "fail"]
    gpus: list[str]
    message: str
    advice: str
    cost: str | None
    evidence: list[str]


class Exclusion(TypedDict):
    kind: Literal["drained", "quarantined"]
    reason: str
    since_unix_s: float
    check: str
    evidence: list[str]
    rebooted: bool
    xid: int | None
    suspect: str | None
    repeats: bool


class Cap(TypedDict):
    state: Literal["none", "held", "pending", "failed", "unenforced"]
    wanted_w: float | None
    reason: str
    ceiling_w: float | None
    given_w: float | None
    clock_mhz: int | None


class Budget(TypedDict):
    name: str
    gpus: list[str]
    budget_w: float
    allocated_w: float
    draw_w: float | None
    floors_fit: bool
    enforced: bool
    draw_is_partial: bool


class InForce(TypedDict):
    limits: list[str]
    fan_max_percent: int | None
    start_jobs: bool
    price_per_kwh: float | None
    until_unix_s: float | None
    jobs_start_unix_s: float | None
    summary: str


class HostLoad(TypedDict):
    cpu_percent: float
    memory_used_bytes: int
    memory_total_bytes: int


class CapEffect(TypedDict):
    bus_id: str
    index: int | None
    asked_w: float | None
    busy_w: float | None
    reason: str
    outcome: str


class BudgetEffect(TypedDict):
    name: str
    budget_w: float
    before_w: float
    asked_w: float
    after_w: float


class Preview(Answer):
    gpus: list[CapEffect]
    circuits: list[BudgetEffect]
    psus: list[BudgetEffect]
    warnings: list[str]


class Link(TypedDict):
    gen: int | None
    width: int | None
    expected_gen: int | None
    expected_width: int | None


class Card(TypedDict):
    index: int | None
    uuid: str | None
    bus_id: str
    model: str | None
    name: str | None
    minor: int | None
    state: CardState
    reason: str | None
    schedulable: bool
    job_id: int | None
    job_ids: list[int]
    reserved_bytes: int | None
    hold: Exclusion | None
    failure: str | None
    probe: Literal["reserved", "running"] | None
    slot: str | None
    age_s: float | None
    power_w: float | None
    limit_w: float | None
    enforced_limit_w: float | None
    min_limit_w: float | None
    max_limit_w: float | None
    default_limit_w: float | None
    cap: Cap
    persistence: bool | None
    temperature_c: int | None
    memory_temperature_c: int | None
    slowdown_reasons: int | None
    fan_percent: int | None
    utilization_percent: int | None
    sm_clock_mhz: int | None
    memory_used_bytes: int | None
    memory_total_bytes: int | None
    pcie_rx_gb_per_s: float | None
    pcie_tx_gb_per_s: float | None
    replays: int | None
    processes: list[CardProcess] | None
    numa_node: int | None
    nvlink_peers: list[str]
    link: Link
    path: list[Hop]
    wires: list[Wire]


class Day(TypedDict):
    day: str
    energy_kwh: float
    wall_kwh: float
    cost: float | None
    wall_cost: float | None


class Draw(TypedDict):
    at_unix_s: float
    cards_w: float | None
    circuits: list[Budget]
    psus: list[Budget]


class Outage(TypedDict):
    noticed_unix_s: float
    job_ids: list[int]
    last_draw: Draw


class Event(TypedDict):
    id: int
    kind: str
    message: str
    gpus: list[str]
    job_id: int | None
    at_unix_s: float
    last_unix_s: float
    count: int
    finding: Finding | None
    is_failure: bool
    is_ending: bool


class Segment(TypedDict):
    bus_id: str
    port: str | None
    place: str
    gen: int | None
    width: int | None
    loaded_gen: int | None
    working_width: int | None
    expected_gen: int | None
    expected_width: int | None
    expected_from: Literal["configuration", "accepted", "capability"]
    best_gen: int | None
    best_width: int | None
    gb_per_s: float | None
    port_kind: str


class LinkResult(TypedDict):
    bus_id: str
    uuid: str
    measured_unix_s: float
    h2d_gb_per_s: float
    d2h_gb_per_s: float
    both_gb_per_s: float
    together_gb_per_s: float | None
    theoretical_gb_per_s: float | None
    gen: int | None
    width: int | None
    aer_errors: int | None
    replays: int | None
    bad_bytes: int
    places: list[list[str | int | None]]
    best_gb_per_s: float


class Sharing(TypedDict):
    gpus: list[str]
    uplink: str | None
    gb_per_s: float
    alone_gb_per_s: float


class Allreduce(TypedDict):
    gpus: list[str]
    measured_unix_s: float
    busbw_gb_per_s: float
    algbw_gb_per_s: float
    size_bytes: int
    env: dict[str, str]
    host_busbw_gb_per_s: float | None
    host_problem: str | None


class Probe(TypedDict):
    id: int
    kind: str
    uid: int | None
    gpus: list[str]
    state: Literal["waiting", "running", "done", "failed", "cancelled"]
    doing: str
    steps_done: int
    steps: int
    notes: list[str]
    errors: list[str]
    links: list[LinkResult]
    shared: list[Sharing]
    allreduce: Allreduce | None


class Placed(TypedDict):
    index: int | None
    bus_id: str
    name: str | None
    model: str | None
    state: CardState
    slot: str | None
    numa_node: int | None
    path: list[Hop]
    links: list[Segment]
    narrowest: str | None
    narrowest_gb_per_s: float | None
    measured: LinkResult | None
    nvlinks: dict[str, int]
    p2p_peers: list[str] | None
    acs_ports: list[str] | None


class Uplink(TypedDict):
    bus_id: str
    gpus: list[str]
    gb_per_s: float | None
    oversubscription: float | None


class Topology(Answer):
    gpus: list[Placed]
    uplinks: list[Uplink]
    shared: list[Sharing]


class TuneSettings(TypedDict):
    window_s: float
    max_slowdown: float


class Point(TypedDict):
    limit_w: float
    step_s: float
    power_w: float
    steps: int
    step_noise: float | None


class Pick(TypedDict):
    limit_w: float
    slowdown: float
    energy_saving: float
    slowdown_at_most: float | None


class Tuning(TypedDict):
    settings: TuneSettings
    points: list[Point]
    points_expected: int | None
    trying_w: float | None
    least_energy: Pick | None
    lowest_within_slowdown: Pick | None
    auto_w: float | None
    complete: bool
    refusal: str | None


class Plan(TypedDict):
    accum: int | float | None
    global_batch: int | None
    efficiency: float | None
    step_s: float | None
    reasons: list[str]
    accum_argument: int | None
    compress: str | None
    own_batch: int | None
    rate_gain: float
    host_buffer: bool


class Measured(TypedDict):
    steps: int
    step_s: float
    efficiency: float
    samples_per_s: float | None


class Timing(TypedDict):
    gradient_bytes: int
    micro_s: float
    backward_s: float
    allreduce_s: float
    sent_share: float
    micros_s: list[float]
    accum_is_total: bool
    value_bytes: float
    buckets: list[float]
    codec_s: float
    codecs_s: dict[str, float]
    noise_scale: float | None
    host_share: float | None
    allows_int4: bool


class Sizing(TypedDict):
    accum: int | None
    global_batch: int | None
    micro_batch: int | None
    max_accum: int | None
    efficiency: float | None


class Observed(TypedDict):
    layout: str
    framework: str | None
    ranks: int
    steps: int
    step_s: float
    passes: int
    syncs: int
    gradient_bytes: int
    lost_s: float | None
    slowest_rank: int | None
    slowest_ratio: float | None


class Stall(TypedDict):
    since_unix_s: float
    stacks: dict[str, str | None]


class Attempt(TypedDict):
    attempt: int
    exit_code: int | None
    reason: str | None
    error: str | None
    gpus: list[str]
    started_unix_s: float | None
    ended_unix_s: float | None


class Job(TypedDict):
    id: int
    state: JobState
    kind: Literal["batch", "service", "shell"]
    name: str
    full_name: str | None
    user: str
    uid: int
    command: list[str] | None
    cwd: str | None
    gpus: list[str]
    gpu_indices: list[int]
    ranks: int | None
    first_rank: int
    hosts: list[str]
    exit_code: int | None
    reason: str | None
    error: str | None
    notes: list[str]
    cancelling: bool
    fault: str | None
    preemptible: bool
    stepping_aside_for: int | None
    restarts: int
    interactive: bool
    terminal_folder: str | None
    idle_s: float | None
    source_submitted: Source | None
    source_started: Source | None
    package: str | None
    attempt: int
    earlier: list[Attempt]
    retries_left: int
    priority: int
    after: list[int]
    time_limit_s: float | None
    share_bytes: int | None
    memory_bytes: int | None
    ports: list[int]
    unit: str | None
    power: str | None
    clock_mhz: int | None
    tuning: Tuning | None
    plan: Plan
    micro_batches: int | None
    measured: Measured | None
    measuring: bool
    observed: Observed | None
    advice: list[str]
    stall: Stall | None
    energy_j: float | None
    energy_complete: bool
    metered_unix_s: float | None
    unlogged_bytes: int
    run_s: float | None
    started_monotonic_s: float | None
    metered_monotonic_s: float | None
    cost: float | None
    currency: str
    submitted_unix_s: float
    started_unix_s: float | None
    ended_unix_s: float | None


class Forecast(Answer):
    gpus: list[str]
    accum: int | float | None
    global_batch: int | None
    efficiency: float | None
    step_s: float | None
    busbw_gb_per_s: float | None
    busbw_source: Literal["link_rates", "measured"] | None
    reasons: list[str]
    accum_argument: int | None
    accum_reason: str | None
    compress: str | None
    host_buffer: bool
    noise_scale: float | None
    awaits_noise: bool


class Trackers(TypedDict):
    socket: str
    tensorboard: str | None
    mlflow: bool


class Request(TypedDict, total=False):
    gpus: str
    launcher: Literal["ddp", "none"]
    command: list[str]
    script: str | None
    uses_helper: bool
    cwd: str
    env: dict[str, str]
    umask: int
    sizing: Sizing
    script_digest: str | None
    full_name: str | None
    accumulate: bool
    observe: bool
    fix_sync: bool
    compress: str | None
    fast: bool
    profile: bool
    wrap: list[str]
    params: int | None
    micro_ms: float | None
    power: str | float | None
    clock_mhz: int | None
    tune: TuneSettings | None
    name: str | None
    priority: int
    after: list[int]
    hold: bool
    time_limit_s: float | None
    retries: int
    min_vram_bytes: int | None
    share_bytes: int | None
    memory_bytes: int | None
    card_ids: Literal["uuid", "index"]
    sweep: dict[str, list[str]]
    python: str | None
    trackers: Trackers | None
    hosts: list[str]
    attached: bool
    token: str | None
    kind: Literal["batch", "service", "shell"]
    preemptible: bool
    interactive: bool
    may_start_containers: bool
    logs_screen: bool
    source: Source | None
    source_file: str | None
    now: bool


class Batch(TypedDict):
    cards: int
    micro_batches: int | None
    samples: int | None
    accum_is_total: bool
    grows: bool
    rate_gain: float


class Offer(TypedDict):
    cards: int
    lines: list[str]
    busbw_gb_per_s: float | None
    measured: bool
    timing: Timing | None
    kept: Batch | None


class Seat(TypedDict, total=False):
    names: list[str]
    offers: list[Offer]
    position: int
    run_id: str
    address: str
    port: int
    interface: str | None
    network: str | None
    network_gb_per_s: float | None


class Status(Answer):
    driver_version: str | None
    gpus: list[Card]
    circuits: list[Budget]
    psus: list[Budget]
    running_jobs: list[Job]
    queued_jobs: int
    held_jobs: int
    supervision: str
    config_file: str
    health: Verdict
    last_outage: Outage | None
    warnings: list[str]
    schedule: InForce | None
    host: HostLoad | None


class JobAnswer(Job, Answer):
    pass


class Submitted(JobAnswer):
    ids: list[int]  # A sweep makes several jobs, of which this is the first.


class Reserved(JobAnswer):
    offer: Offer | None


class OfferAnswer(Offer, Answer):
    pass


class ProbeAnswer(Probe, Answer):
    pass


class JobList(Answer):
    jobs: list[Job]


class Refusal(TypedDict):
    id: int
    status: int
    error: str
    advice: str


class Changed(JobList):
    refused: list[Refusal]


class LogFrame(TypedDict):
    offset: int
    skipped_bytes: int
    lines: str
    open_line: str
    last: bool


class Power(Answer):
    gpus: list[Card]
    circuits: list[Budget]
    psus: list[Budget]
    warnings: list[str]
    schedule: InForce | None


class BillRow(TypedDict):
    label: str
    energy_kwh: float
    cost: float | None
    wall_kwh: float | None
    wall_cost: float | None
    job_id: int | None
    user: str | None
    unpriced_kwh: float


class Energy(Answer):
    price_per_kwh: float | None
    currency: str
    days: list[Day]
    by: str
    rows: list[BillRow]
    total: BillRow
    notes: list[str]


class Delivery(TypedDict):
    program: str
    trouble: str | None


class Deliveries(Answer):
    deliveries: list[Delivery]


class CardHistory(TypedDict):
    bus_id: str
    power_w: list[float | None]
    temperature_c: list[float | None]
    utilization_percent: list[float | None]
    pcie_rx_gb_per_s: list[float | None]
    pcie_tx_gb_per_s: list[float | None]


class CircuitHistory(TypedDict):
    name: str
    draw_w: list[float | None]


class History(Answer):
    interval_s: int
    gpus: list[CardHistory]
    circuits: list[CircuitHistory]


class Events(Answer):
    events: list[Event]


class Health(Answer):
    status: Verdict
    findings: list[Finding]


class Bench(Answer):
    links: list[LinkResult]
    shared: list[Sharing]
    allreduce: Allreduce | None


class Messages(Answer):
    messages: list[str]


class LogbookEntry(TypedDict):
    at_unix_s: float
    kind: str
    text: str
    uuid: str | None
    model: str | None
    place: str | None
    slot: str
    boot_id: str
    fault: str | None
    severity: str | None
    gb_per_s: float | None


class CardPast(TypedDict):
    bus_id: str
    uuid: str | None
    title: str
    entries: list[LogbookEntry]
    conclusions: list[str]


class CardPasts(Answer):
    gpus: list[CardPast]


class AcceptPreview(Messages):
    has_failure: bool


class Identified(Messages):
    probe: Probe | None


class Capture(Answer):
    rig_file: str


class EnergyCheck(TypedDict):
    index: int
    counted_j: float
    from_power_j: float


class NvmlSurvey(Answer):
    calls: dict[str, dict[str, int]]
    median_s: dict[str, float]
    longest_s: dict[str, float]
    energy: list[EnergyCheck]


class Reloaded(Answer):
    config_file: str
    overridden: list[str]
    warnings: list[str]
