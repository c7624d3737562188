"""Makes a root-owned installation from the one that is running."""

import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from rigd.base import cudafit, filecopy
from rigd.cli.install import trust
from rigd.errors import RigError

HOME = Path("/opt/rigd")
MARK = "made-by-rigctl"  # holds a digest of what it was made from
OLDEST_PYTHON = (3, 10)
PROGRAMS = {"rigd": "rigd.daemon.main", "rigctl": "rigd.cli.main"}


def system_python() -> trust.Python:
    """Best of this version, whose compiled packages can then be copied."""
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
    """Returns whether anything changed. One that is there stays whole until the new one works."""
    if os.path.lexists(home) and not (home / MARK).exists() and any(home.iterdir()):
        raise RigError(
            f"{home} exists, and rigctl did not make it.", "Move it aside, or run its own rigctl install."
        )
    wanted = [
        each for each in _requirements(metadata.distribution("rigd")) if with_torch or each.name != "torch"
    ]
    others = _installed(wanted)
    digest = _digest(python, others)
    if (home / MARK).exists() and (home / MARK).read_text() == digest:
        return False
    draft, old = home.with_suffix(".new"), home.with_suffix(".old")
    for left_over in (draft, old):
        if (left_over / MARK).exists():
            shutil.rmtree(left_over)
    draft.mkdir(parents=True)
    try:
        (draft / MARK).touch()
        _fill(draft, python, wanted, others, say)
        (draft / MARK).write_text(digest)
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
    _run(python.path, "-I", "-m", "venv", "--without-pip", draft)
    interpreter = draft / "bin/python"
    site = Path(_run(interpreter, "-I", "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"))
    if others is not None and python.version == sys.version_info[:2]:
        say(f"Copying rigd and {len(others)} packages that it needs to {HOME}.")
        for distribution in others:
            _copy(distribution, site)
    else:
        say(f"Installing what rigd needs into {HOME} with pip. With torch that is several GB.")
        names = list(map(str, wanted))
        if cudafit.newest_cuda(cudafit.read_driver_version()) and any(
            each.name == "torch" for each in wanted
        ):
            names.append(cudafit.TORCH_FOR_CUDA_12)
        _run(sys.executable, "-m", "pip", "--python", interpreter, "install", "--quiet", *names)
    for package in _own_packages():
        filecopy.tree(package, site / package.name)
    own = metadata.distribution("rigd")
    (record := site / f"rigd-{own.version}.dist-info").mkdir()
    (record / "METADATA").write_text(own.read_text("METADATA") or own.read_text("PKG-INFO") or "")
    for name, module in PROGRAMS.items():
        (draft / "bin" / name).write_text(f"#!{HOME}/bin/python -I\nfrom {module} import main\n\nmain()\n")
        (draft / "bin" / name).chmod(0o755)
    _run(interpreter, "-I", "-m", "compileall", "-q", *(site / package.name for package in _own_packages()))
    _run(interpreter, "-I", "-c", "import rigd.daemon.main, rigd.host.nvml_worker")


def _own_packages() -> list[Path]:
    specs = (importlib.util.find_spec(name) for name in ("rigd", "rigd_tui"))
    return [Path(spec.origin).parent for spec in specs if spec and spec.origin]


def _requirements(distribution: metadata.Distribution, extras: Sequence[str] = ()) -> list[Requirement]:
    return [
        each
        for each in map(Requirement, distribution.requires or ())
        if each.marker is None or any(each.marker.evaluate({"extra": extra}) for extra in ("", *extras))
    ]


def _installed(wanted: Sequence[Requirement]) -> list[metadata.Distribution] | None:
    """With all that they need in turn. None if one is absent, or not whole in its own list of files."""
    found: dict[str, metadata.Distribution] = {}
    todo, seen = list(wanted), set[tuple[str, frozenset[str]]]()
    while todo:
        each = todo.pop()
        if (key := (canonicalize_name(each.name), frozenset(each.extras))) in seen:
            continue
        seen.add(key)
        try:
            found[key[0]] = distribution = metadata.distribution(each.name)
        except metadata.PackageNotFoundError:
            return None
        editable = '"editable": true' in (distribution.read_text("direct_url.json") or "")
        by_conda = (distribution.read_text("INSTALLER") or "").strip() == "conda"
        if editable or by_conda or not distribution.read_text("RECORD"):
            return None
        todo += _requirements(distribution, sorted(each.extras))
    return list(found.values())


def _copy(distribution: metadata.Distribution, site: Path) -> None:
    for file in distribution.files or ():
        source = Path(str(file.locate()))
        if ".." not in file.parts and not file.is_absolute() and source.is_file():
            (site / file).parent.mkdir(parents=True, exist_ok=True)
            filecopy.file(source, site / file)


def _digest(python: trust.Python, others: Sequence[metadata.Distribution] | None) -> str:
    versions = sorted((each.name, each.version) for each in others or ())
    digest = hashlib.sha256(repr((str(python.path), python.version, versions)).encode())
    for package in _own_packages():
        for file in sorted(package.rglob("*")):
            if file.is_file() and "__pycache__" not in file.parts:
                digest.update(str(file.relative_to(package)).encode() + file.read_bytes())
    return digest.hexdigest()


def _run(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", cwd="/", check=False)
    if done.returncode:
        last_line = (done.stderr or done.stdout).strip().rpartition("\n")[2]
        raise RigError(
            f"making {HOME} failed: {last_line}",
            "Nothing was changed. You can also make a venv there as root, and install rigd with its pip.",
        )
    return done.stdout.strip()
