"""Lets code that enters a job through sitecustomize wait until the job itself imports a module."""

import gc
import importlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

_waiting: dict[str, list[str]] = {}


class _AfterImport:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in _waiting:
            return None
        finders = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        others = (finder.find_spec(name, path, target) for finder in finders)
        spec = next(filter(None, others), None)
        # Another library's import hook may have brought a loader that takes no attribute of ours.
        if spec is None or not (hasattr(spec.loader, "exec_module") and hasattr(spec.loader, "__dict__")):
            return spec
        loader: Any = spec.loader
        load = loader.exec_module

        def load_and_attach(module: ModuleType) -> None:
            if module.__name__ != name:  # One loader may serve many modules, as for a zip file.
                load(module)
                return
            collecting = gc.isenabled()
            gc.disable()  # These imports make no garbage, and spend a fifth of their time looking for it.
            try:
                load(module)
            finally:
                if not gc.get_freeze_count():  # This makes the new objects old without a pass over them.
                    gc.freeze()
                    gc.unfreeze()
                if collecting:
                    gc.enable()
            _attach(name)

        loader.exec_module = load_and_attach
        return spec


def _attach(name: str) -> None:
    for function in _waiting.pop(name, ()):
        module, _, attribute = function.partition(":")
        try:
            getattr(importlib.import_module(module), attribute)(sys.modules[name])
        except Exception as error:  # The script's own import has succeeded, and has to return.
            if os.environ.get("RANK", "0") == "0":
                print(f"rigd: {module} is left out, since it failed: {error!r}", file=sys.stderr)


def after_import(name: str, *functions: str) -> None:
    """Calls each "module:function" with the module. They are given by name, since they import torch."""
    if not any(isinstance(finder, _AfterImport) for finder in sys.meta_path):
        sys.meta_path.insert(0, _AfterImport())
    _waiting.setdefault(name, []).extend(functions)
    if name in sys.modules:
        _attach(name)


def run_next(sitecustomize_file: str) -> None:
    """Runs the sitecustomize that this file hides, since Python runs only the first on its path."""
    own = os.path.dirname(sitecustomize_file)
    later = sys.path[sys.path.index(own) :] if own in sys.path else []
    spec = importlib.machinery.PathFinder.find_spec(
        "sitecustomize", [entry for entry in later if entry != own]
    )
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
