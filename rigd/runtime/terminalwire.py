"""What rigctl sends to the supervisor of an interactive job. In the other direction there is only output.

With its first frame rigctl passes a file in memory. The supervisor leaves there what the socket has no room
for when the job ends.
"""

import array
import json
import socket
import struct
from collections.abc import Iterator
from io import BufferedIOBase
from typing import Any, TypedDict

HELLO, INPUT, END_OF_INPUT, SIZE = b"h", b"d", b"e", b"w"
_HEAD = struct.Struct("!cI")


class Hello(TypedDict):
    modes: list[Any] | None  # The terminal's settings as termios has them, or None for a pipe.
    size: list[int]  # Its rows and columns.


def frame(kind: bytes, content: bytes = b"") -> bytes:
    return _HEAD.pack(kind, len(content)) + content


def json_frame(kind: bytes, value: object) -> bytes:
    return frame(kind, json.dumps(value, default=ord).encode())  # termios has its keys as single bytes.


def peek_descriptors(peer: socket.socket) -> list[int]:
    found = array.array("i")
    flags = socket.MSG_PEEK | socket.MSG_CMSG_CLOEXEC
    for _, _, content in peer.recvmsg(1, socket.CMSG_LEN(found.itemsize), flags)[1]:
        found.frombytes(content)
    return list(found)


def frames(stream: BufferedIOBase) -> Iterator[tuple[bytes, bytes]]:
    while len(head := stream.read(_HEAD.size)) == _HEAD.size:
        kind, length = _HEAD.unpack(head)
        yield kind, stream.read(length)
