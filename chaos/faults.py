"""The kinds of fault. Each method returns a description of what it hit, and its docstring is shown by `--help`.

Every fault but a freeze is over when its method returns.
"""

import signal
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from random import Random
from time import sleep
from typing import Any
from urllib.parse import urlsplit

from chaos import Failed, gates
from chaos.feed import USERS, Feed
from chaos.rig import Rig
from tasks.db.errors import Busy, Outage
from tasks.journal import archive
from tasks.operations import archiving, control, verification
from tasks.refold import rebuild_jobs
from tests import redis_faults
from workers.local.stack.child import Child
from workers.local.stack.processes import eventually
from workers.local.stack.stack import PROJECTIONS

_DOWN_SECONDS = (0.0, 1.5)
_OBSTRUCTED_SECONDS = (1.0, 3.0)  # Longer than a lane waits for a lock, and than a runner's tick.
_SILENT_SECONDS = 0.5  # So that the recovery covers events that were sent into the black hole.
_LOCK_MODES = ("SHARE", "ACCESS EXCLUSIVE")  # What CREATE INDEX and ALTER TABLE take.
_ENGINE_TABLES = ("journal", "checkpoints", "stale_users", "owed_rows", "inbox")
_LANES = (1, 2, 3, 4, 7)
_BIGQUERY_ERRORS = (
    *("unavailable", "internal", "rate_limit", "quota", "denied", "not_found"),
    *("drop", "lost_reply", "row_errors"),
)
_ARCHIVE_SECONDS = 5
_MISSED = "not caught at work"

# A column that the reader does not watch. It is a running total, so no later event corrects it.
_DAMAGE = """
    UPDATE item_progress_view SET total_response_time_ms = total_response_time_ms + 1 WHERE (user_id, item_id) = (
        SELECT user_id, item_id FROM item_progress_view WHERE user_id = %s LIMIT 1 FOR UPDATE SKIP LOCKED
    )
"""

KINDS: dict[str, Callable[["Faults", Random], str]] = {}


def fault(method: Callable[["Faults", Random], str]) -> Callable[["Faults", Random], str]:
    KINDS[method.__name__.replace("_", "-")] = method
    return method


class Faults:
    def __init__(self, rig: Rig, feed: Feed) -> None:
        self.damaged_rows = 0
        self.requests: list[Future[Any]] = []  # Run in the background: a frozen worker may block them.
        self._rig = rig
        self._feed = feed
        self._frozen: Child | None = None
        gates.build_gates(rig)

    def thaw(self) -> None:
        if self._frozen:
            self._frozen.signal_group(signal.SIGCONT)
            self._frozen = None

    @fault
    def kill_worker(self, chance: Random) -> str:
        """Kill a worker whose lane has written rows, but not committed."""
        caught = self._in_a_lane()
        _crash(caught.child if caught else self._workers()[0], chance)
        return f"{caught.child.name}, holding a lane" if caught else _MISSED

    @fault
    def kill_pool_process(self, chance: Random) -> str:
        """Kill one process of a worker at that same point."""
        if caught := self._in_a_lane():
            caught.process.kill()
        return f"{caught.role} of {caught.child.name}, holding a lane" if caught else _MISSED

    @fault
    def kill_after_commit(self, chance: Random) -> str:
        """Kill a pool process or a runner just after a lane's commit."""
        if not (caught := self._in_a_lane()):
            return _MISSED
        gates.let_commit(self._rig, caught)
        caught.process.kill()
        return f"{caught.role} of {caught.child.name}, just after a lane's commit"

    @fault
    def freeze_worker(self, chance: Random) -> str:
        """Suspend a worker that holds a lane, until the service has recovered without it."""
        self.thaw()
        caught = self._in_a_lane()
        self._frozen = caught.child if caught else self._workers()[0]
        self._frozen.signal_group(signal.SIGSTOP)
        return f"{self._frozen.name}, holding a lane" if caught else _MISSED

    @fault
    def kill_bridge(self, chance: Random) -> str:
        """Kill the bridge just before or after an append's commit."""
        return self._kill_in_an_append([self._rig.processes["bridge"]], chance)

    @fault
    def kill_mid_move(self, chance: Random) -> str:
        """Kill a worker just before or after it commits entries from the inbox."""
        return self._kill_in_an_append(self._workers(), chance)

    @fault
    def kill_beat(self, chance: Random) -> str:
        """Kill beat."""
        return _crash(self._rig.processes["beat"], chance)

    @fault
    def restart_redis(self, chance: Random) -> str:
        """Kill Redis, which comes back empty."""
        return _crash(self._rig.redis, chance)

    @fault
    def wipe_redis(self, chance: Random) -> str:
        """Send Redis FLUSHALL."""
        self._rig.service.cache.flushall()
        return "FLUSHALL"

    @fault
    def crash_postgres(self, chance: Random) -> str:
        """Kill PostgreSQL."""
        return _crash(self._rig.postgres, chance)

    @fault
    def fill_redis(self, chance: Random) -> str:
        """Hold Redis at maxmemory for up to 3 s."""
        with redis_faults.full(self._rig.redis):
            sleep(seconds := chance.uniform(*_OBSTRUCTED_SECONDS))
        return f"at maxmemory for {seconds:.1f} s"

    @fault
    def black_hole_redis(self, chance: Random) -> str:
        """Keep every connection to Redis open but silent. New connections work."""
        return self._black_hole("redis")

    @fault
    def black_hole_postgres(self, chance: Random) -> str:
        """Keep every connection to PostgreSQL open but silent. New connections work."""
        return self._black_hole("postgres")

    @fault
    def lock_table(self, chance: Random) -> str:
        """Lock a read model or an engine table for up to 3 s, as DDL would."""
        service = self._rig.service
        tables = [table.name for writer in service.registry.writers() for table in writer.tables]
        table = chance.choice([*tables, *(f"projection_engine.{name}" for name in _ENGINE_TABLES)])
        mode, seconds = chance.choice(_LOCK_MODES), chance.uniform(*_OBSTRUCTED_SECONDS)
        try:
            with service.database.transaction(lock_wait=seconds) as tx:
                tx.run(f"SET LOCAL application_name = 'someone else'; LOCK {table} IN {mode} MODE")
                sleep(seconds)
        except Busy:  # A frozen worker has the table. The request that queued behind it blocked the others as well.
            return f"{table}, {mode} awaited for {seconds:.1f} s"
        return f"{table}, {mode} for {seconds:.1f} s"

    @fault
    def stop_pubsub(self, chance: Random) -> str:
        """Drop Pub/Sub's connections, and refuse new ones for up to 1.5 s."""
        self._rig.pubsub.stop()
        sleep(seconds := chance.uniform(*_DOWN_SECONDS))
        self._rig.pubsub.start()
        return f"away for {seconds:.1f} s"

    @fault
    def lose_acks(self, chance: Random) -> str:
        """Lose acks, so that Pub/Sub delivers messages again."""
        self._rig.pubsub.lose_acks = 1.0
        sleep(seconds := chance.uniform(0.2, 0.6))
        self._rig.pubsub.lose_acks = 0.0
        return f"for {seconds:.1f} s"

    @fault
    def repeat_messages(self, chance: Random) -> str:
        """Publish the last 2,000 messages again."""
        self._feed.repeat_recent()
        return "the latest are published again"

    @fault
    def rebuild(self, chance: Random) -> str:
        """Rebuild a projector or a derived table."""
        name = chance.choice(self._rig.service.registry.writers()).name
        self._request(partial(self._rebuild, name))
        return name

    def _rebuild(self, name: str) -> None:
        """A derived table is verified first. Its rebuild also counts rows that were only late, so proves nothing."""
        service = self._rig.service
        if name in service.registry.derived and (found := verification.verify(service, [name]).differences):
            raise Failed(f"{name} had wrong rows before its rebuild, such as {found[0]}")
        rebuild_jobs.request(service, [name])

    @fault
    def archive(self, chance: Random) -> str:
        """Archive every event so far, kill the command while it works, and run it again."""
        environment = self._rig.processes["beat"].environment
        child = Child("archive", self._rig.folder / "run", (*PROJECTIONS, "archive", "--days", "0"), environment)
        before, share = self._packed(), chance.random()
        child.launch()
        eventually(lambda: not child.running or self._packed() > before, _ARCHIVE_SECONDS)
        sleep(share / 5)
        outcome = "killed at work" if child.running else "ended by itself"
        child.kill()
        self._request(partial(archiving.archive, self._rig.service, 0))
        return f"{outcome}, and run again"

    @fault
    def damage_and_rebuild(self, chance: Random) -> str:
        """Corrupt a row and rebuild its user, so that a rebuild has something to write."""
        user, service = f"usr_{chance.randint(1, USERS)}", self._rig.service
        self._rig.insist(partial(self._damage, user))
        self._request(partial(rebuild_jobs.request, service, ["progress"], user))
        return user

    @fault
    def change_lanes(self, chance: Random) -> str:
        """Give a projector from 1 to 7 lanes."""
        projectors = self._rig.service.registry.projectors.values()
        name, lanes = chance.choice([one.name for one in projectors if not one.inline]), chance.choice(_LANES)
        self._request(partial(control.set_lanes, self._rig.service, name, lanes))
        return f"{name} to {lanes}"

    @fault
    def fail_bigquery(self, chance: Random) -> str:
        """Fail several BigQuery requests with errors, quotas, dropped connections or lost replies."""
        errors = {kind: chance.randint(1, 6) for kind in chance.sample(_BIGQUERY_ERRORS, 3)}
        for kind, times in errors.items():
            self._rig.bigquery.fail(kind, times)
        return ", ".join(f"{kind} x{times}" for kind, times in errors.items())

    @fault
    def kill_mid_request(self, chance: Random) -> str:
        """Kill the workers that are waiting for an answer from BigQuery."""
        bigquery, port = self._rig.bigquery, urlsplit(self._rig.bigquery.url).port
        bigquery.fail("hang", times=1)
        hanging = bigquery.hanging.wait(gates.CATCH_SECONDS)
        senders = gates.talking_to(port, self._workers())
        for worker in senders:
            worker.kill()
        bigquery.heal()
        for worker in senders:
            worker.start()
        names = " and ".join(sorted(worker.name for worker in senders))
        return f"{names}, waiting for BigQuery" if hanging and senders else _MISSED

    def _black_hole(self, server: str) -> str:
        self._rig.proxies[server].lose_connections()
        sleep(_SILENT_SECONDS)
        return "every open connection is silent from now on"

    def _workers(self) -> list[Child]:
        return [one for name, one in self._rig.processes.items() if name.startswith("worker") and one != self._frozen]

    def _in_a_lane(self) -> gates.Caught | None:
        return gates.catch(self._rig, self._workers(), gates.Gate.LANE)

    def _kill_in_an_append(self, children: list[Child], chance: Random) -> str:
        caught = gates.catch(self._rig, children, gates.Gate.APPEND)
        if caught and (committed := chance.random() < 0.5):
            gates.let_commit(self._rig, caught)
        _crash(caught.child if caught else children[0], chance)
        return _MISSED if not caught else "just after a commit" if committed else "holding the append lock"

    def _packed(self) -> int:
        with suppress(Outage):
            return archive.through(self._rig.service.database)
        return 0

    def _damage(self, user: str) -> None:
        self.damaged_rows += self._rig.service.database.run(_DAMAGE, [user]).rowcount

    def _request(self, request: Callable[[], object]) -> None:
        self.requests.append(self._rig.in_background(partial(self._rig.insist, request)))


def _crash(child: Child, chance: Random) -> str:
    child.kill()
    sleep(seconds := chance.uniform(*_DOWN_SECONDS))
    child.start()
    return f"kill -9, started again after {seconds:.1f} s"
