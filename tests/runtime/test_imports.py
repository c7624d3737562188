"""Code that runs in a job has the user's Python, and so none of the packages that rigd depends on."""

import ast
import sys

import pytest

from support.harness import ROOT

IN_RANKS = ("train", "runtime/collectives", "runtime/sync", "runtime/unedited", "runtime/probes")
IN_JOBS = (*IN_RANKS, "runtime", "client", "costmodel", "base", "errors.py", "version.py", "__init__.py")
SIMULATED_IN_JOBS = (
    "as_cpu",
    "copyengine",
    "cuda",
    "curves",
    "driver",
    "fake_job",
    "hardware",
    "job",
    "memory",
    "slowlinks",
    "site/sitecustomize",
)
# A sidecar runs in the job's Python, and imports these only where its user has asked for what they do.
ON_REQUEST = {
    "runtime/collectives/kernels.py": {"triton"},  # imported only once Triton has been found
    "runtime/sidecars/rendezvous.py": {"torch"},
    "runtime/sidecars/trackers.py": {"mlflow", "torch"},
}
PACKAGE = ROOT / "rigd"
FILES = {
    *(
        file
        for part in IN_JOBS
        for file in (*PACKAGE.glob(f"{part}/**/*.py"), PACKAGE / part)
        if file.is_file()
    ),
    *(PACKAGE / "sim" / f"{name}.py" for name in (*SIMULATED_IN_JOBS, "__init__")),
}


def imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def file_of(name):
    """Returns the file of the innermost module in a dotted name."""
    path = ROOT.joinpath(*name.split("."))
    candidates = (
        each for part in (path, *path.parents) for each in (part.with_suffix(".py"), part / "__init__.py")
    )
    return next(each for each in candidates if each.is_file())


def forbidden(place, source):
    allowed = {*sys.stdlib_module_names, *ON_REQUEST.get(place, ())}
    if place.startswith((*IN_RANKS, "sim/")):
        allowed.add("torch")
    return [
        name
        for name in imports(source)
        if (file_of(name) not in FILES if name.split(".")[0] == "rigd" else name.split(".")[0] not in allowed)
    ]


def test_it_imports_only_the_standard_library_and_torch_inside_ranks():
    places = {str(file.relative_to(PACKAGE)): file.read_text() for file in FILES}
    assert "runtime/supervisor/job.py" in places
    assert {place: found for place, source in places.items() if (found := forbidden(place, source))} == {}


@pytest.mark.parametrize(
    ("place", "source"),
    [
        ("train/loop.py", "def later():\n    import numpy"),
        ("runtime/supervisor/job.py", "import torch"),
        ("base/text.py", "from rigd.model.cards import Card"),
    ],
)
def test_that_check_sees_any_other(place, source):
    assert forbidden(place, source)
