"""A child process that can be restarted, and that never outlives its parent."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from threading import RLock, Thread
from typing import IO, Any

import psutil

from tasks.db.errors import Problem
from workers.local.stack.log_relay import copy_to_log
from workers.local.stack.processes import eventually, find, identify, kill_tree

START_SECONDS = 300  # PostgreSQL's crash recovery may have much WAL to replay.
STOP_SECONDS = 15

# The guard leads the child's process group and reads a pipe that only the parent holds. However the parent ends, the
# pipe closes and the guard signals its own group. The group also keeps a terminal's Ctrl-C away from the child.
GUARD = "trap '' HUP INT QUIT TERM; read _; kill -s {signal} 0; kill -s CONT 0"


class Child:
    """Runs `command` in `folder`. If `quiet`, its output goes to `NAME.log` there, and otherwise to the parent's."""

    stop_signal = signal.SIGTERM
    orphan_signal = signal.SIGKILL

    def __init__(
        self,
        name: str,
        folder: Path,
        command: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
        *,
        quiet: bool = True,
    ) -> None:
        self.name = name
        self.folder = folder.absolute()
        self.command = command
        self.environment = environment
        self.log = self.folder / f"{name}.log" if quiet else None
        self.popen: Callable[..., Any] = subprocess.Popen
        self._record = self.folder / f"{name}.process"
        self._process: subprocess.Popen[bytes] | None = None
        self._guard: subprocess.Popen[bytes] | None = None
        self._relay: Thread | None = None
        self._asked_to_stop = False
        self.lock = RLock()  # While one thread holds it, no other starts or stops the child.

    @property
    def pid(self) -> int:
        """The pid of the latest run."""
        if self._process is None:
            raise Problem(f"{self.name} has not been started")
        return self._process.pid

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @property
    def status(self) -> int | None:
        """The exit status of the latest run."""
        return self._process.poll() if self._process else None

    def ready(self) -> bool:
        return self.running

    def start(self) -> None:
        try:
            self.launch()
            self.wait_until_ready()
        except BaseException:
            self.stop()
            raise

    def launch(self) -> None:
        """Start it unless it runs, without waiting for it to be ready."""
        with self.lock:
            if self.running:
                return
            self.kill()
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.kill_orphan()
            self._asked_to_stop = False
            self._launch()

    def wait_until_ready(self) -> None:
        if not eventually(lambda: not self.running or self.ready(), START_SECONDS):
            raise Problem(f"{self.name} was not ready after {START_SECONDS} s{self.log_tail()}")
        if not self.running:
            raise Problem(self.exit_report())

    def ask_to_stop(self) -> None:
        """Send the stop signal, once per run: a second one makes some programs abandon their work."""
        with self.lock:
            if self._process and self.running and not self._asked_to_stop:
                self._asked_to_stop = True
                self._process.send_signal(self.stop_signal)
                self.signal_group(signal.SIGCONT)

    def stop(self, timeout: float = STOP_SECONDS) -> None:
        try:
            self.ask_to_stop()
            eventually(lambda: not self.running, timeout)
        finally:
            self.kill()

    def kill(self) -> None:
        """Send SIGKILL to the child and its descendants. If it is already dead, clean up what it left behind."""
        with self.lock:
            if self._guard is None:
                return
            if self._process and self.running:
                with suppress(psutil.NoSuchProcess):
                    kill_tree(psutil.Process(self.pid))
                self._process.wait()
            self.signal_group(signal.SIGKILL)
            self._guard.communicate()
            self._guard = None
            if self._relay:
                self._relay.join(timeout=1)  # So that its last lines reach the log.
            self._record.unlink(missing_ok=True)

    def wait(self) -> None:
        """Wait until the latest run has ended."""
        if self._process:
            self._process.wait()

    def signal_group(self, number: signal.Signals) -> None:
        """Signal it together with its pool processes, for instance to freeze it."""
        with self.lock, suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies.
            if self._guard:
                os.killpg(self._guard.pid, number)  # Until the guard is waited for, its id cannot be reused.

    def kill_orphan(self) -> None:
        """Kill an earlier run that outlived its parent, which happens only if its guard was killed too."""
        with suppress(FileNotFoundError, ValueError):
            parent, child = json.loads(self._record.read_bytes())
            if not find(*parent) and (orphan := find(*child)):
                kill_tree(orphan)

    def exit_report(self) -> str:
        status = self.status
        cause = f"was killed by signal {-status}" if status and status < 0 else f"exited with status {status}"
        return f"{self.name} {cause}{self.log_tail()}"

    def log_tail(self) -> str:
        if self.log is None or not self.log.exists():
            return ""
        with self.log.open("rb") as log:
            log.seek(max(0, self.log.stat().st_size - 2000))
            lines = log.read().decode(errors="replace").splitlines()[-5:]
        return "\n  ".join([f"; {self.log} ends:", *lines]) if lines else ""

    def _launch(self) -> None:
        self._spawn(self.command, cwd=self.folder, env=self.environment)

    def run(self, command: Sequence[str], timeout: float = START_SECONDS, **options: Any) -> None:
        """Run a one-off command, such as initdb, in this child's place. Raises Problem unless it succeeds in time."""
        try:
            self._spawn(command, **options)
            eventually(lambda: not self.running, timeout)
        finally:
            self.kill()
        if self.status != 0:
            raise Problem(self.exit_report())

    def _spawn(self, command: Sequence[str], stdin: IO[bytes] | int = subprocess.DEVNULL, **options: Any) -> None:
        script = GUARD.format(signal=self.orphan_signal.name.removeprefix("SIG"))
        self._guard = subprocess.Popen(["/bin/sh", "-c", script], stdin=subprocess.PIPE, cwd="/", process_group=0)
        shared = None if sys.stderr.isatty() else subprocess.PIPE
        with self.log.open("ab") if self.log else nullcontext(shared) as log:
            errors = None if log is None else subprocess.STDOUT
            self._process = self.popen(
                command, stdin=stdin, stdout=log, stderr=errors, process_group=self._guard.pid, **options
            )
        if self._process.stdout:
            self._relay = Thread(target=copy_to_log, args=[self.name, self._process.stdout], daemon=True)
            self._relay.start()
        with suppress(psutil.NoSuchProcess):
            self._record.write_text(json.dumps([identify(os.getpid()), identify(self.pid)]))
