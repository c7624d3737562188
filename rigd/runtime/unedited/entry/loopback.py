"""Keeps a job's rendezvous off the network. Whatever address it is given, torch's store listens on all."""

import os
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch.torch_version import TorchVersion

from rigd.runtime import jobfiles
from rigd.runtime.unedited.patching import patch


def store_options() -> dict[str, bool]:
    """Returns the options for a store that takes a listening socket. Before torch 2.8, libuv's cannot."""
    return {"use_libuv": False} if TorchVersion(torch.__version__) < "2.8" else {}


def attach(_brief: jobfiles.Brief) -> None:
    own_port = os.environ.get(jobfiles.LOOPBACK_VARIABLE)
    if not (own_port and dist.is_available()):
        return

    def create_on_loopback(create: Callable[..., None], store: Any, *args: Any, **kwargs: Any) -> None:
        given = dict(zip(("host_name", "port", "world_size", "is_master"), args, strict=False)) | kwargs
        # A script that chose another address or port may mean it to be reached.
        own = given.get("host_name") in ("127.0.0.1", "localhost") and str(given.get("port")) == own_port
        if own and given.get("is_master") and len(args) < 8 and kwargs.get("master_listen_fd") is None:
            with suppress(OSError):  # An earlier store of this process has the port, and torch shares that.
                kwargs["master_listen_fd"] = socket.create_server(("127.0.0.1", int(own_port))).detach()
                kwargs |= store_options()
        create(store, *args, **kwargs)

    patch(getattr(dist, "TCPStore"), "__init__", create_on_loopback)  # noqa: B009 (the stubs lack it)
