"""Google's Pub/Sub emulator as a child process, for the demo, tests and benchmarks."""

import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from tasks.errors import Problem

_JAR_IN_SDK = "platform/pubsub-emulator/lib/cloud-pubsub-emulator-*-all.jar"
_LOOPBACK = "127.0.0.1"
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
    with socket.create_server((_LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    command = ["java", "-XX:-UsePerfData", "-jar", str(jar), f"--host={_LOOPBACK}", f"--port={port}"]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process,
    ):
        try:
            _wait_until_listening(process, port, log)
            yield f"{_LOOPBACK}:{port}"
        finally:
            process.kill()  # It keeps nothing on disk, so there is nothing to shut down gently.


def _wait_until_listening(process: subprocess.Popen[bytes], port: int, log: IO[bytes]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex((_LOOPBACK, port)) == 0:
                return
        time.sleep(0.05)
    log.seek(0)
    raise Problem(f"the Pub/Sub emulator did not start: {log.read()[-1000:].decode(errors='replace').strip()}")
