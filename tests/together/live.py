"""The real service of one run. Only this file and the search know more of it than its commands and public tables."""

import json
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from datetime import timedelta
from unittest import mock

import psycopg2

from models.events.message import Message
from tasks.audit import actors
from tasks.bigquery import operations as bigquery_operations
from tasks.deploy import migrate
from tasks.derived import sink
from tasks.inbox.entries import Cursor
from tasks.inbox.moving import Mover
from tasks.ingest import intake
from tasks.journal import entries, tombstones
from tasks.journal.selection import Selection
from tasks.monitoring import upkeep
from tasks.operations import sweep, verification
from tasks.outbox import loop
from tasks.projection import dead_letters, lanes, shared_step
from tasks.projection.runner import Runner
from tasks.queries.read_your_writes import Write, look
from tasks.refold import rebuild_jobs, replay
from tasks.runtime.service import Worker
from tests.interleaving import locking
from tests.readings import reasons
from tests.together import chain, declared, teacher
from tests.together.declared import outside
from tests.together.device import Device
from tests.together.journal import PREFIX

_TIMES = """
    SELECT attrelid::regclass::text, string_agg(format('%1$I = %1$I - %%(by)s', attname), ', ')
    FROM pg_attribute JOIN pg_class ON pg_class.oid = attrelid
    WHERE relnamespace = 'projection_engine'::regnamespace AND relkind = 'r' AND relname <> 'zone_offsets'
      AND attname NOT IN ('readmitted_at', 'returns_from') AND atttypid = 'timestamptz'::regtype GROUP BY 1
"""


def _labels_module(folder, version):
    module = folder / f"{folder.name}_labels_{version}.py"
    module.write_text(f"from {chain.__name__} import labels_in\nlabels = labels_in({version})\n")
    return module


def first_modules(folder):
    return [declared.__name__, chain.__name__, teacher.__name__, _labels_module(folder, 1)]


class Live:
    def __init__(self, site, bigquery, modules):
        vars(outside).update(vars(declared.Outside()))
        self.site, self.bigquery, self.batch = site, bigquery, []
        self._modules, self._has_failed = list(modules), False
        self.switched_off, self.device, self.teacher = set(), Device(), teacher.Teacher()
        self._apps, self._cursor = {}, Cursor()

    def append(self):
        """Send the events that wait in `batch`. If a merge among them begins an erasure, the workers finish it."""
        batch, self.batch = self.batch, []
        receipt = batch and self.site.append(batch)
        if batch:
            self._finish_erasures()
        return receipt

    def _finish_erasures(self):
        if tombstones.unfinished(self.site.service.database):
            sweep.maintain(self.site.service)
            self.move_time(timedelta(minutes=1))  # BigQuery's delete waits for inserts that may be in flight.

    def app(self, slow):
        """One of an app's two connections."""
        if slow not in self._apps:
            self._apps[slow] = psycopg2.connect(self.site.variables["DATABASE_URL"])
        return self._apps[slow]

    def move_inbox(self):
        """Its cursor lasts through deploys, so no new one makes up for an entry that was passed over."""
        (mover := Mover(self.site.service)).cursor = self._cursor
        mover.move_all()
        self._cursor = mover.cursor
        self._finish_erasures()

    def append_while_hindered(self, events, locked):
        """The indexes of those that must wait, while the strict projector is paused or its table is locked."""
        service = self.site.connect(TIMING__INLINE_LOCK_WAIT="0.05") if locked else self.site.service
        with ExitStack() as hindrance:
            if locked:
                hindrance.enter_context(locking(self.site, "LOCK starts"))
            else:
                self.site.cli("pause", "gate")
                hindrance.callback(self.site.cli, "resume", "gate")
            try:
                intake.append(service, [Message(json.dumps(one).encode(), index=at) for at, one in enumerate(events)])
            except intake.Unchecked as unchecked:
                assert reasons(service, "must wait"), "health does not say that events wait"
                return [one.message.index for one in unchecked.receipt.waiting]
        return []

    def deploy(self, reaction):
        """A notify's worker starts with the deployment. A mirror's has yet to."""
        module = self.site.folder.parent / f"{self.site.folder.name}_{reaction}.py"
        lines = [f"from {declared.__name__} import COMPANIONS, REACTIONS", f"reaction = REACTIONS[{reaction!r}]"]
        module.write_text(
            "\n".join([*lines, f"globals().update({{c.name: c for c in COMPANIONS.get({reaction!r}, ())}})"])
        )
        self._modules.append(module)
        self._load()
        if reaction != "mirror":
            self.site.react()

    def release_wallet(self, column):
        """The previous release's workers fold a batch between the migration and the start of the new ones."""
        module, old = self.site.folder.parent / f"{self.site.folder.name}_wallet_{column}.py", self.site.service
        module.write_text(f"from {declared.__name__} import wallet_with\nwallet = wallet_with({column!r})\n")
        self._modules = [*(one for one in self._modules if "_wallet_" not in str(one)), module]
        self._load()
        if wallet := old.registry.projectors.get("wallet"):
            lanes.project(old, wallet, 0)
        with self.site.service.database.transaction() as tx:  # A worker's start would also reset the lanes.
            rebuild_jobs.adopt_columns(self.site.service, tx, self.site.service.registry.projector("wallet"))

    def release_labels(self, version, interrupted):
        module = _labels_module(self.site.folder.parent, version)
        self._modules = [module if "_labels_" in str(one) else one for one in self._modules]
        with mock.patch.object(sink, "catch_up") if interrupted else nullcontext():
            self._load()

    def _load(self):
        self.site.load(*self._modules)
        self.switched_off.clear()

    def switch_off(self, table, follower):
        self.site.sql(f"ALTER TABLE {table} DISABLE TRIGGER USER")
        self.switched_off.add(follower)

    def mend_triggers(self):
        """As an operator does, whom health must have told."""
        if self.switched_off:
            said = str(reasons(self.site.service, "is missing or disabled"))
            assert all(name in said for name in self.switched_off), f"health does not name {self.switched_off}"
            migrate.migrate(self.site.service)
            self.switched_off.clear()

    def reread(self, with_prefix):
        self.site.configure(EVENT_TYPE_PREFIXES=PREFIX if with_prefix else "")
        report = self.site.json("events", "reread", "--yes")
        for _ in range(2 if report["erased"] or report["duplicates"] else 0):
            self.side_effects()
            self.move_time(timedelta(minutes=1))  # BigQuery's delete waits for inserts that may be in flight.
        return report["changed"]

    def move_time(self, by: timedelta):
        """PostgreSQL's clock cannot be set, so every time that the engine has stored is put back instead."""
        updates = (f"UPDATE {table} SET {columns}" for table, columns in self.site.sql(_TIMES))
        self.site.sql("; ".join(updates), {"by": by})
        outside.start -= by

    def step(self, projector, lane):
        lanes.project(self.site.service, self.site.service.registry.projector(projector), lane)

    def share(self, names, lane):
        projectors = [*map(self.site.service.registry.projector, names)]
        service = replace(self.site.service, worker=Worker(projectors))
        if lane is None:
            (runner := Runner(service, "runner")).members.update(one for one in projectors if not one.inline)
            while runner.step():
                pass
        else:
            with mock.patch.object(shared_step, "BACKLOG", 0):
                lanes.project(service, projectors[0], lane)

    def round(self, table, size):
        service = self.site.service
        with mock.patch.object(sink, "_POLICY", replace(sink._POLICY, batch_size=size)):
            destination = replace(sink.destination(service, service.registry.derived[table]), seconds=0)
            loop.one_pass(service, destination, destination.sinks)
        assert not (problem := sink.problem(service.database, table)), problem

    def derive(self, table):
        sink.catch_up(self.site.service, self.site.service.registry.derived[table])

    def look(self, user, applied_by=None):
        """One look of a wait for all that is in the journal."""
        write = Write(entries.head(self.site.service.database), user and f"user:{user}")
        return look(self.site.service, write, applied_by=applied_by)

    def deliver(self, model, *, lost=False, retry=False):
        """With `retry`, whatever failed before is sent now, as `resume` has it."""
        if retry and self._has_failed:
            for reaction in model.deployed - model.paused:
                self.site.cli("resume", reaction)
        self._has_failed = lost or (self._has_failed and not retry)
        outside.down = lost
        self.site.react()
        outside.down = False

    def side_effects(self):
        """All but the reactions."""
        self.site.clear_the_cache()
        flushed = bigquery_operations.flush(self.site.service)["flushedCount"]
        for _ in range(3):  # A redaction waits for its refold, sends the rows again, and waits before it deletes.
            if self.site.sql("UPDATE projection_engine.bq_redactions SET due_at = now() RETURNING 1"):
                bigquery_operations.flush(self.site.service)
        return flushed

    def pending_erasures(self):
        sweep.maintain(self.site.service)
        return [one.text for one in upkeep.erasures(self.site.service).findings]

    def letters(self, kind="fold"):
        """The failures that are not yet resolved or discarded."""
        found = dead_letters.select(self.site.service, Selection(), dead_letters.OPEN)
        return [letter for letter in found if letter["kind"] == kind]

    def failed_rows(self):
        """The open letters of derived tables, by the source row's key."""
        return {tuple(json.loads(letter["event_id"])): letter for letter in self.letters("row")}

    def verify(self, *names):
        return verification.verify(self.site.service, names).differences

    # The commands for these send a task to the workers, which calls the same function.

    def replay(self, **named):
        return self._as_operator(replay.replay, **named)

    def discard(self, letter):
        return self._as_operator(replay.discard, dead_letter_id=letter["id"])

    def rebuild(self, projector, user):
        return self._as_operator(rebuild_jobs.request, projectors=[projector], user_id=user)

    def _as_operator(self, function, **arguments):
        with actors.acting(actors.Actor("operator", "task")):
            return function(self.site.service, **arguments)
