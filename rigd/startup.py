"""For code that enters a job through sitecustomize: it waits until the job itself imports torch."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

_modules: list[str] = []


class _AfterTorch:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != "torch":
            return None
        finders = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        others = (finder.find_spec(name, path, target) for finder in finders)
        spec = next(filter(None, others), None)
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        load = loader.exec_module

        def load_and_attach(module: ModuleType) -> None:
            load(module)
            while _modules:
                importlib.import_module(_modules.pop(0)).attach()

        loader.exec_module = load_and_attach
        return spec


def after_torch(module: str) -> None:
    """Calls that module's attach(). It is given by name, since it imports torch."""
    if not _modules:
        sys.meta_path.insert(0, _AfterTorch())
    _modules.append(module)


def run_next(sitecustomize_file: str) -> None:
    """Python runs only the first sitecustomize on its path. The one that this file hides has to run too."""
    own = os.path.dirname(sitecustomize_file)
    later = sys.path[sys.path.index(own) :] if own in sys.path else []
    spec = importlib.machinery.PathFinder.find_spec(
        "sitecustomize", [entry for entry in later if entry != own]
    )
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
