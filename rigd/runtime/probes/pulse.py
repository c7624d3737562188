"""Loads a card one second in two, which makes its coils sing and its fans and warmth follow."""

import time

import torch

from rigd.runtime.probes import cards
from rigd.runtime.probes.report import Task, report

SIDE = 4096


def run(task: Task) -> int:
    cards.require(task)
    factor, product = (torch.empty(SIDE, SIDE, device=torch.device("cuda", 0)).uniform_() for _ in range(2))
    until = time.monotonic() + task["seconds"]
    while (started := time.monotonic()) < until:
        report("Doing", step="pulse", card=0)
        while time.monotonic() - started < 1:
            torch.mm(factor, factor, out=product)
            torch.cuda.current_stream().synchronize()
        time.sleep(1)
    return 0
