"""Where the hardware is found. The entry point chooses it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from rigd.host import hostfacts
from rigd.host.launchers import Detached, Launcher
from rigd.model.cards import Card
from rigd.model.config import Circuit, Config
from rigd.model.health import HostFacts
from rigd.model.history import Past


@dataclass(frozen=True)
class Machine:
    sysfs_root: str
    kernel_log: str
    nvml_worker_command: list[str]
    boot_id: str
    read_host: Callable[[], HostFacts] = hostfacts.read
    launcher: Launcher = field(default_factory=Detached)
    inhibit_sleep_command: Sequence[str] = ()  # The machine stays awake while this runs.
    circuits: tuple[Circuit, ...] = ()  # They are used where the configuration has none.
    simulated: bool = False  # It is only ever used as a label.
    job_prefix: str = "rigd: "  # It starts the lines that rigd prints into a job's output.
    job_python_path: tuple[str, ...] = ()
    job_env: dict[str, str] = field(default_factory=dict)
    probe_env: dict[str, str] = field(default_factory=dict)
    # Takes the words of `rigctl sim` and the cards that they name, and returns what it did.
    inject: Callable[[str, Sequence[str], str | None], list[str]] | None = None
    # Takes the cards, the configuration, the first free job id, and the end and the length of the past.
    invent_past: Callable[[Sequence[Card], Config, int, float, int], Past] | None = None
