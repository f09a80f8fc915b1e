"""The processes of one test. Each test gets new processes, so no cache or unfinished work reaches the next."""

import os
import signal
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryFile

from tasks.db.errors import Problem
from tasks.runtime.service import Service
from workers.local.stack.child import Child
from workers.local.stack.commands import PROJECTIONS, commands
from workers.local.stack.forking import Forked
from workers.local.stack.ports import listens
from workers.local.stack.processes import eventually
from workers.settings import Settings

_ROLES = ("worker", "api", "beat")


class Processes:
    def __init__(self, service: Service, folder: Path) -> None:
        self._service, lines = service, commands(service.settings_as(Settings))
        self._children = [Child(name, folder, lines[name], os.environ) for name in _ROLES]
        self._logs = [child.log for child in self._children if child.log]

    def launch(self) -> None:
        for log in self._logs:
            log.write_bytes(b"")
        for child in self._children:
            child.popen = Forked
            child.launch()

    def starting(self) -> str | None:
        self.check()
        queues, heartbeats = set(self._service.registry.queues), self._service.heartbeats
        is_up = listens(self._service.settings.metrics_port) and heartbeats.served(queues) == queues
        return None if is_up and heartbeats.beat_runs() else "the service had not started"

    def check(self) -> None:
        for child in self._children:
            if not child.running:
                raise Problem(child.exit_report())

    def log(self) -> str:
        return "".join(log.read_text(errors="replace") for log in self._logs)

    def run(self, arguments: Sequence[str], folder: Path, status: int, timeout: float) -> str:
        """Run a command in the worker's process group, so that it also ends with the test."""
        group, line = os.getpgid(self._children[0].pid), [*PROJECTIONS, *arguments]
        with TemporaryFile("w+") as output, TemporaryFile("w+") as errors:
            command = Forked(line, stdout=output, stderr=errors, process_group=group, cwd=folder, env=os.environ)
            eventually(lambda: command.poll() is not None, timeout)
            output.seek(0)
            errors.seek(0)
            if (ended := command.poll()) != status:
                outcome = f"had not ended after {timeout:g} s" if ended is None else f"ended with status {ended}"
                raise Problem(f"`projections {' '.join(arguments)}` {outcome}\n{output.read()}{errors.read()}")
            return output.read() + (errors.read() if status else "")

    def kill(self) -> None:
        for child in self._children:  # All at once, which is quicker.
            child.signal_group(signal.SIGKILL)
        for child in self._children:
            child.kill()
