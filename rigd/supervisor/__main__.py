import json
import os
import sys

from rigd import jobfiles
from rigd.supervisor.job import Supervisor


def main(folder: str, control: str) -> None:
    with open(os.path.join(folder, jobfiles.LAUNCH)) as file:
        launch: jobfiles.Launch = json.load(file)
    outcome = Supervisor(launch, folder, int(control)).run()
    jobfiles.write_json(os.path.join(folder, jobfiles.OUTCOME), outcome)


if __name__ == "__main__":
    main(*sys.argv[1:])
