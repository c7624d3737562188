"""The algorithms of the collectives, and the state that one process group needs for them.

A tensor is sent in chunks of bounded size. An all-reduce of a chunk takes these steps:

1. Each rank encodes the chunk, as one shard per rank, and sends shard r to rank r.
2. Rank r adds up the copies of its shard, and encodes the sum.
3. All ranks gather the sums and decode them, so they all get the same bits.

So each value is rounded twice, however many ranks there are. Two ranks gather each other's whole message
instead, which sends no more bytes, takes one exchange, and rounds each value once.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from rigd.runtime.collectives import kernelbuild, nccl
from rigd.runtime.collectives.codec import Chunk, Codec, FloatCodec
from rigd.runtime.collectives.hostbuffer import HostBuffer, HostTransport, Unavailable
from rigd.runtime.collectives.members import Members
from rigd.runtime.collectives.nccl import GroupTransport
from rigd.runtime.collectives.quantize import QuantizedCodec
from rigd.runtime.collectives.streams import CudaStreams, Finish, Threads
from rigd.runtime.collectives.tiles import Shape

EXACT = "exact"
FLOAT_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
QUANTIZED_BITS = {"int8": 8, "int4": 4}

CHUNK_BYTES = 32 * 2**20  # the largest message through a process group
CHECKED_VALUES, CHECKED_ROUNDS = 2**12, 4


class Communicator:
    """Every method is collective. The package's docstring describes their arguments."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.device = device
        self.kernel_problem: str | None = None  # why the fused kernels are not used, with the fix
        self.sent_bytes = 0  # by this rank, in the reduce-scatters and all-gathers so far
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
        rank, size, values = self._members.rank, self._members.size, _segments(tensor, 1)
        codec, factor = self._codec(method, tensor.dtype, seed), 1 / size if average else 1
        transports, chunk_bytes = self._transports()

        def by_group(chunk: Any) -> Finish:
            if codec == FloatCodec(tensor.dtype, self.device):  # This needs no message.
                part = values[0, chunk.values].mul_(factor)
                return lambda stream: dist.all_reduce(part, group=self._streams.groups[stream])
            codec.encode(values, chunk, message := codec.empty(1, chunk.records), factor)

            def finish(stream: int) -> None:
                dist.all_reduce(message, group=self._streams.groups[stream])
                codec.decode(message, chunk, values)

            return finish

        def by_swapping(chunk: Chunk) -> Finish:
            message = codec.empty(size, chunk.records)
            codec.encode(values, chunk, message[rank], factor)

            def finish(stream: int) -> None:
                transports[stream].all_gather(message)
                codec.decode(message, chunk, values)

            return finish

        def by_shards(chunk: Chunk) -> Finish:
            message = codec.empty(size, chunk.records // size)
            codec.encode(values, chunk, message, factor)

            def finish(stream: int) -> None:
                # With the same rotation, the second rounding would follow the first and not average out.
                second = self._codec(method, tensor.dtype, seed + 1)
                codec.reduce(transports[stream].scatter(message, codec), message[rank], second)
                transports[stream].all_gather(message)
                second.decode(message[None], chunk, values)

            return finish

        if isinstance(codec, FloatCodec) and transports is self._through_group:  # The group can add floats.
            send, most_records, shards = by_group, codec.most_records(chunk_bytes), 1
        elif size == 2:
            send, most_records, shards = by_swapping, codec.most_records(chunk_bytes // size), 1
        else:
            send, most_records, shards = by_shards, codec.most_records(chunk_bytes), size
        return self._run(
            send, codec.chunks(_shard_shapes(shapes, tensor, values), most_records, shards), tensor
        )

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
        shards, own = _segments(tensor, size), _segments(out, 1)
        transports, chunk_bytes = self._transports()

        def send(chunk: Chunk) -> Finish:
            message = codec.empty(size, chunk.records)
            self.sent_bytes += message[1:].nbytes
            codec.encode(shards, chunk, message, 1 / size if average else 1)
            return lambda stream: codec.decode(transports[stream].scatter(message, codec), chunk, own)

        most_records = codec.most_records(chunk_bytes) // size
        return self._run(send, codec.chunks(_shard_shapes(shapes, out, shards), most_records, 1), out)

    def all_gather(
        self,
        out: Tensor,
        tensor: Tensor,
        method: str = EXACT,
        shapes: tuple[Shape, ...] | None = None,
        seed: int = 0,
    ) -> Future[Tensor]:
        codec, size = self._codec(method, tensor.dtype, seed), self._members.size
        shards, own = _segments(out, size), _segments(tensor, 1)
        transports, chunk_bytes = self._transports()

        def send(chunk: Chunk) -> Finish:
            message = codec.empty(size, chunk.records)
            self.sent_bytes += message[1:].nbytes
            codec.encode(own, chunk, message[self._members.rank], 1)

            def finish(stream: int) -> None:
                transports[stream].all_gather(message)
                codec.decode(message[None], chunk, shards)

            return finish

        most_records = codec.most_records(chunk_bytes) // size
        return self._run(send, codec.chunks(_shard_shapes(shapes, tensor, shards), most_records, 1), out)

    def _codec(self, method: str, dtype: torch.dtype, seed: int) -> Codec:
        if method not in QUANTIZED_BITS:
            sent = dtype if method == EXACT else FLOAT_TYPES[method]
            return FloatCodec(sent if sent.itemsize < dtype.itemsize else dtype, self.device)
        self.prepare(method, dtype)
        bits = QUANTIZED_BITS[method]
        make = kernelbuild.fused_codec if self._is_fused[bits, dtype] else QuantizedCodec
        return make(bits, self.device, seed)

    def _transports(self) -> tuple[Sequence[GroupTransport | HostTransport], int]:
        """Returns each stream's transport, and the size of the largest message."""
        # A CUDA graph would replay its copies without regard to which end of the host buffer is free.
        if self._host_buffer and not (self._on_card and torch.cuda.is_current_stream_capturing()):
            return self._host_buffer.transports, self._host_buffer.chunk_bytes
        return self._through_group, CHUNK_BYTES

    def _run(self, send: Callable[[Any], Finish], chunks: Sequence[Chunk], result: Tensor) -> Future[Tensor]:
        return self._streams.run([functools.partial(send, chunk) for chunk in chunks], result)


def _segments(tensor: Tensor, count: int) -> Tensor:
    if not tensor.is_contiguous() or tensor.numel() % count:
        raise ValueError(f"the tensor must be contiguous, and its size a multiple of {count}")
    return tensor.detach().view(count, tensor.numel() // count)


def _shard_shapes(shapes: tuple[Shape, ...] | None, shard: Tensor, segments: Tensor) -> tuple[Shape, ...]:
    """The kernels trust the shapes, so wrong ones would make them write outside the tensor."""
    shapes = shapes or (tuple(shard.shape),)
    if not sum(map(math.prod, shapes)) == shard.numel() == segments.shape[1]:
        raise ValueError(f"a shard has {segments.shape[1]} values, which its tensor and `shapes` must match")
    return shapes
