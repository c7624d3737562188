"""The algorithms of the collectives, and the state that one process group needs for them.

A tensor is sent in chunks of bounded size. An all-reduce of a chunk takes these steps:

1. Each rank encodes the chunk, as one shard per rank, and sends shard r to rank r.
2. Rank r adds up the copies of its shard, and encodes the sum.
3. All ranks gather the sums and decode them, so they all get the same bits.

So each value is rounded twice, however many ranks there are. Two ranks gather each other's whole message
instead, which sends no more bytes, takes one exchange, and rounds each value once.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from rigd.runtime.collectives import kernelbuild, nccl, wire
from rigd.runtime.collectives.codec import Chunk, Codec, FloatCodec
from rigd.runtime.collectives.hostbuffer import HostBuffer, HostTransport, Unavailable
from rigd.runtime.collectives.members import Members
from rigd.runtime.collectives.nccl import GroupTransport
from rigd.runtime.collectives.quantize import QuantizedCodec
from rigd.runtime.collectives.streams import CudaStreams, Threads
from rigd.runtime.collectives.tiles import Shape

EXACT = "exact"
FLOAT_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
QUANTIZED_BITS = {"int8": 8, "int4": 4}

CHUNK_BYTES = 32 * 2**20  # the largest message through a process group
CHECKED_VALUES, CHECKED_ROUNDS = 2**12, 4

Transport = GroupTransport | HostTransport


class Communicator:
    """Every method is collective. The package's docstring describes their arguments."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.device = device
        self.kernel_problem: str | None = None  # why the fused kernels are not used, with the fix
        self._members = members = Members(group, device)
        self._on_card = device.type == "cuda"
        self._streams = CudaStreams(group, device) if self._on_card else Threads(group)
        self._teams = nccl.form_teams(members.machines)
        self._through_group = [GroupTransport(each, self._teams) for each in self._streams.groups]
        self._host_buffer: HostBuffer | None = None
        self._is_fused: dict[tuple[int, torch.dtype], bool] = {}

    def prepare(self, method: str, dtype: torch.dtype) -> None:
        """Builds the kernels for tensors of this type, so that no collective has to wait for that."""
        if (bits := QUANTIZED_BITS.get(method)) and (bits, dtype) not in self._is_fused:
            has_kernels = self.device.type in kernelbuild.DEVICE_TYPES
            if has_kernels and not self.kernel_problem:
                self.kernel_problem = kernelbuild.build(self._members, bits, dtype, len(self._teams) > 1)
            self._is_fused[bits, dtype] = has_kernels and not self.kernel_problem

    def open_host_buffer(self) -> None:
        """Sends all later collectives through host memory, once that has given the process group's sums.

        Raises Unavailable otherwise.
        """
        if self._host_buffer:
            return
        self._host_buffer = HostBuffer(self._members, self._streams.groups)
        rank, size, is_right = self._members.rank, self._members.size, True
        for number in range(CHECKED_ROUNDS):
            # Sums of small integers are exact in any order.
            places = torch.arange(CHECKED_VALUES * size, dtype=torch.float32, device=self.device)
            values = (places + number) * (rank + 1) % 251
            dist.all_reduce(expected := values.clone(), group=self._members.group)
            is_right &= torch.equal(self.all_reduce(values, average=False).wait(), expected)
        if problem := self._members.first_problem(None if is_right else "its sums differed from NCCL's"):
            self.close_host_buffer()
            raise Unavailable(problem)

    def close_host_buffer(self) -> None:
        """Returns to the process group. Every collective so far must have been waited for."""
        if self._host_buffer:
            self._host_buffer.close()
            self._host_buffer = None

    def all_reduce(
        self,
        tensor: Tensor,
        method: str = EXACT,
        shapes: tuple[Shape, ...] | None = None,
        seed: int = 0,
        average: bool = True,
    ) -> Future[Tensor]:
        rank, size = self._members.rank, self._members.size
        codec, values = self._codec(method, tensor.dtype, seed), tensor.detach().view(1, tensor.numel())
        factor = 1 / size if average else 1

        def by_group(chunk: Any, transport: Any) -> None:
            if codec == FloatCodec(values.dtype, self.device):
                dist.all_reduce(values[0, chunk.values].mul_(factor), group=transport.group)
                return
            message = codec.empty(1, chunk.records)
            codec.encode(values, chunk, message, factor)
            dist.all_reduce(message, group=transport.group)
            codec.decode(message, chunk, values)

        def by_swapping(chunk: Chunk, transport: Transport) -> None:
            message = codec.empty(size, chunk.records)
            codec.encode(values, chunk, message[rank], factor)
            transport.all_gather(message)
            codec.decode(message, chunk, values)

        def by_shards(chunk: Chunk, transport: Transport) -> None:
            message = codec.empty(size, chunk.records // size)
            codec.encode(values, chunk, message, factor)
            codec.reduce(transport.scatter(message, codec), message[rank])
            transport.all_gather(message)
            codec.decode(message[None], chunk, values)

        shapes = shapes or (tuple(tensor.shape),)
        if (
            isinstance(codec, FloatCodec) and not self._active_host_buffer()
        ):  # The group can add these itself.
            return self._run(by_group, codec, shapes, tensor)
        if size == 2:
            return self._run(by_swapping, codec, shapes, tensor, copies=size)
        return self._run(by_shards, codec, shapes, tensor, multiple_of=size)

    def reduce_scatter(
        self,
        out: Tensor,
        tensor: Tensor,
        method: str = EXACT,
        shapes: tuple[Shape, ...] | None = None,
        seed: int = 0,
        average: bool = True,
    ) -> Future[Tensor]:
        codec, size = self._codec(method, tensor.dtype, seed), self._members.size
        shards, own = tensor.detach().view(size, out.numel()), out.detach().view(1, out.numel())

        def send(chunk: Chunk, transport: Transport) -> None:
            message = codec.empty(size, chunk.records)
            codec.encode(shards, chunk, message, 1 / size if average else 1)
            codec.decode(transport.scatter(message, codec), chunk, own)

        return self._run(send, codec, shapes or (tuple(out.shape),), out, segments=size)

    def all_gather(
        self,
        out: Tensor,
        tensor: Tensor,
        method: str = EXACT,
        shapes: tuple[Shape, ...] | None = None,
        seed: int = 0,
    ) -> Future[Tensor]:
        codec, size = self._codec(method, tensor.dtype, seed), self._members.size
        shards, own = out.detach().view(size, tensor.numel()), tensor.detach().view(1, tensor.numel())

        def send(chunk: Chunk, transport: Transport) -> None:
            message = codec.empty(size, chunk.records)
            codec.encode(own, chunk, message[self._members.rank], 1)
            transport.all_gather(message)
            codec.decode(message[None], chunk, shards)

        return self._run(send, codec, shapes or (tuple(tensor.shape),), out, segments=size)

    def _codec(self, method: str, dtype: torch.dtype, seed: int) -> Codec:
        if method not in QUANTIZED_BITS:
            sent = dtype if method == EXACT else FLOAT_TYPES[method]
            return FloatCodec(sent if sent.itemsize < dtype.itemsize else dtype, self.device)
        self.prepare(method, dtype)
        bits = QUANTIZED_BITS[method]
        make = kernelbuild.fused_codec if self._is_fused[bits, dtype] else QuantizedCodec
        return make(bits, self.device, wire.column_signs(seed))

    def _active_host_buffer(self) -> HostBuffer | None:
        """A CUDA graph would replay its copies without regard to which end of the buffer is free."""
        is_capturing = self._on_card and torch.cuda.is_current_stream_capturing()
        return None if is_capturing else self._host_buffer

    def _run(
        self,
        send: Callable[[Any, Transport], None],
        codec: Codec,
        shapes: tuple[Shape, ...],
        result: Tensor,
        segments: int = 1,
        copies: int = 1,
        multiple_of: int = 1,
    ) -> Future[Tensor]:
        """Sends each chunk on the next stream. A message has the chunk for all `segments`, `copies` times."""
        host = self._active_host_buffer()
        transports = host.transports if host else self._through_group
        most_records = codec.most_records((host.chunk_bytes if host else CHUNK_BYTES) // copies)
        chunks = codec.chunks(shapes, most_records // segments, multiple_of)

        def task(chunk: Chunk, stream: int) -> None:
            send(chunk, transports[stream])

        return self._streams.run([functools.partial(task, chunk) for chunk in chunks], result)
