"""Tells from a Python script's source whether it can only train by spawning its ranks."""

import ast
import warnings
from collections.abc import Iterable, Iterator

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_LOOPS = (ast.For, ast.While, ast.ListComp, ast.GeneratorExp)


def spawns_ranks(source: bytes) -> bool:
    """Returns True if the script joins a process group in what it spawns, and nowhere else."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The script's own Python says what is wrong with it.
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return False
    spawns = list(_spawns(tree))
    inside = {node for call in spawns for node in ast.walk(call)}
    definitions = [node for node in ast.walk(tree) if isinstance(node, _DEFINITIONS)]

    def joins(roots: Iterable[ast.AST], left_out: set[ast.AST]) -> bool:
        todo = list(roots)
        names: set[str | None] = set()
        for root in todo:
            found = {_name(node) for node in ast.walk(root) if node not in left_out} - names
            names |= found
            todo.extend(each for each in definitions if each.name in found)
        return "init_process_group" in names

    top_level = [node for node in tree.body if not isinstance(node, _DEFINITIONS)]
    # A decorator such as click's or Hydra's may run a function that nothing else names.
    decorated = [node for node in definitions if node.decorator_list and not isinstance(node, ast.ClassDef)]
    return joins(spawns, set()) and not joins([*top_level, *decorated], inside)


def _spawns(tree: ast.AST) -> Iterator[ast.Call]:
    """Yields the calls that spawn. A Process counts only in a loop, as a lone one may serve a rank."""
    looped = {node for loop in ast.walk(tree) if isinstance(loop, _LOOPS) for node in ast.walk(loop)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            name = _name(node.func)
            if name in ("spawn", "start_processes") or (name == "Process" and node in looped):
                yield node


def _name(node: ast.AST) -> str | None:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else None
