"""Free ports on loopback."""

import random
import socket

from tasks.errors import Problem

LOOPBACK = "127.0.0.1"
# Below the ports that systems give to outgoing connections, one of which could take a server's while it restarts.
PORTS = range(20_000, 32_768)


def free_port(preferred: int = 0) -> int:
    # Not the shared generator: two processes that seed it alike would choose alike.
    for port in filter(None, [preferred, *random.SystemRandom().sample(PORTS, 100)]):
        try:
            socket.create_server((LOOPBACK, port)).close()
        except OSError:
            continue
        return port
    raise Problem(f"found no free port on {LOOPBACK} between {PORTS[0]} and {PORTS[-1]}")
