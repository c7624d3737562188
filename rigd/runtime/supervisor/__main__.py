"""python -m rigd.runtime.supervisor FOLDER TICKET"""

import os
import sys
from contextlib import suppress

from rigd.runtime import jobfiles
from rigd.runtime.supervisor.home import Home
from rigd.runtime.supervisor.job import Supervisor


def main(folder: str, ticket: str) -> None:
    try:
        os.chdir(folder)
        # This comes first, so that a job which has started looks alive.
        control = os.open(jobfiles.CONTROL, os.O_RDWR)
        os.dup2(os.open(jobfiles.SUPERVISOR_LOG, os.O_WRONLY | os.O_APPEND), sys.stderr.fileno())
        # The daemon may have passed a second descriptor of the FIFO, which would keep it open.
        for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, control}:
            with suppress(OSError):  # The listing's own is closed already.
                os.close(descriptor)
        home = Home(folder, control)
        launch = home.take(ticket)
    except FileNotFoundError:
        return  # A later daemon has withdrawn it, or its folder was deleted.
    home.record(Supervisor(launch, control, home=home).run())


if __name__ == "__main__":
    main(*sys.argv[1:])
