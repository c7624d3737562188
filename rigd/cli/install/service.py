"""The files and the systemctl calls that make rigd a service."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import rigd
from rigd.base import paths
from rigd.base.commandline import CONTAINER_ENGINES
from rigd.cli.install import home, trust
from rigd.errors import RigError
from rigd.model.config import Config, load_config

DATA = Path(rigd.__file__).parent / "data"
FILES = {
    "rigd.service": "etc/systemd/system/rigd.service",
    "rigd.socket": "etc/systemd/system/rigd.socket",
    "rigd.sysusers": "etc/sysusers.d/rigd.conf",
}
UNITS = ("rigd.socket", "rigd.service")
METRICS_UNIT = "rigd-metrics.socket"
METRICS_FILE = f"etc/systemd/system/{METRICS_UNIT}"
LINK = "usr/local/bin/rigctl"
CONFIG = "etc/rigd/rigd.toml"
HEADER = "# Written by `rigctl install`, which replaces it. Put changes in a drop-in: `systemctl edit`.\n"

_ENV = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin:/snap/bin"}

Say = Callable[[str], None]


def install(root: Path, with_torch: bool, say: Say) -> None:
    """Writes the service's files and starts it. Under another root than /, it only writes the files."""
    # A running daemon is not traded for one that would not start.
    config = load_config(root / CONFIG) if (root / CONFIG).exists() else Config()
    programs = _programs(root, with_torch, say)
    units_before = _units(root)
    for name, place in FILES.items():
        content = (DATA / name).read_text().replace(f"{home.HOME}/bin", str(programs))
        _write(root / place, HEADER + content if name in UNITS else content)
    _link(root / LINK, programs / "rigctl", say)
    if not (listen := config.metrics.listen):
        _remove_metrics(root)
    else:
        _write(root / METRICS_FILE, HEADER + (DATA / METRICS_UNIT).read_text().replace("{listen}", listen))
    if root == Path("/"):
        _start(say, (METRICS_UNIT,) if listen else (), _units(root) != units_before)


def _units(root: Path) -> dict[str, bytes]:
    paths = (root / place for place in (*(FILES[name] for name in UNITS), METRICS_FILE))
    return {path.name: path.read_bytes() for path in paths if path.exists()}


def _reload_systemd(say: Say) -> None:
    """With systemd's cgroup driver, a reload takes the cards from containers that NVIDIA's hook set up."""
    running = [name for engine in CONTAINER_ENGINES for name in _running_containers(engine)]
    _call("systemctl", "daemon-reload")
    if running:
        say(
            "Warning: systemd had to be reloaded, which can take the cards away from running containers. "
            f"Restart any of these that uses a card: {', '.join(running)}."
        )


def _running_containers(engine: str) -> list[str]:
    with suppress(OSError, subprocess.TimeoutExpired):
        command = engine, "ps", "--format", "{{.Names}}"
        return subprocess.run(
            command, capture_output=True, text=True, env=_ENV, timeout=20, check=False
        ).stdout.split()
    return []


def _remove_metrics(root: Path) -> None:
    if root == Path("/") and (root / METRICS_FILE).exists():
        _call("systemctl", "disable", "--no-reload", "--now", METRICS_UNIT)
    (root / METRICS_FILE).unlink(missing_ok=True)


def uninstall(root: Path, say: Say) -> None:
    live = root == Path("/")
    if live and (root / FILES["rigd.service"]).exists():
        _call("systemctl", "disable", "--no-reload", "--now", *UNITS)
    _remove_metrics(root)
    for place in FILES.values():
        (root / place).unlink(missing_ok=True)
    own_home = root / home.HOME.relative_to("/")
    if (own_home / home.STAMP).exists():
        if (root / LINK).is_symlink() and Path(os.readlink(root / LINK)).parent == home.HOME / "bin":
            (root / LINK).unlink()
        shutil.rmtree(own_home)
    if live:
        _reload_systemd(say)
    say("The service is gone. Running jobs run on, and the cards keep their caps until the next boot.")
    say(f"Kept: /etc/rigd, /var/lib/rigd, and the groups {paths.GROUP} and {paths.ADMIN_GROUP}.")


def _programs(root: Path, with_torch: bool, say: Say) -> Path:
    """Returns the folder of the rigd and rigctl that the service runs, making /opt/rigd if need be."""
    own, scripts = trust.inspect(Path(sys.executable)), Path(sysconfig.get_path("scripts"))
    why = own.flaw or next(filter(None, (trust.flaw(scripts / name) for name in home.PROGRAMS)), None)
    if not why and not (own.package == Path(rigd.__file__).parent and (scripts / "rigd").exists()):
        why = "it is not installed for every user"
    if not why and not re.fullmatch(r"[\w/.+-]+", str(scripts), re.ASCII):
        why = "its path would need quoting"
    if not why:
        say(f"The service runs from {scripts}.")
        return scripts
    say(f"The service cannot run from this installation: {why}.")
    target = root / home.HOME.relative_to("/")
    if root == Path("/") and (above := trust.flaw(target)):
        raise RigError(
            f"the service cannot run from {target} either: {above}.", "Mend that, and run this again."
        )
    if not home.make(target, home.system_python(), with_torch, say):
        say(f"{home.HOME} is up to date.")
    return home.HOME / "bin"


def _write(path: Path, content: str) -> None:
    # A new date would make systemd want a reload.
    if path.exists() and path.read_bytes() == content.encode():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.new")
    draft.write_text(content)
    draft.replace(path)


def _link(link: Path, target: Path, say: Say) -> None:
    if link.is_symlink():
        link.unlink()
    if not link.exists():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(target)
    elif link != target:
        say(f"{link} is another file, and was left alone. The service's own is {target}.")


def _start(say: Say, more_sockets: tuple[str, ...], have_units_changed: bool) -> None:
    _call("systemd-sysusers", "/" + FILES["rigd.sysusers"])
    units = *UNITS, *more_sockets
    states = _call("systemctl", "show", "--property=UnitFileState,NeedDaemonReload", *units).split()
    if states.count("UnitFileState=enabled") < len(units):
        _call("systemctl", "enable", "--no-reload", *units)
    if have_units_changed or "NeedDaemonReload=yes" in states:
        _reload_systemd(say)
    subprocess.run(["systemctl", "reset-failed", *UNITS], capture_output=True, check=False)
    if (user := os.environ.get("SUDO_USER", "root")) != "root":
        _call("usermod", "--append", "--groups", f"{paths.GROUP},{paths.ADMIN_GROUP}", "--", user)
        say(f"{user} is in the groups {paths.GROUP} and {paths.ADMIN_GROUP} from the next login.")
    try:
        _call("systemctl", "start", "rigd.socket")
        if more_sockets:
            # The service holds the port too, and a socket unit does not start beside a running service.
            _call("systemctl", "stop", "rigd.service")
            _call("systemctl", "restart", *more_sockets)
        _call("systemctl", "restart", "rigd.service")
    except RigError:
        journal = _call("journalctl", "--unit=rigd.service", "--lines=30", "--output=cat").splitlines()
        said = next(
            (line for line in reversed(journal) if line.startswith("rigd: ")), "rigd: it says nothing."
        )
        raise RigError(
            f"the service is installed, but did not start: {said.removeprefix('rigd: ')}",
            "`journalctl -u rigd` has more. Then run `sudo systemctl restart rigd`.",
        ) from None
    say(f"rigd is running, and starts at boot. Let others in with `sudo usermod -aG {paths.GROUP} NAME`.")
    if not os.path.exists("/" + CONFIG):
        say("`sudo rigctl init` writes a configuration for your cards.")


def _call(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=_ENV, check=False)
    if done.returncode:
        first_line = done.stderr.strip().partition("\n")[0]
        raise RigError(f"`{' '.join(command)}` failed: {first_line}", "Mend that, and run this again.")
    return done.stdout
