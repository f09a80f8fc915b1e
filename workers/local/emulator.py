"""Google's Pub/Sub emulator as a child process, for the demo, tests and benchmarks."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tasks.db.errors import Problem
from workers.local.stack.child import Child
from workers.local.stack.ports import LOOPBACK, free_port, listens
from workers.local.stack.processes import eventually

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
    with TemporaryDirectory() as folder:
        emulator = Child("pubsub-emulator", Path(folder), command)
        try:
            emulator.launch()
            eventually(lambda: not emulator.running or listens(port), _START_SECONDS)
            if not listens(port):
                raise Problem(f"the Pub/Sub emulator did not start{emulator.log_tail()}")
            yield f"{LOOPBACK}:{port}"
        finally:
            emulator.kill()  # It keeps nothing on disk, so it needs no graceful shutdown.
