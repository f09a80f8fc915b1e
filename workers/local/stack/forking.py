"""Starts the service's processes from a fork server that has imported the engine, which saves a second on each."""

import os
import runpy
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from multiprocessing import connection, forkserver, get_context, resource_tracker
from pathlib import Path
from typing import Any

# Modules that the processes import as they start. The fork server skips any that does not exist.
_PRELOADED = """
    workers.cli.serve workers.http.server workers.fleet.beat tasks.celery_tasks.commands celery.bin.celery
    celery.apps.worker celery.apps.beat celery.app.amqp celery.backends.redis anyio._backends._asyncio cffi.cparser
"""
_SEARCH_PATH = sys.path.copy()  # The fork server's path. `multiprocessing` would give a fork the caller's path.
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}


def start_server(*modules: str) -> None:
    """Start the fork server with this process's environment and folder. It also preloads `modules`."""
    os.environ["PYTHONSAFEPATH"] = "1"  # The working directory may have a `models` or a `tasks` of the user's.
    forkserver.set_forkserver_preload([__name__, *_PRELOADED.split(), *modules])
    resource_tracker.ensure_running()  # First, because starting it unblocks the signals.
    # The server inherits this mask, so it survives a signal to the whole group and can report its children's exits.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    forkserver.ensure_running()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class Forked:
    """The part of `subprocess.Popen` that a `Child` uses, for a command of the form `python -m MODULE ...`."""

    def __init__(
        self,
        command: Sequence[str],
        *,
        stdin: int = subprocess.DEVNULL,
        stdout: Any,
        stderr: Any,
        process_group: int,
        cwd: Path,
        env: Mapping[str, str],
    ) -> None:
        reader, writer = connection.Pipe(duplex=False)
        with reader, writer:
            is_piped = stdout == subprocess.PIPE
            output = writer if is_piped else stdout and _sendable(stdout.fileno())
            errors = output if stderr == subprocess.STDOUT else stderr and _sendable(stderr.fileno())
            source = None if stdin == subprocess.DEVNULL else _sendable(stdin)
            self._process = get_context("forkserver").Process(
                target=_run, args=(command[2:], process_group, cwd, dict(env), (source, output, errors))
            )
            self._process.start()
            self.stdout = os.fdopen(os.dup(reader.fileno()), "rb") if is_piped else None
        assert self._process.pid
        self.pid = self._process.pid

    def poll(self) -> int | None:
        return self._process.exitcode

    def wait(self) -> None:
        self._process.join()

    def send_signal(self, number: int) -> None:
        os.kill(self.pid, number)


def _sendable(descriptor: int) -> connection.Connection:
    return connection.Connection(os.dup(descriptor), readable=False)


def _run(arguments: Sequence[str], group: int, folder: Path, variables: dict[str, str], streams: Sequence[Any]) -> None:
    os.setpgid(0, group)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    os.chdir(folder)
    os.environ.clear()
    # Write no bytecode: Python would take it for current after an edit of the same size within the same second.
    os.environ.update(variables, PYTHONDONTWRITEBYTECODE="1")
    sys.dont_write_bytecode = True
    sys.path[:] = dict.fromkeys([*filter(None, variables.get("PYTHONPATH", "").split(os.pathsep)), *_SEARCH_PATH])
    for descriptor, stream in enumerate(streams):
        if stream:
            os.dup2(stream.fileno(), descriptor)
    sys.argv = list(arguments)
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
