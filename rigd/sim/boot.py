"""Puts a job's process on its simulated card once it imports torch, and no sooner."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any


class _AfterTorch:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == "torch" else None
        if spec is None:
            return None
        loader: Any = spec.loader
        load = loader.exec_module

        def load_and_attach(module: ModuleType) -> None:
            load(module)
            # By name, since this module is loaded long before torch may be.
            importlib.import_module("rigd.sim.job").attach()

        loader.exec_module = load_and_attach
        return spec


def install(sitecustomize_file: str) -> None:
    sys.meta_path.insert(0, _AfterTorch())
    # The interpreter's own sitecustomize, which the simulator's hides, still has to run.
    others = [entry for entry in sys.path if entry != os.path.dirname(sitecustomize_file)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
