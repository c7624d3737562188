"""Looks through a command, and the scripts that it runs, for anything that starts ranks of its own.

It answers yes only where the script could not be one rank of several. What it misses is noticed when it
happens, by rigd's patches in the job and by its supervisor.
"""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress

from rigd.base import commandline
from rigd.cli.jobs import commands
from rigd.errors import BadInput

MOST_DEPTH = 4  # Scripts that run scripts are followed this deep.
_KEYWORDS = ("if", "then", "elif", "else", "while", "until", "do", "!", "{", "export", "local", "readonly")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?[-=]([^}]*))?\})")
_HERE_DOCUMENT = re.compile(r"""<<-?\s*["']?(\w+)["']?([^\n]*\n).*?^\s*\1$""", re.DOTALL | re.MULTILINE)


class CommandScan:
    """What can be told of a command by reading it and its scripts."""

    def __init__(self, command: Sequence[str]) -> None:
        self.starts_ranks = False
        self.starts_containers = False
        self.script: str | None = (
            None  # This is the last Python script that it runs, or else its first script.
        )
        self.python_source = b""  # This is the last Python script that it runs.
        self.replaces_pythonpath_in: str | None = None  # This names the shell script that does so.
        self._variables = dict(os.environ)
        self._folders = ["."]
        self._look(command, 0)

    def _look(self, words: Sequence[str], depth: int) -> None:
        self.starts_containers |= any(
            os.path.basename(word) in commandline.CONTAINER_ENGINES for word in words
        )
        if depth > MOST_DEPTH or not (program := commandline.program(words)):
            return
        if program.is_launcher:
            self.starts_ranks = True
            script = next((word for word in words[program.place :] if word.endswith(".py")), None)
            self.python_source = self._read(script) if script else b""
            return
        source = os.fsencode(program.code or "") or self._read(program.script or "")
        if program.module:
            path = program.module.replace(".", os.sep)
            source = self._read(f"{path}.py") or self._read(os.path.join(path, "__main__.py"))
        first_line = source.partition(b"\n")[0]
        if program.runs_python or (first_line.startswith(b"#!") and b"python" in first_line):
            self.python_source = source
            if re.search(rb"spawn|start_processes|Process\(", source):
                from rigd.cli.jobs.spawning import (
                    spawns_ranks,  # Other scripts start sooner without a parser.
                )

                self.starts_ranks |= spawns_ranks(source)
        elif b"\0" not in source:
            if program.script:
                self._folders.append(os.path.dirname(program.script))
            self._look_in_shell(os.fsdecode(source), program.script or "the command", depth)

    def _look_in_shell(self, source: str, name: str, depth: int) -> None:
        for words, in_background in _commands(source):
            while words and (words[0] in _KEYWORDS or _ASSIGNMENT.fullmatch(words[0])):
                if assigned := _ASSIGNMENT.fullmatch(words.pop(0)):
                    variable, value = assigned.groups()
                    self.starts_ranks |= variable == "RANK" and in_background
                    if variable == "PYTHONPATH" and "PYTHONPATH" not in value:
                        self.replaces_pythonpath_in = name
                    self._variables[variable] = self._expand(value)
            # A variable may hold a whole command, or a Python that only the shell can find.
            expanded = [
                part for word in words for part in (self._expand(word).split() if "$" in word else [word])
            ]
            if words[1:2] == ["-m"] and "$" in words[0]:
                expanded = ["python", *words[1:]]
            if expanded and expanded[0] in ("source", "."):
                expanded[0] = "sh"
            self._look(expanded, depth + 1)

    def _expand(self, word: str) -> str:
        return _VARIABLE.sub(lambda found: self._variables.get(found[1] or found[2]) or found[3] or "", word)

    def _read(self, name: str) -> bytes:
        """Reads a script, which is often named from the folder of the one that runs it."""
        for folder in self._folders:
            if os.path.isfile(path := os.path.join(folder, name)):
                with suppress(BadInput):
                    content = commands.read(path)
                    if b"\0" not in content and (path.endswith(".py") or self.script is None):
                        self.script = path
                    return content
        return b""


def _commands(source: str) -> Iterator[tuple[list[str], bool]]:
    """Yields the words of each simple command in a shell script, and whether it runs in the background."""
    source = _HERE_DOCUMENT.sub(r"\2", source.replace("\\\n", ""))
    source = re.sub(r"(?m)^\s*#.*|[ \t]#[^\n\"]*$|[0-9]?>&[0-9]|&>", "", source)
    lexer = shlex.shlex(source + "\n", posix=True, punctuation_chars="();|&\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    words: list[str] = []
    with suppress(ValueError):  # It holds quoting that only a shell can follow.
        for token in lexer:
            if not token or token.strip("();|&\n"):
                words.append(token)
            else:
                yield words, token.strip() == "&"
                words = []
