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
    Column("backfill_after", Text),  # The backfill's cursor: '' at first, then the last key read, then NULL.
    required("stamp", BigInteger, "0"),  # The last `RowChange.version` that a mirror was given.
    # The ids of the messages in flight, the first of each key. They remain after a crash.
    Column("sending", sa.ARRAY(BigInteger)),
    required("failures", Integer, "0"),  # Only older releases use this column and the next two.
    Column("retry_at", TIME),
    Column("last_error", Text),
    required("counters", JSONB, "{}"),
    required("history_through", BigInteger, "0"),  # The journal's head when the reaction was first deployed.
)
# `quiet` marks a baseline state, which sends no message: the row before a change, or as history or a rebuild wrote it.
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
    Column("steps", Text),  # The row's intermediate states in the next write, as JSON pairs of a position and a state.
    # The position of the write's last event that is not history.
    Column("position", BigInteger, server_default=_POSITION),
)
# Work to send. An entry with an empty name stands for a whole row: one that a mirror must send, or one on which
# `messages` failed. A dead letter has no `due_at`.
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
# Messages without an outcome that a receiver may already have seen, under the id that is made from this key.
Table(
    "attempted",
    metadata,
    key("ordering_key", ID),
    key("reaction", ID),
    key("name", ID),
    required("attempted_at", TIME, func.now()),
)
