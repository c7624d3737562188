"""Finds out, from another thread, where a rank's main thread is and what it waits for."""

import sys
import threading
import traceback

import torch

from rigd.runtime.unedited import patching
from rigd.runtime.unedited.progress import bars

STACK_FRAMES = 30
STACK_CHARACTERS = 8000


def main_stack() -> str:
    # The frames are let go before any source file is read, since they keep the script's tensors alive.
    places = [
        (frame.f_code.co_filename, line, frame.f_code.co_name, None)
        for frame, line in traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
    ]
    shown = [place for place in places if not patching.is_patch_file(place[0])]
    return "".join(traceback.format_list(shown[:STACK_FRAMES][::-1]))[-STACK_CHARACTERS:]


def signs_of_work() -> object:
    """Returns a value that changes while a script works without training, as during an evaluation."""
    has_cuda = torch.cuda.is_initialized()
    devices = range(torch.cuda.device_count() if has_cuda else 0)
    allocations = [torch.cuda.memory_stats(device).get("allocation.all.allocated") for device in devices]
    return allocations, [(id(bar), bar.n) for bar in bars.open_bars()]
