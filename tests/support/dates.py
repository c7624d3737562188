"""A daemon whose date can be set while it runs."""

import subprocess

from support.harness import BIN, Rig, eventually

_MOVED_DATE = """
import os, time
true_time = time.time
time.time = lambda: true_time() + float(os.readlink("{link}"))
"""


class DatedRig(Rig):
    zone = "UTC"

    def move_date(self, by_s):
        (self.folder / "next").symlink_to(str(by_s))
        (self.folder / "next").rename(self.folder / "date")

    def start(self):
        self.write("sitecustomize.py", _MOVED_DATE.format(link=self.folder / "date"))
        options = (
            "--sim",
            self._sim,
            "--config",
            "rigd.toml",
            "--state-dir",
            self.state,
            "--socket",
            self.socket,
        )
        env = self.env(PYTHONPATH=str(self.folder), TZ=self.zone)
        self.process = subprocess.Popen([BIN / "rigd", *options], cwd=self.folder, env=env)
        eventually(self._answers)
        return self
