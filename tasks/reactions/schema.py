"""The reactions' tables."""

import sqlalchemy as sa
from sqlalchemy import BigInteger, Boolean, CheckConstraint, Column, Index, Integer, Table, Text, func
from sqlalchemy.dialects.postgresql import JSONB

from tasks.db.schema import ID, TIME, key, metadata, required, serial

_POSITION = sa.text("(NULLIF(current_setting('projections.position'::text, true), ''::text))::bigint")

# Whoever writes a reaction's `planned` or `settled` locks its row here first.
Table(
    "reactions",
    metadata,
    key("name", ID),
    required("kind", Text),
    required("source", ID),
    required("version", Integer),
    required("paused", Boolean, "false"),
    Column("backfill_after", Text),  # While the table's rows are being read: '', and then the last one's key.
    required("stamp", BigInteger, "0"),  # The last version that a mirror gave.
    # The ids of the messages in flight, the first of each key. They remain after a crash.
    Column("sending", sa.ARRAY(BigInteger)),
    required("failures", Integer, "0"),  # Only releases use this and the next two.
    Column("retry_at", TIME),
    Column("last_error", Text),
    required("counters", JSONB, "{}"),
    required("history_through", BigInteger, "0"),  # The journal's head when it was first deployed.
)
# A quiet state is no news: the row as it was before a change, or as a rebuild wrote it.
Table(
    "row_states",
    metadata,
    key("reaction", ID),
    Column("id", BigInteger, sa.Identity(always=True), primary_key=True),
    required("ordering_key", ID),
    required("state", Text),
    required("deleted", Boolean),
    required("quiet", Boolean),
    required("changed_at", TIME, func.now()),
    Column("trace", Text),
    Column("steps", Text),  # States that the row goes through in the next write, as JSON pairs of `position` and state.
    Column("position", BigInteger, server_default=_POSITION),  # Of the last event in the write that is not history.
)
# With an empty name it stands for the row itself: one that a mirror must send, or on which `messages` failed.
# A dead letter has no `due_at`.
Table(
    "planned",
    metadata,
    serial(),
    required("reaction", ID),
    required("ordering_key", ID),
    required("row_digest", sa.Uuid),
    required("name", ID),
    required("body", Text),
    Column("at", TIME),
    Column("until", TIME),
    Column("due_at", TIME),
    required("attempts", Integer, "0"),
    Column("retry_at", TIME),
    Column("error", Text),
    Column("dead_letter_id", BigInteger),
    Column("trace", Text),
    Index("planned_by_row", "ordering_key", "row_digest", "reaction", "name", unique=True),
    Index("planned_by_time", "reaction", "due_at", "id"),
    Index("planned_failing", "reaction", "retry_at", postgresql_where=sa.text("retry_at IS NOT NULL")),
)
Table(
    "settled",
    metadata,
    key("ordering_key", ID),
    key("reaction", ID),
    key("name", ID),
    required("outcome", Text),
    CheckConstraint("outcome IN ('sent', 'passed', 'expired', 'discarded')"),
    required("settled_at", TIME, func.now()),
)
# The messages that a receiver may have seen under this key's id, and that have no outcome yet.
Table(
    "attempted",
    metadata,
    key("ordering_key", ID),
    key("reaction", ID),
    key("name", ID),
    required("attempted_at", TIME, func.now()),
)
