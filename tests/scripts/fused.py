"""Runs awkward gradients of three ranks through the fused kernels and the reference, and saves the results.

On the CPU the kernels run in Triton's interpreter. With `compile`, it compiles them for consumer cards.
"""

import inspect
import math
import os
import sys

DEVICE = os.environ.get("RIGD_TEST_DEVICE", "cpu")
os.environ["TRITON_INTERPRET"] = str(int(DEVICE == "cpu" and "compile" not in sys.argv))

import torch  # noqa: E402
import triton  # noqa: E402
from gradients import CASES  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402

from rigd.runtime.collectives import kernelbuild, kernels, wire  # noqa: E402
from rigd.runtime.collectives.quantize import QuantizedCodec  # noqa: E402

RANKS = 3
TYPES = {
    **dict.fromkeys(("out", "messages"), "*u8"),
    **dict.fromkeys(("count", "slabs", "exact_count"), "i32"),
    **dict.fromkeys(("tile_table", "exact_offsets"), "*i64"),
    "stride": "i64",
    "tile_of_slab": "*i32",
    "factor": "fp32",
    "rotation": "*fp32",
    "signs": "*fp32",
    "out_signs": "*fp32",
}


def through(codec, shapes, owns):
    """Returns the mean as the codec decodes it and as the reference does, after each way to sum it."""
    (chunk,) = codec.chunks(shapes, 1000, RANKS)
    messages, total = codec.empty(RANKS, chunk.records), codec.empty(1, chunk.records)
    codec.encode(owns, chunk, messages, 1 / RANKS)
    teams = messages.new_empty(2, chunk.records, wire.record_bytes(8))
    codec.reduce(messages[:2], teams[0], codec)
    codec.reduce(messages[2:], teams[1], codec)
    second = type(codec)(codec.bits, codec.device, seed=2)
    codec.reduce(teams, total, second)
    found = {}
    for way, each in {"directly": messages, "in teams": teams, "reduced": total}.items():
        found[way] = own, reference = [torch.full_like(owns[:1], torch.nan) for _ in range(2)]
        decoder = second if each is total else codec
        decoder.decode(each, chunk, own)
        QuantizedCodec.decode(decoder, each, chunk, reference)
    return found


def first_part(shapes, name):
    """The interpreter takes some milliseconds for each slab."""
    if len(shapes) > 1:
        return shapes[: 5 if name == "odd sizes" else 3]
    ((_, width),) = shapes
    return ((max(64, 4096 // width), width),)


def compare():
    torch.set_default_device(DEVICE)
    torch.manual_seed(0)
    device, found = torch.empty(0).device, {}
    for name, case in CASES.items():
        made = [case(rank == RANKS - 1) for rank in range(RANKS)]
        owns = torch.stack([own for _, own in made])
        shapes = made[0][0] if DEVICE == "cuda" else first_part(made[0][0], name)
        owns = owns[:, : sum(map(math.prod, shapes))].contiguous()
        for bits in (4, 8):
            found[name, bits] = {
                "mean": owns.double().mean(0),
                "zero everywhere": ~owns.any(0),
                **{
                    kind.__name__: through(kind(bits, device, seed=1), shapes, owns)
                    for kind in (kernels.FusedCodec, QuantizedCodec)
                },
            }
    found["problem"] = kernelbuild._try(device, 4, torch.float32, in_teams=True)
    torch.save(found, "fused.pt")


def compile_for(architecture):
    for kernel, values, *bits in (
        (kernels.encode, "*fp32", 4),
        (kernels.encode, "*bf16", 8),
        (kernels.reduce, None, 4, 8),
        (kernels.reduce, None, 8, 4),
        (kernels.decode, "*bf16", 4, 4),
        (kernels.decode, "*fp16", 8, 8),
    ):
        names = list(inspect.signature(kernel.fn).parameters)
        constants = dict(zip(names[-len(bits) :], bits, strict=True))
        types = {**TYPES, "values": values, **dict.fromkeys(constants, "constexpr")}
        aligned = {
            (place,): [["tt.divisibility", 16]] for place, name in enumerate(names) if "*" in types[name]
        }
        source = triton.compiler.ASTSource(kernel, {name: types[name] for name in names}, constants, aligned)
        built = triton.compile(
            source, GPUTarget("cuda", architecture, 32), kernels.OPTIONS[kernel.fn.__name__]
        )
        print(kernel.fn.__name__, len(built.asm["cubin"]), built.metadata.shared)


if __name__ == "__main__":
    if "compile" in sys.argv:
        compile_for(int(sys.argv[2]))
    else:
        compare()
