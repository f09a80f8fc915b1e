"""Starts the process that hosts the service, and calls its methods over a pipe."""

import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import Any


class ServiceError(AssertionError):
    """Raised by the fixture as soon as something goes wrong. It is an `AssertionError`.

    The cause can be a module that does not load, a rejected event (reported once, even if your app sent it), a failing
    fold, derived table or `messages` function (reported at every wait until it is retried or discarded), a wait for a
    paused projector, or a command with an unexpected exit status.
    """


class Connection:
    def __init__(self) -> None:
        # This package's folder comes first, so that the project's `models` or `tasks` does not hide the service's.
        path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._host: Any = subprocess.Popen(
            [sys.executable, "-P", "-m", "workers.local.testing"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env=os.environ | {"PYTHONPATH": path},
            start_new_session=True,  # So that it can clean up after whatever ends pytest's process group.
        )
        self._lock, self._calls = Lock(), 0
        self.addresses: dict[str, str] = {}

    def start(self, modules: list[str], variables: dict[str, str], folders: list[str]) -> None:
        __tracebackhide__ = True
        self.addresses = self.call("start", modules, variables, [*folders, *map(os.path.abspath, sys.path)])

    def call(self, method: str, *arguments: Any) -> Any:
        __tracebackhide__ = True
        with self._lock:
            self._calls += 1
            try:
                self._host.stdin.write(pickle.dumps((self._calls, method, pickle.dumps(arguments))))
                self._host.stdin.flush()
                number = 0
                while number != self._calls:  # An earlier call may have been interrupted, as by a test's timeout.
                    number, error, result = pickle.load(self._host.stdout)
            except (EOFError, BrokenPipeError):
                self._errors.seek(0)
                error = f"the service has ended with status {self._host.wait()}\n{self._errors.read().decode()}"
        if error:
            raise ServiceError(error)
        return result

    def close(self) -> None:
        """Tell the host to stop. Closing the pipe is not enough, since a process that a test forked may hold it."""
        with suppress(BrokenPipeError), self._errors:
            self._host.communicate(pickle.dumps(None))
