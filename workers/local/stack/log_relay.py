"""Keep the stack's log one JSON object per line, even when a child prints a banner, an error or a traceback."""

import logging
import sys
from contextlib import suppress
from typing import IO


def copy_to_log(name: str, output: IO[bytes]) -> None:
    """Returns once every process that can write to `output` has ended."""
    with output:
        for line in (line.decode(errors="replace").rstrip() for line in output):
            if line.startswith('{"') and line.endswith("}"):
                with suppress(OSError):  # A log that nobody reads any more must not block the child.
                    sys.stderr.write(f"{line}\n")
            elif line:
                logging.getLogger(name).log(logging.ERROR if line.startswith("Error:") else logging.WARNING, "%s", line)
