"""The processes on the cards, as `rigctl ps` shows them."""

from msgspec import Struct


class GpuProcess(Struct, frozen=True):
    """A process that is outside the daemon's view has only its pid, cards and memory."""

    pid: int
    user: str | None
    name: str | None
    command: str | None  # Only the process's own user and root get it.
    gpus: tuple[str, ...]
    gpu_indices: tuple[int, ...]
    memory_used_bytes: int | None  # On all of `gpus` together.
    is_graphics: bool
    job: int | None
    job_name: str | None
    container: str | None  # The engine and the container's id, like "docker 3f2a9c1b7d4e".
    age_s: float | None
    start_ticks: int | None  # Tells the process from a later one with the same pid.
