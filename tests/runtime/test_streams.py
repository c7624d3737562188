"""The threads that run the chunks of collectives on the CPU."""

import gc

import pytest
import torch

from rigd.runtime.collectives import streams


@pytest.fixture
def threads(monkeypatch):
    monkeypatch.setattr(streams.dist, "get_process_group_ranks", lambda _: [0])
    monkeypatch.setattr(streams.dist, "new_group", lambda *_, **__: None)
    return streams.Threads(None)


def count_futures():
    gc.collect()
    return sum(type(each) is torch.futures.Future for each in gc.get_objects())


def test_a_finished_chunk_leaves_nothing_in_memory(threads):
    before = count_futures()
    for _ in range(50):
        threads.run([lambda: lambda _: None] * 4, torch.zeros(1)).wait()
    assert count_futures() - before < 20


def test_a_chunks_error_reaches_the_caller(threads):
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        threads.run([lambda: lambda _: 1 / 0], torch.zeros(1)).wait()
