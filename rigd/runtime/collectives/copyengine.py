"""Copies between a card and pinned host memory, through the CUDA driver.

torch has no asynchronous strided copy from the host, and its cudaHostRegister leaves a failure behind for the
script's next CUDA call to trip over.
"""

import ctypes
from collections.abc import Callable
from ctypes import c_size_t, c_uint, c_uint64, c_void_p
from typing import Protocol

import torch


class CopyEngine(Protocol):
    """Copies are queued on the current stream. Memory is given by its address."""

    chunk_bytes: int  # the size of a message that keeps the link busy far longer than a signal takes

    def pin(self, host: int, size_bytes: int) -> None: ...

    def unpin(self, host: int) -> None: ...

    def upload(self, host: int, card: int, size_bytes: int) -> None: ...

    def download(self, card: int, host: int, row_bytes: int, rows: int, host_stride_bytes: int) -> None:
        """Copies rows that are spread out on the host, and packs them on the card."""


class _Copy2d(ctypes.Structure):
    """CUDA_MEMCPY2D"""

    _fields_ = (
        *(
            (f"{end}_{name}", kind)
            for end in ("source", "target")
            for name, kind in (
                ("x", c_size_t),
                ("y", c_size_t),
                ("memory_type", c_uint),
                ("host", c_void_p),
                ("device", c_uint64),
                ("array", c_void_p),
                ("pitch", c_size_t),
            )
        ),
        ("row_bytes", c_size_t),
        ("rows", c_size_t),
    )


_HOST_MEMORY, _DEVICE_MEMORY = 1, 2


class CudaCopyEngine:
    chunk_bytes = 32 * 2**20  # A bucket of DDP's default size fits in one chunk.

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._driver = ctypes.CDLL("libcuda.so.1")

    def pin(self, host: int, size_bytes: int) -> None:
        with torch.cuda.device(self._device):
            torch.cuda.synchronize()  # This also makes the card's context current in this thread.
            self._call("cuMemHostRegister_v2", c_void_p(host), c_size_t(size_bytes), c_uint(0))

    def unpin(self, host: int) -> None:
        with torch.cuda.device(self._device):
            torch.cuda.synchronize()
            self._call("cuMemHostUnregister", c_void_p(host))

    def upload(self, host: int, card: int, size_bytes: int) -> None:
        self._call(
            "cuMemcpyDtoHAsync_v2", c_void_p(host), c_uint64(card), c_size_t(size_bytes), self._stream()
        )

    def download(self, card: int, host: int, row_bytes: int, rows: int, host_stride_bytes: int) -> None:
        source = 0, 0, _HOST_MEMORY, host, 0, None, host_stride_bytes
        target = 0, 0, _DEVICE_MEMORY, None, card, None, row_bytes
        copy = _Copy2d(*source, *target, row_bytes, rows)
        self._call("cuMemcpy2DAsync_v2", ctypes.pointer(copy), self._stream())

    def _stream(self) -> c_void_p:
        return c_void_p(torch._C._cuda_getCurrentRawStream(self._device.index))  # as Triton does, for speed

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._driver, function)(*arguments):
            name = ctypes.c_char_p()
            self._driver.cuGetErrorName(status, ctypes.pointer(name))
            raise OSError(f"{function} failed with {(name.value or b'error').decode()} ({status})")


# The device types that have copy engines. The CPU has none: its ranks have no link to the host to gain from.
ENGINES: dict[str, Callable[[torch.device], CopyEngine]] = {"cuda": CudaCopyEngine}
