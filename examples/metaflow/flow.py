"""Two tasks that train one model: python examples/metaflow/flow.py run"""

import json
import subprocess
from pathlib import Path
from typing import Any

from metaflow import FlowSpec, parallel, step

SCRIPT = Path(__file__).absolute().parent.parent / "train.py"


class TrainFlow(FlowSpec):
    @step
    def start(self) -> None:
        self.next(self.train, num_parallel=2)

    @parallel  # or @pytorch_parallel
    @step
    def train(self) -> None:
        command = ["rigctl", "exec", "--json", str(SCRIPT), "--", "--steps", "5"]
        self.job = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        self.next(self.join)

    @step
    def join(self, tasks: Any) -> None:
        for task in tasks:
            print(f"node {task.job['node']} had cards {task.job['card_ids']}")
        self.next(self.end)

    @step
    def end(self) -> None:
        pass


if __name__ == "__main__":
    TrainFlow()
