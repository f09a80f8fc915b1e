"""The service under test: its settings, its real worker processes, its command line and its tables."""

import json
import os
import subprocess
from functools import cached_property
from pathlib import Path
from unittest import mock

import click.testing
import psutil

from models.events.message import Message
from tasks.cache.invalidation import Cache
from tasks.deploy import registration
from tasks.deploy.migrate import migrate
from tasks.derived import sink
from tasks.ingest import intake
from tasks.journal import entries
from tasks.outbox import waking
from tasks.projection import lanes
from tasks.reactions.outbox import sink_name
from tasks.refold import rebuild_jobs, rebuild_worker, retries
from tests import timing
from tests.waiting import PATIENCE_SECONDS as PATIENCE_SECONDS
from tests.waiting import until
from workers import bootstrap
from workers.bootstrap import connect
from workers.cli import main
from workers.local.stack import forking
from workers.local.stack.child import Child
from workers.local.stack.stack import CELERY, PROJECTIONS
from workers.settings import Settings

ROOT = Path(__file__).parent.parent


class Site:
    def __init__(self, folder, **variables):
        self.folder = folder
        self.folder.mkdir(parents=True, exist_ok=True)
        self.variables = {"PROJECTIONS_DATA_DIR": str(folder)} | timing.VARIABLES
        self.variables |= {name: str(value) for name, value in variables.items()}
        self._first_variables = dict(self.variables)
        self.children = []
        self._services = []
        self._last_command = None, None

    def configure(self, **variables):
        """Change the settings of `service`, of commands, and of processes that start from now on."""
        self.variables |= {name: str(value) for name, value in variables.items()}
        self.service = self.connect()

    @cached_property
    def service(self):
        """Made when first used, since many tests configure another before that."""
        return self._connect(self._first_variables)

    def connect(self, **variables):
        return self._connect(self.variables | variables)

    def _connect(self, variables):
        with mock.patch.dict(os.environ, variables):
            self._services.append(connect(Settings()))
        return self._services[-1]

    def load(self, *modules, **variables):
        """Add projectors from outside the package, and create their tables."""
        self.configure(PROJECTOR_MODULES=",".join(map(str, modules)), **variables)
        migrate(self.service)

    def environment(self, **variables):
        return os.environ | {"PYTHONPATH": str(ROOT)} | self.variables | {k: str(v) for k, v in variables.items()}

    def append(self, events):
        """Each event is a dict, or bytes."""
        encoded = (event if isinstance(event, bytes) else json.dumps(event, default=str).encode() for event in events)
        return intake.append(self.service, [Message(data, line=line) for line, data in enumerate(encoded, 1)])

    def project(self, service=None):
        """Do in this process what the workers would: every lane, every rebuild, and the retries that are due."""
        service = service or self.service
        for projector in service.registry.projectors.values():
            while behind := self.sql(_BEHIND, [projector.name, entries.head(service.database)]):
                for (lane,) in behind:
                    lanes.project(service, projector, lane)
            while running := [
                one for one in rebuild_jobs.progress(service.database) if one["projector"] == projector.name
            ]:
                rebuild_worker.run(service, projector, running[0]["id"], 0)
            retries.retry_due(service, projector)

    def derive(self, service=None):
        """Do in this process what the derived tables' workers would."""
        service = service or self.service
        for derived in service.registry.derived.values():
            sink.catch_up(service, derived)

    def react(self, service=None):
        """Do in this process what the reactions' workers would, for all that is due."""
        service = service or self.service
        for name in service.registry.reactions:
            waking.deliver(service, sink_name(name))

    def clear_the_cache(self, service=None):
        service = service or self.service
        service.extension(Cache).after_erasure(service)

    def take_over(self):
        """What a worker does when it starts."""
        registration.take_over(self.service, self.service.registry.queues)

    def start(self, name, *command, **variables):
        child = Child(f"{name}-{len(self.children)}", self.folder / "run", command, self.environment(**variables))
        if command[: len(CELERY)] == CELERY or command[: len(PROJECTIONS)] == PROJECTIONS:
            with mock.patch.dict(os.environ):  # It sets a variable that other processes must not inherit.
                forking.start_server()
            child.popen = forking.Forked  # That saves the second that the imports take.
        self.children.append(child)
        child.start()
        return child

    def worker(self, *queues, concurrency=2, **variables):
        """A real Celery worker, returned once it consumes. With no queues named, it serves them all."""
        hostname = f"worker-{len(self.children)}@test"
        options = ["-c", str(concurrency), "-n", hostname, "--without-gossip", "--without-mingle"]
        child = self.start(
            "worker", *CELERY, "worker", *options, *(["-Q", ",".join(queues)] if queues else []), **variables
        )
        until(lambda: not child.running or f"{hostname} ready" in child.log.read_text())
        assert child.running, child.log.read_text()
        return child

    def beat(self, **variables):
        return self.start("beat", *CELERY, "beat", **variables)

    def cli(self, *arguments, status=0, input=None):
        """Run `projections` in this process, which is quick. `status=None` accepts any exit status."""
        with mock.patch.dict(os.environ, self.variables), mock.patch.object(bootstrap, "connect", self._for_commands):
            bootstrap.forget()
            try:
                result = click.testing.CliRunner().invoke(
                    main, list(map(str, arguments)), input, catch_exceptions=False
                )
            finally:
                bootstrap.forget()
        assert status in (None, result.exit_code), result.output
        return result

    def _for_commands(self, settings):
        """Commands share a service while nothing changes, since connecting is half the cost of most."""
        if (circumstances := (os.getpid(), settings, dict(os.environ))) != self._last_command[0]:
            self._services.append(connect(settings))
            self._last_command = circumstances, self._services[-1]
        return self._last_command[1]

    def json(self, *arguments, status=0):
        return json.loads(self.cli(*arguments, "--json", status=status).stdout)

    def run(self, *arguments, program=PROJECTIONS, status=0, input=None, **variables):
        """Run a command as a process of its own."""
        command, environment = [*program, *map(str, arguments)], self.environment(**variables)
        done = subprocess.run(command, env=environment, cwd=self.folder, input=input, capture_output=True, text=True)
        assert status in (None, done.returncode), done.stdout + done.stderr
        return done

    def sql(self, sql, parameters=None):
        with self.service.database.transaction(by_key=False) as tx:
            cursor = tx.run(sql, parameters)
            return cursor.fetchall() if cursor.description else None

    def value(self, sql, parameters=None):
        return self.sql(sql, parameters)[0][0]

    def rows(self, table, **where):
        conditions = " AND ".join([f"{name} = %({name})s" for name in where] or ["true"])
        with self.service.database.transaction(by_key=False) as tx:
            return tx.records(f"SELECT * FROM {table} WHERE {conditions} ORDER BY 1, 2", where)

    def tables(self):
        """Every row of every projector."""
        return {table.name: self.rows(table.name) for one in self.service.registry.with_rows() for table in one.tables}

    def close(self):
        for child in self.children:
            child.kill()
        for service in self._services:
            service.database.close()
            service.cache.connection_pool.disconnect()


def runner_of(worker):
    """The process of a worker's runner, which alone of its children keeps the worker's priority."""
    parent = psutil.Process(worker.pid)

    def only():
        found = [child for child in parent.children() if child.nice() == parent.nice()]
        return len(found) == 1 and found[0]

    return until(only)


_BEHIND = """
    SELECT lane FROM projection_engine.checkpoints JOIN projection_engine.projectors ON name = projector
    WHERE name = %s AND position < %s AND paused IS NULL
"""
