"""A daemon whose date can be set while it runs."""

import subprocess

from support.harness import BIN, Rig

_MOVED_DATE = """
import os, time
true_time = time.time
time.time = lambda: true_time() + float(os.readlink("{link}"))
"""


class DatedRig(Rig):
    def move_date(self, by_s):
        (self.folder / "next").symlink_to(str(by_s))
        (self.folder / "next").rename(self.folder / "date")

    def _launch(self, options):
        self.write("sitecustomize.py", _MOVED_DATE.format(link=self.folder / "date"))
        env = self.env(PYTHONPATH=str(self.folder), TZ="UTC")
        return subprocess.Popen([BIN / "rigd", *options], cwd=self.folder, env=env)
