"""Which code a job has: its script's hash, and the commit and the changes of the git tree that it is in."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import TypedDict

GIT_PATIENCE_S = 5


class Source(TypedDict):
    script_sha256: str | None
    commit: str | None
    is_dirty: bool | None  # True if tracked files differ from the commit. What a job writes does not count.
    changes_sha256: str | None


def take(script: str | None, cwd: str, env: Mapping[str, str]) -> Source:
    """Looks at the script's tree, or without a script at that of the folder."""
    source = Source(script_sha256=None, commit=None, is_dirty=None, changes_sha256=None)
    if script:
        with suppress(OSError), open(script, "rb") as file:
            source["script_sha256"] = _sha256(file.read())
    folders = (os.path.dirname(os.path.realpath(script)), cwd) if script else (cwd,)
    folder = next(filter(_is_in_tree, folders), None)
    if folder and (
        status := _git(folder, env, "status", "--porcelain=v2", "--branch", "--untracked-files=no")
    ):
        lines = status.splitlines()
        commit = lines[0].removeprefix(b"# branch.oid ")
        source["commit"] = commit.decode() if commit.isalnum() else None  # A new tree has none.
        source["is_dirty"] = any(not line.startswith(b"#") for line in lines)
        if source["is_dirty"] and (
            changes := _git(folder, env, "diff-index", "--patch", "--full-index", "HEAD")
        ):
            source["changes_sha256"] = _sha256(changes)
    return source


def describe(source: Source) -> str | None:
    commit, script = source["commit"], source["script_sha256"]
    parts = (
        [f"commit {commit[:12]}{' with uncommitted changes' if source['is_dirty'] else ''}"] if commit else []
    )
    return ", ".join([*parts, f"script {script[:12]}"] if script else parts) or None


def difference(submitted: Source, started: Source) -> str | None:
    """Returns a sentence on what has changed between a job's submission and its start, if anything has."""
    found = []
    if submitted["script_sha256"] != started["script_sha256"]:
        found.append("the script was edited" if started["script_sha256"] else "the script cannot be read")
    if (before := submitted["commit"]) and (now := started["commit"]):
        if before != now:
            found.append(f"the commit went from {before[:12]} to {now[:12]}")
        if submitted["changes_sha256"] != started["changes_sha256"]:
            found.append("the uncommitted changes differ")
    return f"The code has changed since the job was submitted: {', and '.join(found)}." if found else None


def _is_in_tree(folder: str) -> bool:
    parent = os.path.dirname(folder)
    return os.path.exists(os.path.join(folder, ".git")) or (parent != folder and _is_in_tree(parent))


def _sha256(content: bytes) -> str:
    import hashlib  # A job that has neither a script nor a tree starts sooner without these imports.

    return hashlib.sha256(content).hexdigest()


def _git(folder: str, env: Mapping[str, str], *words: str) -> bytes | None:
    import subprocess

    command = "git", "--no-optional-locks", "-C", folder, *words
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(
            command, env=env, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=GIT_PATIENCE_S
        )
    return None
