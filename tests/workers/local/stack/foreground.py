"""`projections up` or `demo` as a user runs it: the installed command, in a folder of theirs."""

import os
import pty
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.site import until
from tests.timing import PATIENT
from workers.local.stack.processes import is_alive

COMMAND = str(Path(sys.executable).with_name("projections"))


def crowded(folder):
    """A project of the user's, whose modules have the same names as ours."""
    for name in ("models/__init__.py", "tasks/__init__.py", "workers/__init__.py", "celeryconfig.py"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"raise SystemExit('imported the user\\'s {name}')\n")
    return folder


def read_env(path):
    return dict(line.split("=", 1) for line in shlex.split(path.read_text()))


class Foreground:
    def __init__(self, folder, *arguments, terminal=False, **variables):
        self.folder, self.env_file = folder, folder / ".projections" / "env"
        usual = {"METRICS_PORT": "0", "FLOWER_PORT": "0", "WORKER_COUNT": "1"}
        self.environment = os.environ | PATIENT.variables() | usual | variables
        self._seen, self._screen = b"", None
        if terminal:
            self._screen, output = pty.openpty()
            os.set_blocking(self._screen, False)
        else:
            output = os.open(folder / "output", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        self.process = subprocess.Popen(
            [COMMAND, *arguments], cwd=folder, env=self.environment, stdout=output, stderr=output, process_group=0
        )
        os.close(output)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        if self._screen:
            os.close(self._screen)

    @property
    def output(self):
        if self._screen is None:
            return (self.folder / "output").read_text()
        with suppress(OSError):
            while more := os.read(self._screen, 65536):
                self._seen += more
        return self._seen.decode(errors="replace")

    @property
    def env(self):
        return read_env(self.env_file)

    def says(self, text):
        until(lambda: text in self.output or self.process.poll() is not None)
        assert text in self.output, self.output
        return self

    def run(self, *arguments, input=None, status=0):
        """Another command, in another terminal of the same folder."""
        done = subprocess.run(
            [COMMAND, *arguments], cwd=self.folder, env=self.environment, input=input, capture_output=True, text=True
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def end(self, number):
        """Signal its process group, as a terminal does. Returns its exit status and the processes that outlived it."""
        family = self.family()
        assert family
        os.killpg(self.process.pid, number)
        until(lambda: self.output is not None and self.process.poll() is not None)
        return self.process.returncode, list(filter(is_alive, family))
