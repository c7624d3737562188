"""Programs that a supervisor runs beside a job's ranks, in the job's own Python.

Each reads its orders from the first line of its input, and the job's ending from the second. Its input closes
once the ranks are gone. It answers in lines of JSON.
"""

import json
import os
import sys
import threading
from typing import Any

from rigd.runtime import jobfiles


class SupervisorPipe:
    """A sidecar's end of the pipes to its supervisor."""

    def __init__(self) -> None:
        self.orders: Any = json.loads(sys.stdin.readline())
        self.ending: jobfiles.Outcome | None = None
        self.done = threading.Event()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        for line in sys.stdin:
            self.ending = json.loads(line)
        self.done.set()

    def tell(self, **news: object) -> None:
        # A library's warning may have left a line open.
        os.write(1, f"\n{jobfiles.NEWS_MARK}{json.dumps(news)}\n".encode())
