"""A live projector's own process: `python -m workers.http.live_process NAME [POSITION]`, started by the server.

In a thread of the server, a CPU-bound fold would hold the GIL and delay every response.
"""

import os
import signal
import sys
from threading import Thread

import msgspec

from tasks.projection.live_runner import LiveRunner
from workers import bootstrap
from workers.logs import configure_logging

_NICENESS = 10  # On a busy machine, the projectors that write rows take priority.


class StepHeader(msgspec.Struct, array_like=True):
    """One line of JSON on the pipe to the server, followed by `size` bytes that hold the step's updates."""

    position: int | None
    failures: int
    size: int
    erasures: int = 0  # The number of erasures that the updates already reflect.


def main(name: str, position: str | None = None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    Thread(target=_end_with_the_server, daemon=True).start()
    to_server = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # A fold may print.
    service = bootstrap.service()
    configure_logging(service.settings)
    runner = LiveRunner(service, service.registry.live[name], None if position is None else int(position))
    os.nice(_NICENESS)
    for updates in runner.follow():
        data = msgspec.json.encode(updates) if updates else b""
        header = StepHeader(runner.position, runner.failures, len(data), runner.erasures or 0)
        to_server.write(msgspec.json.encode(header) + b"\n" + data)
        to_server.flush()


def _end_with_the_server() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    with bootstrap.exiting_on_problem():
        main(*sys.argv[1:])
