"""The deadlines and intervals that an operator or a test may need to change. `TIMING__NAME` sets one."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import ConfigDict, Field, with_config
from pydantic_settings import NoDecode

from tasks.db.timing import DatabaseTiming, Seconds, SecondsOrZero

# The first of each pair must be the longer, or something would expire while all is well.
_LONGER = (
    ("heartbeat_silence", "heartbeat_interval"),
    ("heartbeat_return", "heartbeat_interval"),
    ("loop_stall", "heartbeat_interval"),
    ("loop_stall", "loop_ping"),
    ("runner_lease", "runner_tick"),
    ("lag_unhealthy", "lag_degraded"),
    ("bridge_lease", "bridge_renewal"),
    ("bridge_silence", "bridge_report"),
    ("bridge_drain", "bridge_last_pull"),
)


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True, kw_only=True)
class Timing:
    """In seconds."""

    database: Annotated[DatabaseTiming, NoDecode] = field(default_factory=DatabaseTiming)
    clock_reading: SecondsOrZero = 5  # How long a process counts on from one reading of the database's clock.

    # Workers, beat and Redis
    heartbeat_interval: Seconds = 2  # Between the heartbeats of a worker or of beat.
    heartbeat_silence: Seconds = 8  # A process counts as absent this long after its last heartbeat.
    heartbeat_return: Seconds = 3  # How long the processes get to announce themselves once Redis is back.
    loop_stall: Seconds = 90  # A main loop that stands still for this long fails its liveness probe.
    loop_ping: Seconds = 1  # Between the probe's checks of Redis, since an outage also stops the loop.
    redis_timeout: Seconds = 1.5  # For a connection to Redis, and for an answer.
    celery_timeout: Annotated[Seconds, Field(gt=1)] = 2  # The same for Celery, whose BRPOP blocks for a second.
    wake_up_pause: SecondsOrZero = 2  # After a failed wake-up, so that a Redis outage does not slow every append.
    crash_marker_pause: SecondsOrZero = 5  # After a failed crash marker, so that it does not slow every batch.

    # Tasks
    task_slice: SecondsOrZero = 1  # How long a task keeps a worker before it queues up again behind the others.
    fold_grace: Seconds = 3  # After its time limit, before a fold that Python cannot interrupt loses its process.
    lost_task_check: Seconds = 1  # Between a worker's checks for a pool process or a runner that has died.
    reaction_run: Seconds = 3  # How long a reaction's task goes on sending before it queues up again.
    messages_call: Seconds = 2  # The most for one call of a notify's `messages`. Its other rows wait meanwhile.
    lane_retry: Seconds = 2  # Until a lane that met someone else's lock tries again.
    inline_lock_wait: Seconds = 1  # For an inline projector's tables. All other appends wait meanwhile.
    append_slice: SecondsOrZero = 1  # An append that has held the lock for this long goes on in smaller transactions.
    link_search: Seconds = 1  # For each search that links rejected messages or gaps to the journal's events.
    waiting_retry: Seconds = 1  # Between the tries of events that wait for a strict projector.
    erasure_lock_wait: Seconds = 2  # For a table in an erasure. All of the projector's lanes wait meanwhile.
    erasure_wait: SecondsOrZero = 10  # For the workers' part of an erasure, before it is reported as pending.
    retention_interval: SecondsOrZero = 86400  # Between beat's searches for inactive people.
    import_grace: SecondsOrZero = 86400  # To those, a newer import is activity, since the rest of it may be to come.
    cache_delay: SecondsOrZero = 0.2  # Before cache keys are deleted, so that one task serves many changes.
    cache_scan_delay: SecondsOrZero = 1  # The same for the scan of the cache.

    # The runner
    runner_step: Seconds = 0.1  # A projector that takes longer for a small batch drops out to tasks of its own.
    runner_tick: Seconds = 1  # Between its renewals of the leases. It then also polls, and admits projectors.
    runner_lease: Seconds = 3  # Appends send tasks again this long after the last renewal.
    inbox_poll: Seconds = 0.05  # Between its looks at the inbox, once an app has used that.

    # Health
    health_answer: Seconds = 1.6  # How long /health waits for its inputs, so that it answers within 2 s.
    metrics_answer: Seconds = 4.5  # The same for /metrics.
    health_stale: SecondsOrZero = 5  # A busy server can be late with one reading, and one this recent is used instead.
    lag_degraded: Seconds = 10  # The lag at which a projector or a reaction is degraded.
    lag_unhealthy: Seconds = 60  # The lag at which a projector is unhealthy.
    lock_held: SecondsOrZero = 3  # A lock is reported once it has been held for this long.
    work_stalled: Seconds = 300  # Background work is reported once it has waited for this long.
    correction_wait: SecondsOrZero = 86400  # A correction gets a notice once it has waited this long for its target.
    disk_full: Seconds = 30  # A full disk is reported for this long after each error, before a probe looks for room.

    # Commands
    command_give_up: Seconds = 20  # How long a command that waits gives the workers or the database to come back.
    command_result: Seconds = 120  # How long a worker may take to answer a command.
    wait_report: Seconds = 2  # Between the checks for missing workers in a wait for the projectors.
    rebuild_report: Seconds = 5  # Between the reports of `projections rebuild`.

    # HTTP
    http_keep_alive: Seconds = 620  # Proxies must close first, and Google's load balancer does so after 600 s.
    http_headers: Seconds = 10  # For a request's headers, from their first byte or from the start of the connection.
    http_read: Seconds = 15  # How long a request that only reads may take.
    upload_silence: Seconds = 10  # How long a request's body may pause.
    upload_total: Seconds = 120  # How long it may take in all.
    upload_queue: Seconds = 30  # How long a large body waits for room among the others.
    slow_client: Seconds = 10  # A stream's client that takes nothing for this long is dropped.
    socket_login: Seconds = 5  # How long a WebSocket's client may take to send its token.
    table_read: Seconds = 5  # The statement timeout for a page of a table.
    row_read: Seconds = 2  # The same for followed rows, whose other subscribers wait meanwhile.
    row_recheck: Seconds = 2  # The least time between whole reads of followed rows, which make up for lost signals.
    membership_wait: SecondsOrZero = 1  # For a change of a group's members to be applied, before they are left out.
    event_search: SecondsOrZero = 2  # A search of the journal then returns what it has, and where to go on.

    # Pub/Sub
    pubsub_retry: Seconds = 10  # How long a call is retried through an outage.
    pubsub_pull: Seconds = 8  # How long a pull waits for messages.
    pubsub_call: Seconds = 5  # The timeout of an ack, a lease, or a pull that does not wait.
    push_hold: SecondsOrZero = 6  # How long a push waits for a strict projector. Keep it below the ack deadline.
    push_keys_retry: SecondsOrZero = 10  # Between fetches of Google's keys, so that made-up key ids cannot cause many.
    bridge_lease: Annotated[int, Field(ge=1, le=600)] = 5  # A killed bridge's messages are redelivered after this long.
    bridge_renewal: Seconds = 1.5  # Between renewals of the leases.
    bridge_behind: SecondsOrZero = 1  # Messages that are at least this old when pulled count as a backlog.
    bridge_gather: SecondsOrZero = 1  # How long a backlog's batch waits to fill.
    bridge_next_pull: SecondsOrZero = 0.1  # How long it waits for each further pull.
    bridge_report: Seconds = 3  # Between a bridge's heartbeats.
    bridge_silence: Seconds = 20  # A bridge counts as absent this long after its last heartbeat.
    bridge_last_pull: Seconds = 0.5  # At shutdown, a pull that takes longer is assumed to have no messages.
    bridge_drain: Seconds = 8  # The time for a shutdown. Docker and Cloud Run kill a process 10 s after SIGTERM.

    # BigQuery
    bigquery_turn: Seconds = 2  # After this long a table records what it has sent, and claims rows again.
    bigquery_stuck: Seconds = 3  # While one table is slow, the others look for new rows this often.

    def __post_init__(self) -> None:
        for longer, shorter in _LONGER:
            if getattr(self, longer) <= getattr(self, shorter):
                raise ValueError(f"TIMING__{longer.upper()} must be longer than TIMING__{shorter.upper()}")

    def variables(self) -> dict[str, str]:
        """The environment variables that give this timing: one for each value that is not the default."""
        defaults = Timing().by_variable()
        return {name: str(value) for name, value in self.by_variable().items() if value != defaults[name]}

    def by_variable(self) -> dict[str, float]:
        values = {f"database__{name}": value for name, value in vars(self.database).items()} | vars(self)
        return {f"TIMING__{name.upper()}": value for name, value in values.items() if name != "database"}
