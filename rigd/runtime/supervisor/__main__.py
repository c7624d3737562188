"""python -m rigd.runtime.supervisor FOLDER TICKET"""

import errno
import json
import os
import sys
import time

from rigd.runtime import jobfiles
from rigd.runtime.supervisor.job import Supervisor


def main(folder: str, ticket: str) -> None:
    try:
        os.chdir(folder)
        # This comes first, so that a job which has started looks alive.
        control = os.open(jobfiles.CONTROL, os.O_RDWR)
        os.rename(jobfiles.ticket_file(ticket), jobfiles.LAUNCH)
    except FileNotFoundError:
        return  # a later daemon has withdrawn it
    os.dup2(os.open(jobfiles.SUPERVISOR_LOG, os.O_WRONLY | os.O_APPEND), sys.stderr.fileno())
    with open(jobfiles.LAUNCH) as file:
        launch: jobfiles.Launch = json.load(file)
    _record(Supervisor(launch, control).run())


def _record(outcome: jobfiles.Outcome) -> None:
    while True:
        try:
            with open(os.open(jobfiles.OUTCOME_DRAFT, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
                file.write(json.dumps(outcome).ljust(jobfiles.OUTCOME_BYTES))
                file.flush()
                os.fsync(file.fileno())
            os.replace(jobfiles.OUTCOME_DRAFT, jobfiles.OUTCOME)
            return
        except OSError as error:  # A copy-on-write file system needs new room even to overwrite a file.
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            time.sleep(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
