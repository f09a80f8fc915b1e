"""The journal's tables."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    SmallInteger,
    Table,
    Text,
    Uuid,
    column,
    func,
)
from sqlalchemy.dialects.postgresql import ARRAY, JSONB

from tasks.db.schema import ID, TIME, key, metadata, only_row, required, serial

# Accepted events. `data` is the plain form, and `original` the message's bytes if they differ from it.
# `attributes` is JSON as text, because jsonb refuses NUL.
Table(
    "journal",
    metadata,
    key("position", BigInteger),
    required("received_at", TIME),
    required("slot", SmallInteger),
    required("event_id", ID),
    required("event_type", ID),
    required("ordering_key", ID),
    Column("attributes", Text),
    required("data", LargeBinary),
    Column("original", LargeBinary),
    Column("refolds", Boolean),  # See `Entry`.
    Column("history", Boolean),  # See `Entry`.
    Index("journal_by_key", "ordering_key", "position"),
    # Ids are random, so appends slow down once this index outgrows the cache. Digests keep it small (`lookup.WITH_ID`).
    Index("journal_by_digest", func.hashtext(column("event_id")), func.hashtext(column("ordering_key"))),
    Index(
        "journal_merges",
        "ordering_key",
        "position",
        postgresql_where="event_type IN ('projections.Merged', 'projections.Moved')",
    ),
)
# The archive. `offsets` are the events' positions, counted from `first`. See `tasks.journal.segments`.
Table(
    "segments",
    metadata,
    serial(),
    required("first", BigInteger),
    required("last", BigInteger),
    required("slot", SmallInteger),
    required("ordering_key", ID),
    required("offsets", ARRAY(Integer)),
    required("data", LargeBinary),
    Index("segments_by_key", "ordering_key", "first"),
    Index("segments_by_position", "first"),
)
# Finds an archived event's segment by its id. Rows may repeat, so it has no primary key; the replica identity is FULL.
Table(
    "archived_ids",
    metadata,
    required("digest", BigInteger),
    required("segment", BigInteger),
    Index("archived_ids_by_digest", "digest", "segment"),
)
# It has no foreign key, because the work that waits for a segment must also be retried after the segment is deleted.
Table("damaged_segments", metadata, key("id", BigInteger))
# The last position. Locking this row is the append lock. `rewrites` rises whenever stored events change.
Table(
    "head",
    metadata,
    *only_row(),
    required("position", BigInteger, "0"),
    required("has_tombstones", Boolean, "false"),
    required("tallies", JSONB, "{}"),
    required("rewrites", BigInteger, "0"),
    required("has_aliases", Boolean, "false"),
    required("awaits_targets", Boolean, "false"),
    required("archived_through", BigInteger, "0"),
    required("erasures", BigInteger, "0"),  # Rises when an erasure or `events redact` has removed data.
)
# Voids and amendments. `target` is NULL until the target arrives. `event_type` is the amended type, NULL for a void.
# If several events of the key have the id, the correction has a row for each, counted by `number` from 0.
Table(
    "corrections",
    metadata,
    Column("position", ForeignKey("journal.position", ondelete="CASCADE"), primary_key=True),
    Column("number", Integer, primary_key=True, server_default="0"),
    required("ordering_key", ID),
    required("target_id", ID),
    Column("target", BigInteger),
    required("stamp", ID),
    Column("event_type", ID),
    required("noticed", Boolean, "false"),  # Whether a notice has reported that the correction has no effect.
    Column("device_mark", Text),  # See `models.events.devices`.
    Index("corrections_by_key", "ordering_key", "target_id"),
    Index("corrections_by_target", "target"),
    Index("corrections_waiting", "target_id", postgresql_where="target IS NULL"),
)
# Merged users. `into_key` is the end of the chain, and `position` the journal's head just before the merge.
Table(
    "aliases",
    metadata,
    key("ordering_key", ID),
    required("into_key", ID),
    required("position", BigInteger),
    Index("aliases_by_user", "into_key"),
)
# The highest version received of each aggregate, by the digest of its id, which may hold a user's id.
# The columns from `erased` on are explained in `tasks.journal.gaps`.
Table(
    "aggregates",
    metadata,
    key("digest", Uuid),
    required("highest", Integer),
    required("previous", Integer, "0"),
    Column("erased", ARRAY(Integer)),
    Column("listed", Boolean),
    Column("sender", Uuid),
    Column("trusted", Integer),
)
Table(
    "gaps",
    metadata,
    key("aggregate_id", ID),
    key("missing_to", Integer),
    required("missing_from", Integer),
    required("noticed_at", TIME, func.now()),
    Column("digest", Uuid),  # The aggregate's digest, once the aggregate has an event from a device.
    Column("next_position", BigInteger),  # The event after the gap: NULL until searched for, 0 if not found.
    Index("gaps_by_age", "noticed_at"),
    Index("gaps_unsearched", "noticed_at", postgresql_where="next_position IS NULL"),
)
# See `tasks.journal.expiries`. `problem` says why the last attempt failed.
Table(
    "expiries",
    metadata,
    key("position", BigInteger),
    required("due_at", TIME),
    Column("problem", Text),
    Index("expiries_by_time", "due_at"),
    Index("expiries_failing", "position", postgresql_where="problem IS NOT NULL"),
)
# `policy` is the declared fields and their times, as JSON.
Table("expiry_scan", metadata, *only_row(), required("policy", Text), required("position", BigInteger))
# Erased users; see `tasks.journal.tombstones`. `ordering_key`, `former_keys` and `part_of` are cleared on release.
# `person` is the digest of the key's owner, or NULL if an older release made the tombstone.
Table(
    "tombstones",
    metadata,
    key("digest", Uuid),
    Column("ordering_key", ID),
    Column("finished_at", TIME),
    required("started_at", TIME, func.now()),
    Column("person", Uuid),
    Column("readmitted_at", TIME),
    Column("former_keys", ARRAY(Text)),  # Keys that may have had this key's events before an unmerge.
    Column("part_of", Text),  # The group that the key was erased with, or "inactivity".
    Column("returns_from", TIME),  # For an inactive person, what `readmitted_at` becomes on release.
    Index("tombstones_unfinished", "ordering_key", postgresql_where="ordering_key IS NOT NULL"),
)
# Runs of positions. See `tasks.journal.imports`.
Table(
    "imports",
    metadata,
    key("first", BigInteger),
    required("last", BigInteger),
    required("imported_at", TIME, func.now()),
)
