"""Events' original messages, and rewriting stored events after a reread or a redaction."""

from collections.abc import Collection, Mapping

from models.events.envelope import RESERVED
from models.events.keys import slot_of
from models.events.message import Message
from models.events.parsed import Parsed
from models.events.sources import source_of
from tasks.db import arrays, formats
from tasks.db.database import Statements, Transaction
from tasks.journal import packing, writing
from tasks.journal.stored_text import JournalRow

_REPLACE = f"""
    UPDATE projection_engine.journal stored
    SET original = nullif(coalesce(original, data), convert_to(text, 'UTF8')), data = convert_to(text, 'UTF8'),
        event_type = read.event_type, ordering_key = read.ordering_key, slot = read.slot,
        refolds = CASE WHEN starts_with(read.event_type, '{RESERVED}') THEN true ELSE refolds END
    FROM unnest(%s::bigint[], %s::text[], %s::text[], %s::text[], %s::int[])
        read (position, text, event_type, ordering_key, slot)
    WHERE stored.position = read.position RETURNING stored.position
"""
_OVERWRITE = """
    UPDATE projection_engine.journal stored SET data = decode(new.data, 'hex'), attributes = new.sent, original = NULL
    FROM unnest(%s::bigint[], %s::text[], %s::text[]) new (position, data, sent)
    WHERE stored.position = new.position RETURNING stored.position
"""
_REWRITES = "SELECT rewrites FROM projection_engine.head"
_COUNT_REWRITE = "UPDATE projection_engine.head SET rewrites = rewrites + 1"


def source(event: JournalRow) -> str | None:
    """The event's CloudEvents source. Few events have one, so a text search avoids parsing the others."""
    sent = (event.text, event.attributes or "", bytes(event.original or b"").decode(errors="replace"))
    return source_of(event.message) if any("source" in one.lower() for one in sent) else None


def replace(tx: Transaction, events: Mapping[int, Parsed], deleted: Collection[int]) -> list[int]:
    """Store reread events by position, and delete those at `deleted`. It needs the append lock.

    Returns the positions that were replaced, which leaves out any event that was erased meanwhile.
    """
    rows = [(at, one.text, one.event_type, one.ordering_key, slot_of(one.ordering_key)) for at, one in events.items()]
    formats.require(tx, "stored events were reread")
    count_rewrite(tx)
    packing.unpack(tx, [*events, *deleted])
    writing.withdraw(tx, *deleted)
    return tx.values(_REPLACE, arrays.columns(rows)) if rows else []


def overwrite(tx: Transaction, messages: Mapping[int, Message]) -> None:
    """Store redacted plain forms by position, and drop their originals. It needs the append and archive locks."""
    count_rewrite(tx)
    new = {at: (one.data, writing.attributes_text(one.attributes)) for at, one in messages.items()}
    done = tx.values(_OVERWRITE, arrays.columns((at, data.hex(), sent) for at, (data, sent) in new.items()))
    packing.overwrite(tx, {at: new[at] for at in new.keys() - done})


def count_rewrite(tx: Transaction) -> None:
    """Record that stored events have changed. It needs the append lock."""
    tx.run(_COUNT_REWRITE)


def rewrites(tx: Statements) -> int:
    """A counter of changes to stored events. Anything folded before it last rose may be out of date."""
    return int(tx.value(_REWRITES))
