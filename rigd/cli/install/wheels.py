"""Packs the running rigd, and the packages that it has beside it, as wheels that pip can install.

No index has them all: rigd is on none, and the user's build of torch may come from anywhere. pip cannot
install from another environment, so this hands it the installed files, and no network is needed.
"""

import csv
import importlib.util
import io
import zipfile
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

Files = Mapping[str, Path]  # The keys are paths from site-packages.


def requirements(distribution: metadata.Distribution, extras: Sequence[str] = ()) -> list[Requirement]:
    return [
        each
        for each in map(Requirement, distribution.requires or ())
        if each.marker is None or any(each.marker.evaluate({"extra": extra}) for extra in ("", *extras))
    ]


def installed(wanted: Sequence[Requirement]) -> list[metadata.Distribution] | None:
    """Returns these packages and all that they need, or None if one is absent or cannot be packed.

    An editable package, or one from conda, has files that its own list leaves out.
    """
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
        todo += requirements(distribution, sorted(each.extras))
    return list(found.values())


def own_files() -> Files:
    """Returns rigd's files from where it was imported, since an editable installation lists none."""
    specs = (importlib.util.find_spec(name) for name in ("rigd", "rigd_tui"))
    packages = [Path(spec.origin).parent for spec in specs if spec and spec.origin]
    return _packable(
        {str(file.relative_to(each.parent)): file for each in packages for file in sorted(each.rglob("*"))}
    )


def listed_files(distribution: metadata.Distribution) -> Files:
    inside = (file for file in distribution.files or () if not (".." in file.parts or file.is_absolute()))
    return _packable({str(file): Path(str(file.locate())) for file in inside})


def _packable(files: Files) -> Files:
    return {name: file for name, file in files.items() if "__pycache__/" not in name and file.is_file()}


def pack(distribution: metadata.Distribution, files: Files, folder: Path) -> Path:
    """Writes a wheel. It claims to suit any Python, so the caller must know that its compiled files do."""
    stem = f"{canonicalize_name(distribution.name).replace('-', '_')}-{distribution.version}"
    tops = (name.partition("/")[0] for name in files)
    info = next((top for top in tops if top.endswith(".dist-info")), f"{stem}.dist-info")
    texts = {
        f"{info}/METADATA": distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or "",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = io.StringIO()
    csv.writer(record).writerows((name, "", "") for name in sorted({*files, *texts, f"{info}/RECORD"}))
    texts[f"{info}/RECORD"] = record.getvalue()
    path = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(path, "x", strict_timestamps=False) as wheel:
        for name in sorted(files.keys() - texts.keys()):
            wheel.write(files[name], name)
        for name, content in texts.items():
            wheel.writestr(name, content)
    return path
