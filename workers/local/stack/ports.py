"""Find a free port, and keep other callers from picking it too."""

import errno
import random
import socket

from tasks.db.errors import Problem

LOOPBACK = "127.0.0.1"
# Below the ports that systems give to outgoing connections, one of which could take a server's while it restarts.
PORTS = range(20_000, 32_768)


def free_port(preferred: int = 0, host: str = LOOPBACK) -> int:
    """`preferred` if nothing listens there, and otherwise a port that no running process has reserved."""
    if preferred and _can_listen(host, preferred):
        if preferred in PORTS:
            _reserve(preferred, host)  # If that fails, the holder is most likely the process that picked it before.
        return preferred
    # SystemRandom, because two processes that seed the global generator alike would pick the same ports.
    for port in random.SystemRandom().sample(PORTS, 100):
        if _reserve(port, host):
            return port
    raise Problem(f"found no free port on {host} between {PORTS[0]} and {PORTS[-1]}")


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


def listen(host: str, port: int) -> socket.socket:
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def _can_listen(host: str, port: int) -> bool:
    try:
        listen(host, port).close()
    except OSError as error:
        if error.errno in (errno.EADDRINUSE, errno.EACCES):
            return False
        raise Problem(f"cannot listen on {host!r}: {error.strerror}; check BIND_HOST") from None
    return True


def _reserve(port: int, host: str) -> bool:
    """If the port is free, hold the UDP port of the same number until this process ends.

    A TCP port looks free while its server starts or restarts. The UDP port is a lock that other processes see, and it
    leaves the TCP port to the server. The lock comes first, because the check itself listens for a moment.
    """
    with socket.socket(type=socket.SOCK_DGRAM) as lock:
        try:
            lock.bind((LOOPBACK, port))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return False
            raise Problem(f"cannot reserve UDP port {port} on {LOOPBACK}: {error.strerror}") from None
        if is_free := _can_listen(host, port):
            lock.detach()  # Leaves the descriptor open.
        return is_free
