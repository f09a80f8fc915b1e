"""The whole service on one machine, for as long as a `with` block lasts."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Self

from pydantic import SecretStr

from tasks.errors import Problem
from tasks.migrations import migrate
from tasks.settings import Settings
from workers.bootstrap import connect
from workers.stack.child import Child
from workers.stack.environment import child_environment, env_file_text
from workers.stack.files import try_lock, write_private
from workers.stack.interrupts import interruptibly
from workers.stack.processes import eventually
from workers.stack.servers import Postgres, Redis
from workers.stack.supervisor import Supervisor

READY_SECONDS = 120
CELERY = (sys.executable, "-m", "celery", "-A", "workers")
PROJECTIONS = (sys.executable, "-m", "workers")


def commands(settings: Settings) -> dict[str, tuple[str, ...]]:
    """The service's own processes, by name."""
    wanted = {"worker": (*CELERY, "worker", "--without-gossip", "--without-mingle"), "beat": (*CELERY, "beat")}
    if settings.pubsub_project_id:
        wanted["bridge"] = (*PROJECTIONS, "bridge")
    return wanted


class Stack:
    """Entering returns once the workers consume. Until the block ends, a child that dies is started again.

    `children` has `postgres` and `redis`, unless the settings name servers, and each of `commands`. Once entered,
    `settings` has both URLs, `environment` is what the children got, and `service` is connected. A `quiet` stack's
    children write to log files instead of this process's output.
    """

    def __init__(self, settings: Settings, *, quiet: bool = True, inherited: Mapping[str, str] = os.environ) -> None:
        self.settings = settings
        self.folder = settings.projections_data_dir.absolute()
        self.env_file = self.folder / "env"
        self.children: dict[str, Child] = {}
        self._quiet = quiet
        self._inherited = inherited
        self._supervisor = Supervisor(self.children)

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            cleanup.enter_context(_claimed(self.folder))
            self.env_file.unlink(missing_ok=True)
            self._kill_orphans()
            self._start_servers(cleanup)
            env_text = env_file_text(self.settings)
            self.service = connect(self.settings)
            interruptibly(lambda: migrate(self.service))
            self._start_processes(cleanup)
            cleanup.enter_context(self._supervisor)
            cleanup.callback(self.env_file.unlink, missing_ok=True)
            write_private(self.env_file, env_text)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def held(self, name: str) -> AbstractContextManager[Child]:
        return self._supervisor.held(name)

    def _kill_orphans(self) -> None:
        """Of every child of the last run, which may have had some that this one has not."""
        for record in self.folder.glob("*/*.process"):
            Child(record.stem, record.parent).kill_orphan()

    def _start_servers(self, cleanup: ExitStack) -> None:
        needed: dict[str, Postgres | Redis] = {}
        if self.settings.redis_url is None:
            needed["redis_url"] = Redis(self.folder / "redis")
        if self.settings.database_url is None:
            needed["database_url"] = Postgres(self.folder / "postgres")
        self._launch(list(needed.values()), cleanup)
        for server in needed.values():
            server.wait_until_ready()
        self.settings = self.settings.model_copy(update={name: SecretStr(s.url) for name, s in needed.items()})

    def _start_processes(self, cleanup: ExitStack) -> None:
        self.environment = child_environment(self.settings, self._inherited)
        # Python and Celery both import from the working directory, and the user's may have a `models` or a `tasks`.
        folder = self.folder / "run"
        wanted = commands(self.settings).items()
        self._launch([Child(name, folder, line, self.environment, quiet=self._quiet) for name, line in wanted], cleanup)
        worker = self.children["worker"]
        if not interruptibly(lambda: eventually(lambda: not worker.running or self._consuming(), READY_SECONDS)):
            raise Problem(f"the workers were not consuming their queues after {READY_SECONDS} s")
        if not worker.running:
            raise Problem(worker.obituary())

    def _consuming(self) -> bool:
        queues = self.service.registry.queues
        return self.service.presence.served(queues) >= set(queues)

    def _launch(self, children: list[Child], cleanup: ExitStack) -> None:
        """They start side by side, and stop side by side, before those that were launched earlier."""
        for child in children:
            cleanup.callback(child.stop)
        for child in children:
            cleanup.callback(child.ask_to_stop)
            self.children[child.name] = child
            child.launch()


@contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    try:
        if not folder.exists():
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            (folder / ".gitignore").write_text("*\n")  # It holds passwords, and often lies in a checkout.
        lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise Problem(f"cannot use {folder} as PROJECTIONS_DATA_DIR: {error.strerror}") from None
    try:
        if not try_lock(lock):
            raise Problem(
                f"a stack is already running in {folder} (pid {os.read(lock, 20).decode()}); "
                "use it, stop it, or set PROJECTIONS_DATA_DIR to another folder"
            )
        os.truncate(lock, 0)
        os.write(lock, str(os.getpid()).encode())
        yield
    finally:
        os.close(lock)
