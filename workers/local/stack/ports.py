"""Find a free port, and keep other callers from picking it too."""

import errno
import random
import socket
from contextlib import suppress

from tasks.db.errors import Problem

LOOPBACK = "127.0.0.1"
# Below the ports that systems give to outgoing connections, one of which could take a server's while it restarts.
PORTS = range(20_000, 32_768)


def free_port(preferred: int = 0, host: str = LOOPBACK) -> int:
    """`preferred` if nothing listens there, and otherwise a port that no running process has reserved."""
    if preferred and _can_listen(host, preferred):
        if preferred in PORTS:
            _reserve(preferred)  # This process may have reserved it already.
        return preferred
    # SystemRandom, because two processes that seed the global generator alike would pick the same ports.
    for port in random.SystemRandom().sample(PORTS, 100):
        if _can_listen(host, port) and _reserve(port):
            return port
    raise Problem(f"found no free port on {host} between {PORTS[0]} and {PORTS[-1]}")


def _can_listen(host: str, port: int) -> bool:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        if error.errno in (errno.EADDRINUSE, errno.EACCES):
            return False
        raise Problem(f"cannot listen on {host!r}: {error.strerror}; check BIND_HOST") from None
    return True


def _reserve(port: int) -> bool:
    """Hold the UDP port of the same number until this process ends. False if it is held already.

    A TCP port looks free while its server starts or restarts. The UDP port is a lock that every process on the machine
    sees, and it leaves the TCP port to the server.
    """
    with socket.socket(type=socket.SOCK_DGRAM) as lock, suppress(OSError):
        lock.bind((LOOPBACK, port))
        lock.detach()
        return True
    return False
