"""Google's Pub/Sub emulator as a child process, for the demo, tests and benchmarks."""

import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from tasks.errors import Problem
from workers.stack.ports import LOOPBACK, free_port
from workers.stack.processes import eventually

_JAR_IN_SDK = "platform/pubsub-emulator/lib/cloud-pubsub-emulator-*-all.jar"
_START_SECONDS = 60


def find_emulator() -> Path | None:
    """The emulator's jar, if it and Java are installed. `gcloud` only shows where the SDK is; it is never run."""
    gcloud = shutil.which("gcloud")
    if gcloud is None or shutil.which("java") is None:
        return None
    return max(Path(gcloud).resolve().parent.parent.glob(_JAR_IN_SDK), default=None)


@contextmanager
def run_emulator() -> Iterator[str]:
    """Run an empty emulator on a free loopback port, and give the value for PUBSUB_EMULATOR_HOST."""
    jar = find_emulator()
    if jar is None:
        raise Problem("the Pub/Sub emulator is not installed; it needs Java and the Cloud SDK's pubsub-emulator")
    port = free_port()
    command = ["java", "-XX:-UsePerfData", "-jar", str(jar), f"--host={LOOPBACK}", f"--port={port}"]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process,
    ):
        try:
            _wait_until_listening(process, port, log)
            yield f"{LOOPBACK}:{port}"
        finally:
            process.kill()  # It keeps nothing on disk, so there is nothing to shut down gently.


def _wait_until_listening(process: subprocess.Popen[bytes], port: int, log: IO[bytes]) -> None:
    eventually(lambda: process.poll() is not None or _listens(port), _START_SECONDS)
    if not _listens(port):
        log.seek(0)
        raise Problem(f"the Pub/Sub emulator did not start: {log.read()[-1000:].decode(errors='replace').strip()}")


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0
