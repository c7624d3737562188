"""Lets a script that hard-codes cuda and nccl run on the CPU and gloo."""

import re
import sys
import sysconfig
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from rigd.runtime.unedited.patching import patch
from rigd.sim.hardware import Board

_LIBRARIES = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), torch.__path__[0])
_NOTHING_TO_DO = (
    "synchronize",
    "reset_peak_memory_stats",
    "set_rng_state",
    "set_per_process_memory_fraction",
)
_NO_BYTES = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")


def _on_cpu(device: Any) -> Any:
    return "cpu" if type(device) is int or str(device).startswith("cuda") else device


class _Mode(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("cuda", "pin_memory"):
            return args[0]
        if kwargs and "device" in kwargs:
            kwargs = {**kwargs, "device": _on_cpu(kwargs["device"])}
        if name in ("to", "_parse_to"):
            args = [each if isinstance(each, torch.Tensor) else _on_cpu(each) for each in args]
        return function(*args, **(kwargs or {}))


class _Event:
    def __init__(self, *_: Any, **__: Any) -> None:
        self._at = 0.0

    def record(self, *_: Any) -> None:
        self._at = time.perf_counter()

    def synchronize(self, *_: Any) -> None:
        pass

    wait = synchronize

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "_Event") -> float:
        return (end._at - self._at) * 1000


def attach(boards: list[Board], own: int) -> None:
    """Prepares to map CUDA calls to the CPU.

    Mapping every call slows a small model, so it starts at the first sign that the script needs it.
    """
    mapping = False

    def begin() -> None:
        nonlocal mapping
        if not mapping:
            mapping = True
            _Mode().__enter__()  # type: ignore[no-untyped-call]
            _stand_in(boards, own)

    def with_gloo(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if any("nccl" in str(each).lower() for each in (*args, kwargs.get("backend"))):
            begin()
        args = tuple("gloo" if isinstance(each, str) and "nccl" in each.lower() else each for each in args)
        kwargs |= {"backend": "gloo"} if "nccl" in str(kwargs.get("backend")).lower() else {}
        return call(*args, **{key: value for key, value in kwargs.items() if key != "device_id"})

    for name in ("init_process_group", "new_group"):
        patch(dist, name, with_gloo, dist.distributed_c10d)
    patch(torch.cuda, "set_device", lambda *_, **__: begin())
    source = ""
    with (
        suppress(OSError, AttributeError),
        open(sys.modules["__main__"].__file__ or "", errors="replace") as file,
    ):
        source = file.read()
    falls_back = re.search(r"""["']cpu["']|rigd\.train""", source) and "assert torch.cuda" not in source
    if re.search(r"""["']cuda|\.cuda\(""", source) and not falls_back:
        begin()
        torch.cuda.is_available = _for_script(lambda: True, torch.cuda.is_available)


def _for_script(answer: Callable[..., Any], original: Callable[..., Any]) -> Any:
    """Returns a function that gives `answer` to the script and `original` to libraries.

    torch itself, and other libraries, have to go on knowing that there is no card.
    """

    def either(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1)
        from_library = caller.f_code.co_filename.startswith(_LIBRARIES) or caller.f_globals[
            "__name__"
        ].startswith("rigd.")
        return (original if from_library else answer)(*args, **kwargs)

    return either


def _stand_in(boards: list[Board], own: int) -> None:
    board = boards[own]
    properties = SimpleNamespace(name=board.model, total_memory=board.memory_mib * 2**20, major=8, minor=6)
    answers: dict[str, object] = {
        "device_count": len(boards),
        "current_device": own,
        "get_device_name": board.model,
        "get_device_properties": properties,
        "get_device_capability": (8, 6),
        "is_bf16_supported": True,
        "device": nullcontext(),
        **dict.fromkeys(_NOTHING_TO_DO),
        **dict.fromkeys(_NO_BYTES, 0),
    }
    for name, answer in answers.items():
        if not isinstance(original := getattr(torch.cuda, name), type):
            setattr(torch.cuda, name, _for_script(lambda *_, answer=answer, **__: answer, original))
    # torch 2.4's compiler insists on this base.
    bases = [base for base in torch.cuda.Event.__bases__ if base.__module__ == "torch._streambase"]
    torch.cuda.Event = type("Event", (_Event, *bases), {})  # type: ignore[misc, assignment]

    def without(*names: str) -> Callable[..., Any]:
        return lambda call, *args, **kwargs: call(
            *args, **{k: v for k, v in kwargs.items() if k not in names}
        )

    def new_model(init: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
        args = (*args[:1], *[None] * len(args[1:3]), *args[3:])
        without("device_ids", "output_device")(init, model, *args, **kwargs)

    def load(
        call: Callable[..., Any], file: Any, _map_location: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        return without("map_location")(call, file, "cpu", *args, **kwargs)

    patch(DistributedDataParallel, "__init__", new_model)
    patch(dist, "barrier", without("device_ids"))
    patch(torch, "load", load)
    patch(torch, "set_default_device", lambda call, device: call(_on_cpu(device)))
