"""The worker's two tasks that concern all cards at once. Each has a thread, since any card may hang it."""

import ctypes
import itertools
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pynvml

from rigd.host.nvml_protocol import Notice, Peers, Watching, Xid

WAIT_MS = 10_000
_P2P_READ, _P2P_WRITE = 0, 1  # the binding's own constant for the first is a tuple, by mistake


def _handles(count: int) -> dict[int, Any]:
    handles = {}
    for index in range(count):
        with suppress(pynvml.NVMLError):
            handles[index] = pynvml.nvmlDeviceGetHandleByIndex(index)
    return handles


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value  # handles themselves do not compare


def register(count: int) -> tuple[Any, dict[int | None, int]]:
    """Registers for Xids. Returns the event set, and each card's index by the address of its handle."""
    events, indices = None, {}
    with suppress(pynvml.NVMLError):
        events = pynvml.nvmlEventSetCreate()
        for index, handle in _handles(count).items():
            with suppress(pynvml.NVMLError):
                pynvml.nvmlDeviceRegisterEvents(handle, pynvml.nvmlEventTypeXidCriticalError, events)
                indices[_address(handle)] = index
    return events, indices


def watch_xids(count: int, send: Callable[[Notice], None]) -> None:
    events, indices = register(count)
    send(Watching(tuple(indices.values())))
    while indices:
        try:
            event = pynvml.nvmlEventSetWait_v2(events, WAIT_MS)
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_TIMEOUT:
                time.sleep(1)  # with a lost card it fails at once, again and again
            continue
        if _address(event.device) in indices:
            send(Xid(indices[_address(event.device)], event.eventData))
        time.sleep(0.01)  # a storm of them must not fill the pipe


def survey_peers(count: int, send: Callable[[Notice], None]) -> None:
    handles, pairs, answered = _handles(count), [], count < 2
    for first, second in itertools.combinations(handles, 2):
        with suppress(pynvml.NVMLError):
            statuses = (
                pynvml.nvmlDeviceGetP2PStatus(handles[first], handles[second], way)
                for way in (_P2P_READ, _P2P_WRITE)
            )
            if all(status == pynvml.NVML_P2P_STATUS_OK for status in statuses):
                pairs.append((first, second))
            answered = True
    if answered:
        send(Peers(tuple(pairs)))
