"""Reads its task as JSON from standard input, and answers in lines of JSON."""

import importlib
import json
import os
import sys

from rigd.runtime.probes.report import Task, describe, report


def main() -> int:
    task: Task = json.load(sys.stdin)
    try:
        probe = importlib.import_module(f"rigd.runtime.probes.{task['kind']}")  # this imports torch
        return int(probe.run(task))
    except Exception as error:
        report("Failed", card=None, message=describe(error), started=False)
        return 1


if __name__ == "__main__":
    os._exit(main())  # closing the contexts in good order takes seconds, and hangs on a card that has failed
