"""Measures what observing adds to a step: the timing, the loss, the progress bar and the reports.

.venv/bin/python benchmarks/observing_cost.py

The machine's speed drifts by more than that between two runs. So one process, under `rigctl exec`, alternates
between steps with rigd's hooks and steps that bypass them. It uses a card if there is one.
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

WIDTHS = (64, 512, 1024, 2048)
SECONDS_EACH = 8
BLOCK_STEPS = 4


def measure(width: int) -> None:
    import torch
    from torch.optim import optimizer as optimizers
    from tqdm import tqdm

    torch.set_num_threads(1)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(4))).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    inputs = torch.randn(32 if device == "cpu" else 8 * width, width, device=device)
    hooks = optimizers._global_optimizer_post_hooks
    backwards = {True: torch.autograd.backward, False: torch.autograd.backward.__wrapped__}  # type: ignore[attr-defined]
    rigds_hooks, steps_s = dict(hooks), dict[bool, list[float]]({True: [], False: []})
    end_at = time.monotonic() + SECONDS_EACH
    with open(os.devnull, "w") as sink, tqdm(total=10**9, file=sink) as bar:
        while time.monotonic() < end_at:
            for is_observed, backward in backwards.items():
                hooks.clear()
                hooks.update(rigds_hooks if is_observed else {})
                began = time.perf_counter()
                for _ in range(BLOCK_STEPS):
                    backward(loss := model(inputs).square().mean() / 2)
                    optimizer.step()
                    optimizer.zero_grad()
                    bar.update()
                loss.item()
                steps_s[is_observed].append((time.perf_counter() - began) / BLOCK_STEPS)
    step_s = statistics.median(steps_s[False])
    added_s = statistics.median(ours - plain for ours, plain in zip(*steps_s.values(), strict=True))
    print(f"{device}: a step of {step_s * 1e3:.2f} ms gains {added_s * 1e6:.0f} us ({added_s / step_s:+.1%})")


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(int(sys.argv[1]))
    else:
        for each in WIDTHS:
            command = [Path(sys.executable).with_name("rigctl"), "exec", __file__, "--python", sys.executable]
            subprocess.run([*map(str, command), "--", str(each)], check=True, stderr=subprocess.DEVNULL)
