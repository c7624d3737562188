"""A short cut for a bare `rigctl jobs`, whose time would otherwise go into importing json and argparse."""

import _socket
import sys

from rigd.base import paths

LATEST_ENDED = 20
TIMEOUT_S = 60


def jobs() -> bool:
    """Prints the table. Returns False if anything is amiss, which the verb itself then meets and explains."""
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        connection.settimeout(TIMEOUT_S)
        connection.connect(paths.find_socket())
        connection.sendall(b"GET /v1/jobs/table?ended=%d HTTP/1.0\r\n\r\n" % LATEST_ENDED)
        head, _, table = b"".join(iter(lambda: connection.recv(2**18), b"")).partition(b"\r\n\r\n")
    except OSError:
        return False
    finally:
        connection.close()
    if whole := head[9:12] == b"200" and b"Content-Length: %d\r" % len(table) in head + b"\r":
        sys.stdout.write(table.decode())
    return whole
