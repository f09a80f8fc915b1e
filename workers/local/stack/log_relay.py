"""Off a terminal the log is one JSON object per line, whatever a child prints: a banner, an error, a traceback."""

import logging
import sys
from contextlib import suppress
from threading import Thread
from typing import IO


def relay(name: str, output: IO[bytes]) -> Thread:
    """The thread ends once every process that can write to `output` has."""
    thread = Thread(target=_copy, args=[output, logging.getLogger(name)], name=f"{name} output", daemon=True)
    thread.start()
    return thread


def _copy(output: IO[bytes], logger: logging.Logger) -> None:
    with output:
        for line in (line.decode(errors="replace").rstrip() for line in output):
            if line.startswith('{"') and line.endswith("}"):
                with suppress(OSError):  # A log that nobody reads any more must not block the child.
                    sys.stderr.write(f"{line}\n")
            elif line:
                logger.log(logging.ERROR if line.startswith("Error:") else logging.WARNING, "%s", line)
