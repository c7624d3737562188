"""Stands in for as much of torch.cuda and NCCL as the probes use, so that they run unchanged.

Tensors stay on the CPU. As on a card, a copy lands only once its stream has been waited for. Events read a
clock of the simulator's own, on which the streams share the links fairly.
"""

import ctypes
import os
import random
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from rigd.base import cudafit
from rigd.costmodel import steptime
from rigd.runtime.unedited.patching import patch
from rigd.sim.copyengine import copy_rows
from rigd.sim.hardware import FOLDER_VARIABLE, Board, Hardware
from rigd.sim.job import CONTEXT_MIB

NVLINK_BUSBW_GB_PER_S = 40
SCATTER = 0.01
LARGEST_REAL_BYTES = 2**20  # A larger transfer is only timed, since the CPU could not keep up.

T = TypeVar("T")


@dataclass
class _Work:
    left_gb: float
    links: dict[tuple[str, bool], float]  # The GB/s that each link can carry, by wire and direction.
    land: Callable[[], None]

    @property
    def is_done(self) -> bool:
        return self.left_gb < 1e-12


@dataclass
class _Wait:
    work: _Work


class Event:
    def __init__(self, enable_timing: bool = False) -> None:
        self.at_s: float | None = None

    def record(self, stream: "Stream") -> None:
        self._stream = stream
        stream.queue.append(self)

    def synchronize(self) -> None:
        self._stream.synchronize()

    def elapsed_time(self, end: "Event") -> float:
        if self.at_s is None or end.at_s is None:
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return (end.at_s - self.at_s) * 1000


class Stream:
    def __init__(self, device: torch.device, priority: int = 0) -> None:
        self.board = _host.open(device.index)
        self.queue: deque[_Work | _Wait | Event] = deque()
        _host.streams.append(self)

    def wait_stream(self, other: "Stream") -> None:
        self.queue += (
            each if isinstance(each, _Wait) else _Wait(each)
            for each in list(other.queue)
            if not isinstance(each, Event)
        )

    def synchronize(self) -> None:
        _host.drain()
        _host.check(self.board)


class _Host:
    def __init__(self) -> None:
        self.hardware = Hardware(os.environ[FOLDER_VARIABLE])
        by_uuid = {board.uuid: board for board in self.hardware.boards}
        self.boards = [by_uuid[uuid] for uuid in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]
        self.streams: list[Stream] = []
        self.device = 0
        self.current: Stream | None = None
        self._defaults: dict[int, Stream] = {}
        self._opened: set[int] = set()
        self._now_s = 0.0

    def open(self, index: int) -> Board:
        board = self.boards[index]
        self.check(board)
        if index not in self._opened:
            self._opened.add(index)
            self.hardware.attach(board, os.getpid(), CONTEXT_MIB)
        return board

    def check(self, board: Board) -> None:
        opened = self.boards.index(board) in self._opened
        while (state := self.hardware.state(board)).fault == "hung" or (
            opened and state.falls_under_load and not state.fault
        ):
            time.sleep(0.1)
        if state.fault in ("lost", "unknown") or state.absent:
            raise RuntimeError("CUDA error: unspecified launch failure")

    def stream(self, _device: object = None) -> Stream:
        if self.current is None and self.device not in self._defaults:
            self._defaults[self.device] = Stream(torch.device("cuda", self.device))
        return self.current or self._defaults[self.device]

    def drain(self) -> None:
        while True:
            for stream in self.streams:
                while stream.queue and not isinstance(first := stream.queue[0], _Work):
                    if isinstance(first, Event):
                        first.at_s = self._now_s
                    elif not first.work.is_done:
                        break
                    stream.queue.popleft()
            if not (
                busy := {s: work for s in self.streams if s.queue and isinstance(work := s.queue[0], _Work)}
            ):
                break
            rates = _fair_shares(busy)
            step_s = min(work.left_gb / rates[stream] for stream, work in busy.items())
            self._now_s += step_s
            for stream, work in busy.items():
                work.left_gb -= rates[stream] * step_s
                if work.is_done:
                    stream.queue.popleft()
                    work.land()
        time.sleep(0.005)  # Without this, a probe that loops for a time would spin.


def _fair_shares(busy: dict[Stream, _Work]) -> dict[Stream, float]:
    spare = {link: gb_per_s for work in busy.values() for link, gb_per_s in work.links.items()}
    rates: dict[Stream, float] = {}
    while rest := {stream: work for stream, work in busy.items() if stream not in rates}:
        users = Counter(link for work in rest.values() for link in work.links)
        share = min(spare[link] / count for link, count in users.items())
        full = {link for link, count in users.items() if spare[link] / count <= share}
        for stream, work in rest.items():
            if not full.isdisjoint(work.links):
                rates[stream] = share
                for link in work.links:
                    spare[link] -= share
    return rates


def _copy(target: Any, source: Any) -> None:
    to_card = hasattr(target, "board")
    board = target.board if to_card else source.board
    corrupts = to_card and _host.hardware.state(board).corrupt

    def land() -> None:
        # Repeating a copy changes nothing, and the CPU is too slow to keep up with the links.
        version = id(source), source._version, getattr(source, "holds", None)
        if getattr(target, "holds", None) == version:
            return
        target.holds = version
        if corrupts:
            target.set_(source.clone())[7] ^= 1
        elif to_card:
            target.set_(source)
        else:
            target.copy_(source)

    links = {
        (wire.bus_id, to_card): wire.gb_per_s * steptime.COPY_SHARE_OF_LINK
        for wire in _host.hardware.wires(board)
    }
    _host.stream().queue.append(_Work(source.nbytes / 1e9 * random.gauss(1, SCATTER), links, land))


class _OnCards(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = dict(kwargs or {})
        if function is torch.empty:
            options.pop("pin_memory", None)
            device, tensor = options.pop("device", None), function(*args, **{**options, "device": "cpu"})
            if device is not None and torch.device(device).type == "cuda":
                vars(tensor)["board"] = _host.open(device.index)
            return tensor
        if str(options.get("device")).startswith("cuda"):
            options["device"] = "cpu"
        if function is torch.Tensor.copy_ and options.get("non_blocking"):
            return _copy(*args)
        if function is torch.mm:
            return options["out"]
        return function(*args, **options)


class _Driver:
    """Stands in for libcuda's copies between a card and the host buffer. Each direction has one engine."""

    def __init__(self) -> None:
        self._last_copy: dict[bool, _Work] = {}

    def cuMemHostRegister_v2(self, *_: object) -> None:
        pass

    cuMemHostUnregister = cuMemHostRegister_v2

    def cuMemcpyDtoHAsync_v2(self, host: Any, card: Any, size: Any, stream: Any) -> None:
        self._queue(stream, False, host.value, card.value, size.value, 1, 0)

    def cuMemcpy2DAsync_v2(self, pointer: Any, stream: Any) -> None:
        copy = pointer.contents
        self._queue(
            stream, True, copy.target_device, copy.source_host, copy.row_bytes, copy.rows, copy.source_pitch
        )

    def _queue(
        self,
        stream: Any,
        to_card: bool,
        target: int,
        source: int,
        row_bytes: int,
        rows: int,
        stride_bytes: int,
    ) -> None:
        if rows * row_bytes <= LARGEST_REAL_BYTES:  # It lands at once, since gloo's signal does not wait.
            copy_rows(target, source, row_bytes, rows, stride_bytes)
        work = _Work(rows * row_bytes / 1e9, {("host", to_card): _slowest().copy_gb_per_s}, lambda: None)
        queue = _host.streams[stream.value - 1].queue
        queue += [_Wait(self._last_copy[to_card]), work] if to_card in self._last_copy else [work]
        self._last_copy[to_card] = work


class _Future(torch.futures.Future[T]):
    def __init__(self, devices: object = None) -> None:
        super().__init__()

    def set_result(self, result: T) -> None:
        self._stream = _host.stream()
        super().set_result(result)

    def wait(self) -> T:
        _host.stream().wait_stream(self._stream)
        return super().wait()


def _slowest() -> steptime.Bottleneck:
    slowest = steptime.bottleneck([_host.hardware.wires(board) for board in _host.boards])
    assert slowest
    return slowest


@contextmanager
def _use(stream: Stream) -> Iterator[None]:
    before, _host.current = _host.current, stream
    yield
    _host.current = before


def _attach_nccl() -> None:
    init_process_group, all_reduce = dist.init_process_group, dist.all_reduce

    def init(_backend: str, device_id: torch.device, **options: Any) -> None:
        fault = _host.hardware.host.nccl
        if fault == "broken" or (fault == "cumem" and os.environ.get("NCCL_CUMEM_HOST_ENABLE") != "0"):
            raise dist.DistBackendError("NCCL error: unhandled system error")
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        init_process_group("gloo", **options)

    def reduce(tensor: torch.Tensor, group: object = None) -> None:
        p2p = os.environ.get("NCCL_P2P_DISABLE") != "1" and os.environ.get("NCCL_P2P_LEVEL") != "NVL"
        while p2p and _host.hardware.host.nccl == "hang":
            time.sleep(0.1)
        if tensor.nbytes <= LARGEST_REAL_BYTES:
            all_reduce(tensor)
        else:  # The values of the probe's large tensor are all alike, so the first can stand for the rest.
            all_reduce(first := tensor[:1].clone())
            if first != tensor[0]:
                tensor.fill_(first.item())
        boards = _host.boards
        bridged = (
            len(boards) == 2 and boards[0].nvlink == boards[1].bus_id and "NCCL_P2P_DISABLE" not in os.environ
        )
        links = {("ring", True): NVLINK_BUSBW_GB_PER_S if bridged else _slowest().busbw_gb_per_s}
        _host.stream().queue.append(
            _Work(steptime.ring_bytes(tensor.nbytes, len(boards)) / 1e9, links, lambda: None)
        )

    vars(dist).update(init_process_group=init, all_reduce=reduce, is_nccl_available=lambda: True)


def _is_available() -> bool:
    build = cudafit.Build("python", torch.__version__, torch.version.cuda)
    return not (_host.hardware.driver_mismatched or cudafit.too_old(build, _host.hardware.driver_version))


def attach(_torch: object) -> None:
    vars(torch.cuda).update(
        is_available=_is_available,
        device_count=lambda: len(_host.boards),
        set_device=lambda device: setattr(
            _host, "device", device if isinstance(device, int) else device.index
        ),
        current_stream=_host.stream,
        stream=_use,
        set_stream=lambda stream: setattr(_host, "current", stream),
        device=nullcontext,
        synchronize=_host.drain,
        is_current_stream_capturing=lambda: False,
        Stream=Stream,
        Event=Event,
    )
    vars(torch._C).update(
        _cuda_getDeviceCount=lambda: len(_host.boards),
        _cuda_getCurrentRawStream=lambda _: _host.streams.index(_host.stream()) + 1,
    )
    vars(torch.futures).update(Future=_Future)
    patch(
        ctypes, "CDLL", lambda load, name, **how: _Driver() if name == "libcuda.so.1" else load(name, **how)
    )
    _attach_nccl()
    _for_good.enter_context(_OnCards())


_host = _Host()
_for_good = ExitStack()
