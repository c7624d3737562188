"""Makes a root-owned installation from the one that is running: a venv that pip fills."""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from rigd.base import cudafit
from rigd.cli.install import trust, wheels
from rigd.errors import RigError

HOME = Path("/opt/rigd")
STAMP = "made-by-rigctl"  # This file holds a digest of all that the installation was made from.
OLDEST_PYTHON = (3, 10)
OLDEST_PIP = "22.3"  # It is the first with --python.
PROGRAMS = {"rigd": "rigd.daemon.main", "rigctl": "rigd.cli.main"}
# Without the check of its own version, the last line that pip prints is the error.
_PIP_OPTIONS = ("--quiet", "--disable-pip-version-check", "--ignore-installed")
_ADVICE = "You can also make a venv there as root, and install rigd with its pip."
_FETCH_ADVICE = "Without a network, run this again as `sudo PIP_NO_INDEX=1 PIP_FIND_LINKS=/your/wheels ...`."


def system_python() -> trust.Python:
    """Returns a Python for the service, if possible of this version, which can run the packages here."""
    own = "python{}.{}".format(*sys.version_info)
    names = (os.path.realpath(sys.executable), f"/usr/bin/{own}", f"/usr/local/bin/{own}", "/usr/bin/python3")
    found = [trust.inspect(Path(name)) for name in dict.fromkeys(names) if os.path.exists(name)]
    fit = [python for python in found if not python.flaw and python.version >= OLDEST_PYTHON]
    if not fit:
        raise RigError(
            "the service needs a Python 3.10 or newer that belongs to root and that every user can read.",
            "Install your distribution's python3, and run this again.",
        )
    return max(fit, key=lambda python: python.version == sys.version_info[:2])


def make(home: Path, python: trust.Python, with_torch: bool, say: Callable[[str], None]) -> bool:
    """Returns False if it is up to date. An earlier installation stays whole until the new one works."""
    if os.path.lexists(home) and not (home / STAMP).exists() and any(home.iterdir()):
        raise RigError(
            f"{home} exists, and rigctl did not make it.", "Move it aside, or run its own rigctl install."
        )
    left_out = ("pip",) if with_torch else ("pip", "torch")
    needed = wheels.requirements(metadata.distribution("rigd"))
    wanted = [each for each in needed if each.name not in left_out]
    others = wheels.installed(wanted)
    digest = _digest(python, wanted, others)
    if (home / STAMP).exists() and (home / STAMP).read_text() == digest:
        return False
    _require_pip()
    draft, old = home.with_suffix(".new"), home.with_suffix(".old")
    for left_over in (draft, old):
        if (left_over / STAMP).exists():
            shutil.rmtree(left_over)
    draft.mkdir(parents=True)
    try:
        (draft / STAMP).touch()
        _fill(draft, python, wanted, others, say)
        (draft / STAMP).write_text(digest)
        os.sync()
    except BaseException:
        shutil.rmtree(draft)
        raise
    if home.exists():
        home.rename(old)
    draft.rename(home)
    shutil.rmtree(old, ignore_errors=True)
    return True


def _fill(
    draft: Path,
    python: trust.Python,
    wanted: Sequence[Requirement],
    others: Sequence[metadata.Distribution] | None,
    say: Callable[[str], None],
) -> None:
    _run(python.path, "-I", "-m", "venv", "--without-pip", draft)  # Debian's Python comes without ensurepip.
    interpreter, scripts = draft / "bin/python", draft / "bin"
    scripts_of_venv = set(scripts.iterdir())
    pip = (sys.executable, "-m", "pip", "--python", interpreter, "install", *_PIP_OPTIONS)
    packages = [(metadata.distribution("rigd"), wheels.own_files())]
    if others is not None and python.version == sys.version_info[:2]:
        say(f"Copying rigd and {len(others)} packages that it needs to {HOME}.")
        packages += ((each, wheels.listed_files(each)) for each in others)
    else:
        say(f"Installing what rigd needs into {HOME} with pip. With torch that is several GB.")
        _run(*pip, *_to_fetch(wanted), advice=_FETCH_ADVICE)
    with tempfile.TemporaryDirectory(dir=draft) as folder:  # /tmp may be too small for torch.
        packed = [wheels.pack(distribution, files, Path(folder)) for distribution, files in packages]
        # With --no-deps, a package that the user has replaced on purpose, such as NCCL, stays replaced.
        _run(*pip, "--isolated", "--no-index", "--no-deps", *packed)
    for script in set(scripts.iterdir()) - scripts_of_venv:
        script.unlink()  # pip's scripts name the draft's Python, and do not isolate it with -I.
    for name, module in PROGRAMS.items():
        (scripts / name).write_text(f"#!{HOME}/bin/python -I\nfrom {module} import main\n\nmain()\n")
        (scripts / name).chmod(0o755)
    _run(interpreter, "-I", "-c", "import rigd.daemon.main, rigd.host.nvml_worker")


def _require_pip() -> None:
    found = next(iter(metadata.distributions(name="pip")), None)
    if found is None or Version(found.version) < Version(OLDEST_PIP):
        python = shlex.quote(sys.executable)
        raise RigError(
            f"making {HOME} needs pip {OLDEST_PIP} or newer in this installation.",
            f"Run `{python} -m pip install -U pip` or `uv pip install --python {python} pip`, "
            "then this again.",
        )


def _to_fetch(wanted: Sequence[Requirement]) -> list[str]:
    """Returns the requirements for an index, with a torch that suits the driver."""
    names = list(map(str, wanted))
    if cudafit.newest_cuda(cudafit.read_driver_version()) and any(each.name == "torch" for each in wanted):
        names.append(cudafit.TORCH_FOR_CUDA_12)
    return names


def _digest(
    python: trust.Python, wanted: Sequence[Requirement], others: Sequence[metadata.Distribution] | None
) -> str:
    versions = sorted((each.name, each.version) for each in others or ())
    inputs = str(python.path), python.version, list(map(str, wanted)), versions
    digest = hashlib.sha256(repr(inputs).encode())
    for name, file in wheels.own_files().items():
        digest.update(os.fsencode(name) + file.read_bytes())
    return digest.hexdigest()


def _run(*command: str | Path, advice: str = _ADVICE) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", cwd="/", check=False)
    if done.returncode:
        last_line = (done.stderr or done.stdout).strip().rpartition("\n")[2]
        raise RigError(f"making {HOME} failed: {last_line}", f"Nothing was changed. {advice}")
