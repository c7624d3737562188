"""Makes every NVML call that rigd reads with, and notes how each one went and how long it took."""

import itertools
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pynvml

from rigd.host import nvml, nvml_watch
from rigd.host.nvml_protocol import EnergyCheck, Survey

ENERGY_ROUNDS, ENERGY_PAUSE_S = 12, 0.2


def _describe(name: str, error: Any) -> str:
    if not isinstance(error, pynvml.NVMLError):
        return repr(error)
    # Both are how NVML says "no more": no event to wait for, and no further link.
    expected = {
        "nvmlEventSetWait_v2": pynvml.NVML_ERROR_TIMEOUT,
        "nvmlDeviceGetNvLinkState": pynvml.NVML_ERROR_INVALID_ARGUMENT,
    }
    if error.value == expected.get(name):
        return "ok"
    return "unsupported" if nvml.fault_of(error).kind == "unsupported" else f"error {error.value} ({error})"


def survey(count: int) -> Survey:
    """Returns how each call went. It wraps the binding for good, so run it in a process of its own."""
    answers: dict[str, list[str]] = {}
    times_s: dict[str, list[float]] = {}

    def noting(name: str, call: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            outcome, began = "ok", time.perf_counter()
            try:
                return call(*args, **kwargs)
            except Exception as error:
                outcome = _describe(name, error)
                raise
            finally:
                answers.setdefault(name, []).append(outcome)
                times_s.setdefault(name, []).append(time.perf_counter() - began)

        return noted

    for name, call in list(vars(pynvml).items()):
        if name.startswith(("nvmlDevice", "nvmlEvent")) and callable(call):
            setattr(pynvml, name, noting(name, call))
    for gpu in map(nvml.Gpu, range(count)):
        with suppress(Exception):  # it has been noted
            gpu.read()
            gpu.sample_traffic()
    with suppress(Exception):
        nvml_watch.survey_peers(count, lambda _: None)
        pynvml.nvmlEventSetWait_v2(nvml_watch.register(count)[0], 1)
    energy = _check_energy(count)
    return Survey(
        {name: {each: seen.count(each) for each in seen} for name, seen in sorted(answers.items())},
        {name: statistics.median(each_s) for name, each_s in times_s.items()},
        {name: max(each_s) for name, each_s in times_s.items()},
        energy,
    )


def _check_energy(count: int) -> list[EnergyCheck]:
    marks: dict[int, list[tuple[float, float, float]]] = {}  # Each has the time, the draw and the counter.
    for _ in range(ENERGY_ROUNDS):
        for index in range(count):
            with suppress(pynvml.NVMLError):
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                power_w = pynvml.nvmlDeviceGetPowerUsage(handle) / 1000
                energy_j = pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1000
                marks.setdefault(index, []).append((time.monotonic(), power_w, energy_j))
        time.sleep(ENERGY_PAUSE_S)
    return [
        EnergyCheck(
            index,
            own[-1][2] - own[0][2],
            sum(
                (end - start) * (start_w + end_w) / 2
                for (start, start_w, _), (end, end_w, _) in itertools.pairwise(own)
            ),
        )
        for index, own in marks.items()
    ]
