"""Find a free port."""

import errno
import random
import socket

from tasks.db.errors import Problem

LOOPBACK = "127.0.0.1"
# Below the ports that systems give to outgoing connections, one of which could take a server's while it restarts.
PORTS = range(20_000, 32_768)


def free_port(preferred: int = 0, host: str = LOOPBACK) -> int:
    # SystemRandom, because two processes that seed the global generator alike would pick the same ports.
    for port in filter(None, [preferred, *random.SystemRandom().sample(PORTS, 100)]):
        try:
            socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
        except OSError as error:
            if error.errno in (errno.EADDRINUSE, errno.EACCES):
                continue
            raise Problem(f"cannot listen on {host!r}: {error.strerror}; check BIND_HOST") from None
        return port
    raise Problem(f"found no free port on {host} between {PORTS[0]} and {PORTS[-1]}")
