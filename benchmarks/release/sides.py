"""One version of the service, and its running stack. Only what a user can reach is used, so any version will do."""

import os
import re
import shlex
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from time import sleep
from typing import Any

import psutil
import psycopg2

from benchmarks import usage
from benchmarks.ground import ROOT
from benchmarks.release import counting_projectors

# None of the caller's settings, which could name real servers, and no PYTHONPATH, which would mix the two versions.
_INHERITED = re.compile(r"PATH|HOME|USER|LANG|TMPDIR|XDG_\w+|SSL_\w+|\w*CONDA\w*|\w+_PROXY", re.IGNORECASE)
_OWN = {"NO_GCE_CHECK": "true", "METRICS_PORT": "0", "FLOWER_PORT": "0"}
# Each child of `up`, by its command line.
_PROCESSES = {
    "server": r" serve\b",
    "worker": r" worker\b",
    "PostgreSQL": r"postgres -D",
    "Redis": r"(redis|valkey)-server",
    "Flower": r" flower\b",
    "beat": r" beat\b",
}
# For each projector, a figure of its tables that must equal the number of events of a type.
_COUNTS = {
    "SELECT sum(total_reviews) FROM item_progress_view": "ItemRecalled",
    "SELECT sum(total_reviews) FROM user_item_totals": "ItemRecalled",
    "SELECT sum(new_items + review_items) FROM learning_stats_daily": "ItemStudied",
    "SELECT count(started_at) FROM learning_session_view": "LearningSessionStarted",
}
_ADDED_COUNTS = {f"SELECT sum(recalls) FROM {table}": "ItemRecalled" for table in counting_projectors.TABLES}


def counted(lines: bytes) -> Counter[str]:
    """How many events there are of each type that `check` looks for."""
    return Counter({name: lines.count(f'"{name}"'.encode()) for name in set(_COUNTS.values())})


@dataclass(frozen=True)
class Side:
    name: str
    programs: Path

    @classmethod
    def this(cls) -> "Side":
        _compile(ROOT / "models", ROOT / "tasks", ROOT / "workers")
        return cls("this", Path(sys.executable).parent)

    @classmethod
    def of_commit(cls, revision: str) -> "Side":
        commit = _output("git", "rev-parse", "--short=7", revision)
        venv = Path(_output(ROOT / ".ci/install-release", commit), "venv")
        _compile(venv / "lib")
        return cls(commit, venv / "bin")

    @contextmanager
    def up(self, folder: Path, *, added_projectors: bool = False) -> Iterator["Running"]:
        """Run `projections up` in the folder, which keeps the data afterwards."""
        environment = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)} | _OWN
        if added_projectors:
            environment["PROJECTOR_MODULES"] = counting_projectors.__file__
        folder.mkdir(parents=True, exist_ok=True)
        program, log, env_file = self.programs / "projections", folder / "up.log", folder / ".projections/env"
        with (
            log.open("w") as output,
            subprocess.Popen([program, "up"], cwd=folder, env=environment, stdout=output, stderr=output) as up,
        ):
            try:
                while not env_file.exists():
                    if up.poll() is not None:
                        raise SystemExit(f"projections up ended with status {up.returncode}")
                    sleep(0.05)
                settings = dict(word.split("=", 1) for word in shlex.split(env_file.read_text()))
                stack = Running(program, folder, environment, settings, up.pid)
                stack.settle()
                yield stack
            except (Exception, SystemExit):
                print(f"The end of the log of `up`, for {self.name}:\n{log.read_text()[-3000:]}", file=sys.stderr)
                raise
            finally:
                up.terminate()


@dataclass(frozen=True)
class Running:
    program: Path
    folder: Path
    environment: dict[str, str]
    settings: dict[str, str]  # Those of the stack's `env` file.
    pid: int

    def command(self, *arguments: object) -> None:
        line = [self.program, *map(str, arguments)]
        done = subprocess.run(line, cwd=self.folder, env=self.environment, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"projections {arguments[0]} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")

    def sql(self, statement: str, **parameters: object) -> Any:
        """Run a statement, and return its first value if it has any."""
        with closing(psycopg2.connect(self.settings["DATABASE_URL"])) as connection:
            connection.autocommit, cursor = True, connection.cursor()
            cursor.execute(statement, parameters)
            return cursor.fetchone()[0] if cursor.description else None

    def cpu_seconds(self) -> Counter[str]:
        """By process. `commands` are those that have ended, such as `ingest`; `up` has whatever is not named."""
        lines = {child.pid: " ".join(child.cmdline()) for child in psutil.Process(self.pid).children()}
        names = {
            str(pid): next((name for name, pattern in _PROCESSES.items() if re.search(pattern, line)), "up")
            for pid, line in lines.items()
        }
        if missing := _PROCESSES.keys() - names.values():
            raise SystemExit(f"the stack has no process for: {', '.join(sorted(missing))}")
        used = Counter({"commands": sum(os.times()[2:4]), "up": sum(psutil.Process(self.pid).cpu_times()[:4])})
        for pid, seconds in usage.cpu_seconds({str(pid): pid for pid in lines}).items():
            used[names[pid]] += seconds
        return used

    def settle(self) -> None:
        """Wait up to 5 s for a quiet moment, so that the end of a start or of a load is not charged to the next row."""
        for _ in range(25):
            before = self.cpu_seconds().total()
            sleep(0.2)
            if self.cpu_seconds().total() - before < 0.03:
                return

    def check(self, sent: Counter[str]) -> None:
        counts = _COUNTS | (_ADDED_COUNTS if "PROJECTOR_MODULES" in self.environment else {})
        for query, event_type in counts.items():
            if (found := self.sql(query) or 0) != sent[event_type]:
                raise SystemExit(f"{query} gives {found:,}, after {sent[event_type]:,} events of type {event_type}")


def _output(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), cwd=ROOT, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise SystemExit(done.returncode)  # It has printed the cause.
    return done.stdout.strip()


def _compile(*folders: Path) -> None:
    """A command's time includes its start, so neither side may have to compile its modules then."""
    _output(sys.executable, "-m", "compileall", "-q", "-j0", *folders)
