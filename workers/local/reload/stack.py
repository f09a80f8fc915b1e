"""A stack that replaces the service's processes after each save. Its own process never loads the user's code."""

import json
import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from tasks.broker.names import forget_processes
from tasks.db.errors import Problem
from workers.bootstrap import connect
from workers.local.reload.watching import SEARCH_PATH_FILE, DotEnv, saves, source_folders
from workers.local.stack import forking
from workers.local.stack.child import Child
from workers.local.stack.commands import CELERY
from workers.local.stack.environment import child_environment
from workers.local.stack.ports import free_port, listen
from workers.local.stack.stack import Stack
from workers.local.stack.supervisor import supervising
from workers.settings import Settings, load_settings

log = logging.getLogger(__package__)

_STEP = (sys.executable, "-m", "workers.local.reload")
_ANSWER_SECONDS = 0.5  # How long the API may finish its responses. An open stream always uses all of this time.
_KEPT = ("database_url", "redis_url", "api_token", "token_secrets", "metrics_port", "flower_port")


class ReloadingStack(Stack):
    """Entering starts only the servers. `follow_edits` runs the service's processes."""

    def __init__(self, settings: Settings, disposable_database: bool) -> None:
        super().__init__(settings, quiet=False)
        self._disposable_database = disposable_database
        self._commands["worker"] = (*CELERY, "--quiet", *self._commands["worker"][len(CELERY) :])  # No banner.
        self._dot_env = DotEnv()
        self._serving: list[Child] = []
        self._stopping, self._supervision = ExitStack(), ExitStack()  # Both are for `_serving`.
        self._step: Child | None = None

    def _run(self, servers: Mapping[str, Child], cleanup: ExitStack) -> None:
        if "postgres" not in servers and not self._disposable_database:
            raise Problem(
                "--reload drops and rebuilds read models to fit the code, and DATABASE_URL names a database that is "
                "not this stack's own; unset it, or add --disposable-database if nobody else relies on those tables"
            )
        log.setLevel(logging.INFO)
        logging.getLogger("watchfiles").setLevel(logging.WARNING)
        # The fork server never imports the user's modules, so each fork reads them afresh.
        forking.start_server(
            "workers.local.reload.deploying", "workers.local.reload.refreshing", "workers.fleet.flower_server"
        )
        self.service = connect(self.settings.model_copy(update={"projector_modules": (), "learning_models": False}))
        for server in servers.values():
            self._start_server(server, cleanup)
        cleanup.enter_context(supervising(servers.values()))
        cleanup.enter_context(self._stopping)
        cleanup.enter_context(self._supervision)
        cleanup.callback(self._end_step)

    def follow_edits(self, on_ready: Callable[[], object]) -> None:
        """Apply edits until interrupted. The watch starts before the first load of the code, so no save is missed."""
        modules = [str(Path(name).parent) for name in self.settings.projector_modules if name.endswith(".py")]
        folders = source_folders([*sys.path, *modules])
        while True:
            with closing(saves(folders, self.folder.resolve())) as ticks:
                for tick, saved in enumerate(ticks):
                    if saved:
                        log.info(
                            "Reloading after a change to %s", ", ".join([*saved[:3], "..."] if saved[3:] else saved)
                        )
                    try:
                        if saved or not tick:
                            self._deploy()
                        elif self._step and not self._step.running:
                            self._after_step(self._step, on_ready)
                            if more := self._imported_from() - folders:
                                folders = folders | more
                                break
                    except Problem as problem:
                        log.error("%s", problem)
                        self._say_not_applied()

    def _deploy(self) -> None:
        """Start the deploy step. Killing a running step is safe, as each step starts from what the database holds."""
        self._end_step()
        self._dot_env.load()
        kept = {name: getattr(self.settings, name) for name in _KEPT}
        self.settings = load_settings(local_stack=False).model_copy(update=kept)
        # At the default level, each start of the processes would bury the outcome under ten lines.
        self.environment = {"LOG_LEVEL": "warning"} | child_environment(self.settings, self._inherited)
        self._begin_step("deploy", *(["--try-folds"] if self._is_serving() else []))

    def _after_step(self, ended: Child, on_ready: Callable[[], object]) -> None:
        self._end_step()
        if ended.status != 0:
            if ended.status != 1:  # With status 1, the step has logged the cause itself.
                log.error("The step %s", ended.exit_report())
            self._say_not_applied()
        elif ended.name == "deploy":
            is_first = not self._serving
            self._replace_processes()
            self._begin_step("refresh")
            if is_first:
                on_ready()

    def _replace_processes(self) -> None:
        """Let the API finish its responses, and kill the other processes, which loses nothing and saves seconds."""
        self._supervision.close()
        if not self._listeners:  # This process holds the API's port, so that a request waits for the new code.
            host = self.settings.bind_host
            listener = listen(host, free_port(self.settings.metrics_port, host))
            self._listeners["api"] = self._cleanup.enter_context(listener)
        if api := self.children.get("api"):
            api.stop(_ANSWER_SECONDS)
        for child in self._serving:
            child.kill()
        self._stopping.close()
        forget_processes(self.service.broker)
        self._serving = self._own_processes()
        self.children |= {child.name: child for child in self._serving}
        if self.env_file.exists():  # The new processes would read a removed variable from the old file.
            self._write_env_file()
        self._launch(self._serving, self._stopping)
        try:
            self._wait_until_ready(self._serving)
        finally:
            self._supervision.enter_context(supervising(self._serving))
        self._write_env_file()

    def _say_not_applied(self) -> None:
        fallback = "; the last code that loaded keeps running" if self._is_serving() else ""
        log.warning("Waiting for the next save%s", fallback)

    def _is_serving(self) -> bool:
        return any(child.running for child in self._serving)

    def _child(self, name: str, command: Sequence[str]) -> Child:
        child = super()._child(name, command)
        child.popen = forking.Forked
        return child

    def _begin_step(self, name: str, *options: str) -> None:
        self._step = self._child(name, (*_STEP, name, *options))
        self._step.launch()

    def _end_step(self) -> None:
        if self._step:
            self._step.kill()
        self._step = None

    def _imported_from(self) -> set[Path]:
        with suppress(OSError, ValueError):
            return source_folders(json.loads((self.folder / "run" / SEARCH_PATH_FILE).read_text()))
        return set()
