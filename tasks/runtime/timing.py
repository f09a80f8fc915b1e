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

    # PostgreSQL
    clock_reading: SecondsOrZero = 5
    """How long a process extrapolates from one reading of the database's clock before it reads the clock again."""

    # Workers and Redis
    heartbeat_interval: Seconds = 2
    """How often a worker or beat sends a heartbeat."""
    heartbeat_silence: Seconds = 8
    """How long after its last heartbeat a process counts as absent."""
    heartbeat_return: Seconds = 3
    """How long heartbeats may be missing after Redis comes back."""
    loop_stall: Seconds = 90
    """How long a process's main loop may stand still before its liveness probe fails."""
    loop_ping: Seconds = 1
    """How often the liveness probe checks for a Redis outage, which also stops the main loop."""
    redis_timeout: Seconds = 1.5
    """The timeout for connecting to Redis, and for each answer."""
    celery_timeout: Annotated[Seconds, Field(gt=1)] = 2
    """The same timeout for Celery's connections. It must be over 1, because Celery's BRPOP blocks for a second."""
    wake_up_pause: SecondsOrZero = 2
    """How long no task is sent after Redis failed to take a task, so that an outage does not slow every append."""
    crash_marker_pause: SecondsOrZero = 5
    """How long no crash marker is written after Redis failed to take a marker."""

    # Tasks
    task_slice: SecondsOrZero = 1
    """How long a task keeps a pool process before it queues up again behind the other tasks."""
    fold_grace: Seconds = 3
    """How long a fold that Python cannot interrupt may run past its `time_limit` before its process is ended."""
    lost_task_check: Seconds = 1
    """How often a worker checks for a runner or a task whose process has died, to start it again."""
    reaction_run: Seconds = 3
    """How long a reaction's task goes on sending before it queues up again."""
    messages_call: Seconds = 2
    """How long one call of a notify's `messages` function may take, unless its `time_limit` is shorter."""
    lane_retry: Seconds = 2
    """How long a lane waits to try again after it met another session's lock."""
    inline_lock_wait: Seconds = 1
    """How long an append waits for an inline projector's tables, or for a correction that a merge is moving. All other
    appends wait meanwhile."""
    append_slice: SecondsOrZero = 1
    """How long an append may hold the append lock before it continues in smaller transactions."""
    link_search: Seconds = 1
    """The time limit of one search of the journal for the events that resolve rejected messages or gaps."""
    waiting_retry: Seconds = 1
    """How often events that wait for a strict projector are tried again."""
    erasure_lock_wait: Seconds = 2
    """How long an erasure waits for a projector's table. All of that projector's lanes wait meanwhile."""
    erasure_wait: SecondsOrZero = 10
    """How long `projections erase` waits for the workers before it reports what is pending."""
    retention_interval: SecondsOrZero = 86400
    """How often beat searches for inactive people, unless `ERASE_INACTIVE_AFTER_DAYS` is shorter."""
    import_grace: SecondsOrZero = 86400
    """How long that search counts an import of old events as activity, since newer events may follow."""
    cache_delay: SecondsOrZero = 0.2
    """The delay before a changed user's cache key is deleted, which lets one task serve many changes."""
    cache_scan_delay: SecondsOrZero = 1
    """The further delay before the cache is scanned for that user's other keys."""

    # The runner
    runner_step: Seconds = 0.1
    """How long a projector may take for a step in the runner before it drops out to tasks of its own. It gets as long
    again for each 1,000 events."""
    runner_tick: Seconds = 1
    """How often the runner renews its leases, polls the journal and admits projectors."""
    runner_lease: Seconds = 3
    """How long after the runner's last renewal appends start to send tasks again."""
    inbox_poll: Seconds = 0.05
    """How often the runner polls the inbox, once an app has used the inbox."""

    # Health
    health_answer: Seconds = 1.6
    """How long `/health` waits for PostgreSQL and Redis."""
    metrics_answer: Seconds = 4.5
    """How long `/metrics` waits for PostgreSQL and Redis."""
    health_stale: SecondsOrZero = 5
    """How old an earlier reading may be for health to use it in place of a reading that is late."""
    lag_degraded: Seconds = 10
    """The lag at which a projector or a reaction is degraded."""
    lag_unhealthy: Seconds = 60
    """The lag at which a projector is unhealthy."""
    lock_held: SecondsOrZero = 3
    """How long a lock may be held before health reports it."""
    work_stalled: Seconds = 300
    """How long background work may wait before health reports it."""
    correction_wait: SecondsOrZero = 86400
    """How long a void or an amendment waits for its target event before it gets a notice."""
    disk_full: Seconds = 30
    """How long health reports a full disk after each such error, before a probe checks for free space."""

    # Commands
    command_give_up: Seconds = 20
    """How long a waiting command gives the workers or PostgreSQL to come back."""
    command_result: Seconds = 120
    """How long a worker may take to answer a command."""
    wait_report: Seconds = 2
    """How often a wait for the projectors checks for missing workers."""
    rebuild_report: Seconds = 5
    """How often `projections rebuild` reports its progress."""

    # HTTP
    http_keep_alive: Seconds = 620
    """How long an idle connection stays open. It should exceed your proxy's idle timeout, which is 600 for Google's
    load balancer."""
    http_headers: Seconds = 10
    """How long a request's headers may take, from their first byte or from the start of the connection."""
    http_read: Seconds = 15
    """How long a request that only reads may take."""
    upload_silence: Seconds = 10
    """How long a request's body may pause."""
    upload_total: Seconds = 120
    """How long a request's whole body may take to arrive."""
    upload_queue: Seconds = 30
    """How long a large body waits for the server to have memory for it."""
    slow_client: Seconds = 10
    """How long a stream's client may read nothing, or hold up one chunk on a full server, before it is dropped."""
    socket_login: Seconds = 5
    """How long a WebSocket's client may take to send its token."""
    table_read: Seconds = 5
    """The statement timeout for a page of a table."""
    row_read: Seconds = 2
    """The statement timeout for the rows that streams follow. Other subscribers wait meanwhile."""
    row_recheck: Seconds = 2
    """The least time between full reads of the rows that streams follow. Those reads make up for lost signals."""
    membership_wait: SecondsOrZero = 1
    """How long a read for a group waits for a change of membership to be applied, before it omits those members."""
    event_search: SecondsOrZero = 2
    """How long a search of the journal runs before it returns a short page and the position to continue from."""

    # Pub/Sub
    pubsub_retry: Seconds = 10
    """How long a call to Pub/Sub is retried during an outage."""
    pubsub_pull: Seconds = 8
    """How long a pull waits for messages."""
    pubsub_call: Seconds = 5
    """The timeout of an ack, of a lease, and of a pull that does not wait."""
    push_hold: SecondsOrZero = 6
    """How long a push waits for a strict projector before it is refused. If the subscription's ack deadline is shorter,
    Pub/Sub delivers the message again meanwhile."""
    push_keys_retry: SecondsOrZero = 10
    """The least time between fetches of Google's signing keys, so that made-up key ids cannot cause many fetches."""
    bridge_lease: Annotated[int, Field(ge=1, le=600)] = 5
    """The lease on pulled messages, after which a killed bridge's messages are redelivered. It is a whole number up to
    600."""
    bridge_renewal: Seconds = 1.5
    """How often the bridge renews its leases."""
    bridge_behind: SecondsOrZero = 1
    """The age at which pulled messages count as a backlog."""
    bridge_gather: SecondsOrZero = 1
    """How long a batch waits to fill during a backlog."""
    bridge_next_pull: SecondsOrZero = 0.1
    """How long such a batch waits for each further pull."""
    bridge_report: Seconds = 3
    """How often a bridge sends a heartbeat."""
    bridge_silence: Seconds = 20
    """How long after its last heartbeat a bridge counts as absent."""
    bridge_last_pull: Seconds = 0.5
    """How long a bridge that is stopping waits for its last pulls."""
    bridge_drain: Seconds = 8
    """How long a bridge may take to stop. Docker and Cloud Run kill a process 10 s after SIGTERM."""

    # BigQuery
    bigquery_slice: Seconds = 2
    """How long the flush starts requests for a table before it records what was sent and claims more rows."""
    bigquery_stuck: Seconds = 3
    """How often the other tables look for new rows while one table's request is slow."""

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
