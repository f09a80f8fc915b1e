"""One test's processes. Each test gets new ones, so nothing that is cached or under way can reach the next.

They are forks of a server that has imported everything and handled no event.
"""

import multiprocessing
import os
import subprocess
import sys
from collections.abc import Sequence
from multiprocessing import forkserver
from multiprocessing.process import BaseProcess
from pathlib import Path

from tasks.db.errors import Problem
from workers.local.stack.child import GUARD

_ROLES = {
    "api": ["serve"],
    "worker": ["celery", "--quiet", "worker", "--without-gossip", "--without-mingle"],
    "beat": ["celery", "--quiet", "beat"],
}
# Each process would import these as it starts. One that does not exist is passed over.
_LAZY_IMPORTS = """
    anyio._backends._asyncio cffi.cparser uvicorn.lifespan.on celery.bin.celery celery.apps.worker celery.apps.beat
    celery.app.amqp celery.backends.redis workers.fleet.beat workers.cli.serve
"""
_PRELOADED = "workers.local.testing.preloaded"


def preload() -> None:
    """It goes on in the background, with this process's present environment and folder."""
    forkserver.set_forkserver_preload([*_LAZY_IMPORTS.split(), __name__, _PRELOADED])
    forkserver.ensure_running()


class Processes:
    """They share a guard's process group, so they end with this process, however that ends."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.log = folder, folder / "log"
        self.log.write_bytes(b"")
        script = GUARD.format(signal="KILL")
        self._guard = subprocess.Popen(["/bin/sh", "-c", script], stdin=subprocess.PIPE, process_group=0)
        self._roles = {name: self._fork(line, folder, self.log, self.log) for name, line in _ROLES.items()}

    def check(self) -> None:
        for name, process in self._roles.items():
            if not process.is_alive():
                raise Problem(f"the service's {name} has ended with status {process.exitcode}\n{self.log.read_text()}")

    def run(self, arguments: Sequence[str], folder: Path, status: int, timeout: float) -> str:
        output, errors = self._folder / "output", self._folder / "errors"
        for path in (output, errors):
            path.write_bytes(b"")
        process = self._fork(arguments, folder, output, errors)
        process.join(timeout)
        if (ended := process.exitcode) != status:
            _kill(process)
            outcome = f"had not ended after {timeout:g} s" if ended is None else f"ended with status {ended}"
            raise Problem(f"`projections {' '.join(arguments)}` {outcome}\n{output.read_text()}{errors.read_text()}")
        return output.read_text() + (errors.read_text() if status else "")

    def kill(self) -> None:
        for process in self._roles.values():
            _kill(process)
        self._guard.communicate()

    def _fork(self, arguments: Sequence[str], folder: Path, *outputs: Path) -> BaseProcess:
        context = multiprocessing.get_context("forkserver")
        (process := context.Process(target=_run, args=[self._guard.pid, arguments, folder, outputs])).start()
        return process


def _kill(process: BaseProcess) -> None:
    process.kill()
    process.join()


def _run(group: int, arguments: Sequence[str], folder: Path, outputs: Sequence[Path]) -> None:
    os.setpgid(0, group)
    os.chdir(folder)
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    assert _PRELOADED in sys.modules, "the fork server has not replaced the reactions' senders"
    if arguments in (_ROLES["worker"], _ROLES["beat"]):
        from workers.celery import app

        app.start(list(arguments[1:]))
    else:
        from workers.cli import main

        main(arguments, prog_name="projections")
