"""Start the service's processes as forks of one that has imported the engine, which saves over a second on each.

That process never imports the team's modules, so each fork reads them afresh.
"""

import os
import runpy
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from multiprocessing import connection, forkserver, get_context, resource_tracker
from pathlib import Path

_PRELOADED = [
    "workers.local.reload.deploying",
    "workers.local.reload.refreshing",
    "workers.cli.serve",
    "workers.http.server",
    "workers.fleet.flower_server",
    "celery.bin.celery",
    "celery.apps.worker",
    "celery.backends.redis",
    "tasks.celery_tasks.commands",
]
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}


def start_server() -> None:
    os.environ["PYTHONSAFEPATH"] = "1"  # The working directory may have a `models` or a `tasks` of the team's.
    forkserver.set_forkserver_preload(_PRELOADED)
    resource_tracker.ensure_running()  # First, because starting it unblocks the signals.
    # It inherits the mask, so a signal to the whole group leaves it to report its children's ends. It ends with us.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    forkserver.ensure_running()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class Forked:
    """What a `Child` needs of `subprocess.Popen`, for a command of the form `python -m MODULE ...`."""

    def __init__(
        self,
        command: Sequence[str],
        *,
        stdout: object,
        process_group: int,
        cwd: Path,
        env: Mapping[str, str],
        **_: object,
    ) -> None:
        reader, writer = connection.Pipe(duplex=False)
        with reader, writer:
            output = writer if stdout == subprocess.PIPE else None
            self._process = get_context("forkserver").Process(
                target=_run, args=(command[2:], process_group, cwd, dict(env), output)
            )
            self._process.start()
            self.stdout = output and os.fdopen(os.dup(reader.fileno()), "rb")
        assert self._process.pid
        self.pid = self._process.pid

    def poll(self) -> int | None:
        return self._process.exitcode

    def wait(self) -> None:
        self._process.join()

    def send_signal(self, number: int) -> None:
        os.kill(self.pid, number)


def _run(
    arguments: Sequence[str], group: int, folder: Path, variables: dict[str, str], output: connection.Connection | None
) -> None:
    os.setpgid(0, group)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    os.chdir(folder)
    os.environ.clear()
    # Bytecode counts as fresh if its source has the same size and was saved in the same second.
    os.environ.update(variables, PYTHONDONTWRITEBYTECODE="1")
    sys.dont_write_bytecode = True
    sys.path += [path for path in variables.get("PYTHONPATH", "").split(os.pathsep) if path and path not in sys.path]
    if output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    sys.argv = list(arguments)
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
