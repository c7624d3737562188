"""Compiles the Triton kernels before they are needed, and checks them against the reference on this card."""

import importlib.util
import math
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import torch

from rigd.runtime.collectives import wire
from rigd.runtime.collectives.members import Members
from rigd.runtime.collectives.nccl import PARTIAL_SUM_BITS
from rigd.runtime.collectives.quantize import QuantizedCodec

DEVICE_TYPES = {"cuda"}  # On the CPU, Triton has only its interpreter, which is for tests.
# The check has an aligned matrix, an exact vector, a matrix with ragged edges and a transposed one.
CHECKED_SHAPES = (64, 128), (77,), (95, 125), (600, 30)
MOST_CHECKED_ERROR = {4: 0.03, 8: 0.0002}  # of the power, after up to three roundings


def build(members: Members, bits: int, dtype: torch.dtype, in_teams: bool) -> str | None:
    """Returns None if the kernels work on every rank, and otherwise the cause with its fix.

    One rank compiles for each machine and model of card. The others then find the result in Triton's cache,
    as later jobs do.
    """
    kinds = members.exchange([members.machines[members.rank], _architecture(members.device)])
    compiles = kinds.index(kinds[members.rank]) == members.rank
    for is_my_turn in (compiles, not compiles):
        own = _try(members.device, bits, dtype, in_teams) if is_my_turn else None
        if problem := members.first_problem(own):
            return problem
    return None


def fused_codec(bits: int, device: torch.device, seed: int) -> QuantizedCodec:
    from rigd.runtime.collectives.kernels import FusedCodec

    return FusedCodec(bits, device, seed)


def find_missing_tool() -> str | None:
    """Looks for what Triton needs at run time. Its own errors for these are long, and name no fix."""
    if not importlib.util.find_spec("triton"):
        return f"Triton is not installed. Install it with `{sys.executable} -m pip install triton`"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler. Install gcc, for example with `sudo apt install gcc`"
    if not Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists():
        package = f"python{sysconfig.get_python_version()}-dev"
        return (
            f"Triton needs Python.h. Install Python's headers, for example with `sudo apt install {package}`"
        )
    return None


def _architecture(device: torch.device) -> object:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else None


def _try(device: torch.device, bits: int, dtype: torch.dtype, in_teams: bool) -> str | None:
    if missing := find_missing_tool():
        return missing
    try:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            _check(fused_codec(bits, device, seed=0), dtype, in_teams)
    except Exception as error:  # Triton has no common base class for its errors.
        last_line = (str(error).strip().splitlines() or [""])[-1][:160]
        return (
            f"Triton failed ({type(error).__name__}: {last_line}). "
            "Use the Triton that torch installs, and a writable TRITON_CACHE_DIR"
        )
    return None


def _check(codec: QuantizedCodec, dtype: torch.dtype, in_teams: bool) -> None:
    """Runs each kernel that the collectives will use, and raises if a result is wrong."""
    generator = torch.Generator().manual_seed(0)
    length = sum(map(math.prod, CHECKED_SHAPES))
    values = torch.randn(1, length, generator=generator, device="cpu").to(codec.device, dtype)
    (chunk,) = codec.chunks(CHECKED_SHAPES, length, 1)
    message = codec.empty(1, chunk.records)
    codec.encode(values, chunk, message, 1)
    messages = [message]
    if in_teams:
        messages.append(message.new_empty(1, chunk.records, wire.record_bytes(PARTIAL_SUM_BITS)))
        codec.reduce(message, messages[-1], codec)
    codec.reduce(messages[-1], message, codec)
    for each in messages:
        fused, reference = torch.empty_like(values), torch.empty_like(values)
        codec.decode(each, chunk, fused)
        QuantizedCodec.decode(codec, each, chunk, reference)
        error = (fused.float() - values).square().sum() / values.float().square().sum()
        if not (torch.equal(fused, reference) and error < MOST_CHECKED_ERROR[codec.bits]):
            raise ArithmeticError("its kernels gave wrong results on this card")
