"""Makes every NVML call that rigd reads with, and notes how each one went."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pynvml

from rigd.host import nvml, nvml_watch
from rigd.host.nvml_protocol import Survey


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

    def noting(name: str, call: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            outcome = "ok"
            try:
                return call(*args, **kwargs)
            except Exception as error:
                outcome = _describe(name, error)
                raise
            finally:
                answers.setdefault(name, []).append(outcome)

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
    return Survey({name: {each: seen.count(each) for each in seen} for name, seen in sorted(answers.items())})
