"""Keeps what the caps need in a small file of its own, with a second copy in the database.

Either can be lost, damaged or out of date without the caps failing. A change counts at once, and is written
as soon as the disk allows.
"""

import logging
import os
import tempfile
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from rigd.daemon.store.store import Store
from rigd.model.power import Loans
from rigd.model.powermemory import PowerMemory
from rigd.model.tomlfile import parse_value

log = logging.getLogger("rigd")

NAME = "power.json"


class PowerFile:
    def __init__(self, state_dir: Path) -> None:
        self.memory = PowerMemory()
        self.trouble: str | None = None  # Why the latest change is not in the file.
        self._path = state_dir / NAME
        try:
            self.memory = msgspec.json.decode(self._path.read_bytes(), type=PowerMemory, dec_hook=parse_value)
        except FileNotFoundError:
            pass
        except (OSError, ValueError, msgspec.DecodeError) as error:
            log.warning("%s cannot be read (%s), so its copy in the database is used", self._path, error)
        self._revision_in_file = self.memory.revision
        self._in_database: tuple[Store, int] | None = None

    def merge(self, stored: PowerMemory) -> None:
        """Takes in the database's copy."""
        own = self.memory
        if own.limits is None:
            # The cards have been held at their lowest limits since, and are owed what they had before.
            loans = own.loans or stored.loans
            if own.loans and stored.loans and own.loans.boot_id == stored.loans.boot_id:
                loans = Loans(own.loans.boot_id, own.loans.limits | stored.loans.limits, stored.loans.locked)
            revision = max(own.revision, stored.revision) + 1
            self.memory = replace(stored, revision=revision, config=own.config or stored.config, loans=loans)
        elif stored.revision > own.revision:
            self.memory = stored

    def update(self, **changes: Any) -> None:
        if any(getattr(self.memory, name) != value for name, value in changes.items()):
            self.memory = replace(self.memory, revision=self.memory.revision + 1, **changes)

    def save(self, store: Store) -> None:
        """Writes each copy that is out of date."""
        revision = self.memory.revision
        if self._revision_in_file != revision or (revision and not self._path.exists()):
            try:
                self._write()
                self._revision_in_file, self.trouble = revision, None
            except OSError as error:
                self.trouble = error.strerror
        if self._in_database != (store, revision):
            with store.attempting("the copy of the caps"):
                store.save_record(self.memory)
                self._in_database = store, revision

    def _write(self) -> None:
        # A temporary file is private, as it has to be: a notify command may hold a token.
        with tempfile.TemporaryDirectory(dir=self._path.parent) as folder:
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as draft:
                draft.write(msgspec.json.encode(self.memory, enc_hook=str))
                draft.flush()
                os.fsync(draft.fileno())
            os.replace(draft.name, self._path)
        parent = os.open(self._path.parent, os.O_RDONLY)
        try:
            os.fsync(parent)
        finally:
            os.close(parent)
