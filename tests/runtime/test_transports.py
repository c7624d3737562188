"""Both transports at every number of ranks, with a thread for each rank, and the host buffer's memory."""

import ctypes
import os
import queue
import random
import signal
import stat
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from rigd.runtime.collectives import hostbuffer, nccl, wire
from rigd.runtime.collectives.streams import THREADS
from rigd.sim.copyengine import copy_rows
from support.harness import environment, eventually

PATIENCE_S = 20
HOLD_BUFFER = """
import math, os, sys, time, torch, torch.distributed as dist
from rigd.runtime import collectives
from rigd.runtime.collectives import copyengine
from rigd.runtime.collectives.hostbuffer import Unavailable
from rigd.sim import copyengine as simulated

rank, how = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
if how != "plain CPU":
    simulated.attach(math.inf)
    engine = copyengine.ENGINES["cpu"](None)
if how == "cannot pin" and rank:
    engine.pin = lambda *_: os.read(-1, 1)
if how == "loses copies" and rank:
    engine.upload = lambda *_: None
try:
    collectives.get_communicator(None, torch.device("cpu")).open_host_buffer()
    said = "open"
except Unavailable as why:
    said = str(why)
print(said, collectives.all_reduce(torch.tensor([1.0 + 2 * rank])).wait().item(), sep="; ", flush=True)
time.sleep(100)
"""


def on_ranks(size, work):
    groups = [SimpleNamespace(size=lambda: size, rank=lambda rank=rank: rank) for rank in range(size)]
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(work, groups))


class Peers:
    """Stands in for torch.distributed's sends and receives, with a queue for each pair of ranks."""

    isend, irecv = "send", "receive"

    def __init__(self):
        self.channels = {}

    def get_process_group_ranks(self, group):
        return list(range(group.size()))

    def P2POp(self, *fields):
        return fields

    def batch_isend_irecv(self, operations):
        for operation, tensor, peer, group in operations:
            if operation == "send":
                self.channels.setdefault((group.rank(), peer), queue.Queue()).put(tensor.clone())
        for operation, tensor, peer, group in operations:
            if operation == "receive":
                sent = self.channels.setdefault((peer, group.rank()), queue.Queue()).get(timeout=PATIENCE_S)
                tensor.view(-1).copy_(sent.view(-1))
        return []


class Adding:
    """A codec whose records hold a mask of the ranks that have been added, and the number of their row."""

    def reduce(self, messages, out, _encoder=None):
        masks, rows = messages.view(torch.int64)[..., :2].unbind(-1)
        assert (rows == rows[0]).all()
        out.view(torch.int64).flatten(0, 1)[:, :2] = torch.stack([masks.sum(0), rows[0]], 1)


@pytest.mark.parametrize(
    "machines",
    [*("a" * size for size in range(9, 33)), "aaaabbbb", "a" * 13 + "b" * 13, "a" + "b" * 8 + "ccc"],
)
def test_teams_give_each_rank_the_sum_of_its_row_over_few_pairs_of_ranks(monkeypatch, machines):
    size, teams = len(machines), nccl.form_teams(machines)
    monkeypatch.setattr(nccl, "dist", peers := Peers())

    def scatter(group):
        message = torch.zeros(size, 2, wire.record_bytes(4), dtype=torch.uint8)
        message.view(torch.int64)[..., 0] = 1 << group.rank()
        message.view(torch.int64)[..., 1] = torch.arange(size)[:, None]
        parts = nccl.GroupTransport(group, teams).scatter(message, Adding())
        Adding().reduce(parts, message[:1])
        return message[0].view(torch.int64)[:, :2].tolist()

    assert on_ranks(size, scatter) == [[[2**size - 1, rank]] * 2 for rank in range(size)]
    assert len(peers.channels) <= min(10 * size, size * (size - 1) * 0.7)
    assert all(len({machines[rank] for rank in team}) == 1 for team in teams)


@pytest.mark.parametrize("machines", ["aa", "a" * 8, "ab", "aabb", "abcdefghijkl"])
def test_few_ranks_and_small_rigs_send_all_to_all(machines):
    assert nccl.form_teams(machines) == [range(len(machines))]


class UnevenEngine:
    """Its copies take random times, so that ranks run ahead of each other."""

    def __init__(self, seed):
        self._draw = random.Random(seed)

    def upload(self, host, card, size_bytes):
        ctypes.memmove(host, card, size_bytes)

    def download(self, *copy):
        time.sleep(self._draw.choice((0, 0, 0, 0.002)))
        copy_rows(*copy)


@pytest.mark.parametrize("size", range(2, 33))
def test_no_order_of_exchanges_overwrites_what_a_slow_rank_has_yet_to_read(monkeypatch, size):
    barrier, most_records = threading.Barrier(size, timeout=PATIENCE_S), 4
    monkeypatch.setattr(hostbuffer, "dist", SimpleNamespace(all_reduce=lambda *_, **__: barrier.wait()))
    memory = torch.zeros(size + 1, size, most_records, 1, dtype=torch.int64)
    area = range(memory.data_ptr(), memory.data_ptr() + memory.nbytes)

    def exchange(group):
        rank, draw, ranks = group.rank(), random.Random(size), torch.arange(size)[:, None, None]
        transport, wrong = hostbuffer.HostTransport(UnevenEngine(rank), area, group, memory.device), 0
        for number in range(12):
            message = (number * 10_000 + rank * 100 + ranks).repeat(1, draw.choice((1, most_records)), 1)
            if draw.random() < 0.6:
                received, expected = transport.scatter(message, None), ranks * 100 + rank
            else:
                transport.all_gather(received := message)
                expected = ranks * 101
            wrong += not (received == number * 10_000 + expected).all()
        return wrong

    assert on_ranks(size, exchange) == [0] * size


@pytest.fixture
def holders(tmp_path):
    """Starts two ranks that try to open the buffer, and returns them with the line that each has printed."""
    started = []

    def start(how):
        for rank in "01":
            command = sys.executable, "-c", HOLD_BUFFER, rank, how
            started.append(subprocess.Popen(command, cwd=tmp_path, env=environment(), stdout=subprocess.PIPE))
        return started, {process.stdout.readline().decode().strip() for process in started}

    yield start
    for process in started:
        process.kill()
        process.communicate()


def buffers_of(pid):
    return [each for each in Path(f"/proc/{pid}/fd").iterdir() if "memfd:rigd-" in os.readlink(each)]


def is_mapped_anywhere(name):
    maps = (process.info["memory_maps"] or () for process in psutil.process_iter(["memory_maps"]))
    return any(name in each.path for own in maps for each in own)


def test_the_buffer_is_private_bounded_and_gone_after_kill_9(holders):
    ranks, said = holders("works")
    (descriptor,) = buffers_of(ranks[0].pid)
    status, name = descriptor.stat(), os.readlink(descriptor).split()[0]
    assert said == {"open; 2.0"} and is_mapped_anywhere(name)
    assert (stat.S_IMODE(status.st_mode), status.st_nlink, status.st_size) == (
        0o600,
        0,
        THREADS * 3 * 72 * 2**10,
    )
    for process in ranks:
        process.send_signal(signal.SIGKILL)
    eventually(lambda: not is_mapped_anywhere(name))


@pytest.mark.parametrize(
    ("how", "why"),
    [
        ("plain CPU", "the ranks are not on cards"),
        ("cannot pin", "it could not be set up ([Errno 9] Bad file descriptor)"),
        ("loses copies", "its sums differed from NCCL's"),
    ],
)
def test_after_a_failure_on_one_rank_all_keep_to_the_process_group(holders, how, why):
    ranks, said = holders(how)
    assert said == {f"{why}; 2.0"} and not any(buffers_of(process.pid) for process in ranks)
