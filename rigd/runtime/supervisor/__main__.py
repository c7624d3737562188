"""python -m rigd.runtime.supervisor FOLDER TICKET"""

import json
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
        os.rename(jobfiles.ticket_file(ticket), jobfiles.LAUNCH)
    except FileNotFoundError:
        return  # a later daemon has withdrawn it
    # The daemon may have passed a second descriptor of the FIFO, which would keep it open.
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, control}:
        with suppress(OSError):  # The listing's own is closed already.
            os.close(descriptor)
    os.dup2(os.open(jobfiles.SUPERVISOR_LOG, os.O_WRONLY | os.O_APPEND), sys.stderr.fileno())
    with open(jobfiles.LAUNCH) as file:
        launch: jobfiles.Launch = json.load(file)
    home = Home(folder, control)
    home.record(Supervisor(launch, control, home=home).run())


if __name__ == "__main__":
    main(*sys.argv[1:])
