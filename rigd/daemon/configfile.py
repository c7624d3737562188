"""The configuration's file, and what is wrong with it."""

import os
from pathlib import Path

from rigd.errors import BadInput
from rigd.host.filewatch import FileWatch, stamp
from rigd.model.config import Config, load_config


class ConfigFile:
    def __init__(self, path: Path, required: bool) -> None:
        self.path = path
        self.config: Config | None = None  # None until this daemon has read a good file.
        self.error: BadInput | None = None
        self._required = required
        self._watch = FileWatch(path)
        self.read()

    def read(self) -> Config | None:
        """Returns None for a file that is bad, or has gone, which changes nothing but `error`."""
        self._watch.mark_read()
        may_be_absent = self.config == Config() if self.config else not self._required
        try:
            absent = may_be_absent and not os.path.lexists(self.path)
            self.config, self.error = Config() if absent else load_config(self.path), None
        except BadInput as error:
            self.error = error
            return None
        return self.config

    def refuse_if_emptied(self, last_good: Config | None) -> None:
        """Refuses the empty file that a save on a full disk, or just before a power cut, leaves."""
        found = stamp(self.path)
        if found and found.size_bytes == 0 and last_good and last_good.sets_limits:
            advice = "Restore it, or run `sudo rigctl reload` if it is meant to be."
            self.config, self.error = None, BadInput(f"{self.path} is empty, though it had limits.", advice)

    def may_be_mended(self) -> bool:
        """Call it each second. A daemon that started on a bad file needs no reload once it is edited."""
        return self.config is None and self._watch.poll() and self._watch.has_changed
