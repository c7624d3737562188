"""Puts a test script's ranks on the CPU over gloo or, with RIGD_TEST_DEVICE=cuda, on real cards over NCCL."""

import os

import torch
import torch.distributed as dist

DEVICE = os.environ.get("RIGD_TEST_DEVICE", "cpu")


def join(store, rank, size):
    if DEVICE == "cuda":
        cards = torch.cuda.device_count()
        if size > cards:  # NCCL lets ranks share a card only if it takes them for different hosts.
            os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")
        os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "100"  # A rank that is left alone waits a minute.
        torch.cuda.set_device(rank % cards)
        torch.set_default_device(DEVICE)
        torch.backends.cudnn.deterministic = True
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo", store, rank=rank, world_size=size)


def leave():
    if DEVICE == "cuda":
        dist.barrier(device_ids=[torch.cuda.current_device()])
        # NCCL's sockets may still hold what the other ranks wait for, so none leaves before all are through.
        torch.cuda.synchronize()
        store = dist.distributed_c10d._get_default_store()
        store.set(f"through{dist.get_rank()}", "")
        store.wait([f"through{rank}" for rank in range(dist.get_world_size())])
        dist.destroy_process_group()
    else:
        dist.barrier()
