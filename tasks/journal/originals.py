"""The messages that stored events came in: their source, and storing what a reread or a redaction makes of them."""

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
    """The CloudEvents source. Few events have one, so the others are not read."""
    sent = (event.text, event.attributes or "", bytes(event.original or b"").decode(errors="replace"))
    return source_of(event.message) if any("source" in one.lower() for one in sent) else None


def replace(tx: Transaction, events: Mapping[int, Parsed], deleted: Collection[int]) -> list[int]:
    """By position, under the append lock. Returns those that were replaced, which an erased one is not."""
    rows = [(at, one.text, one.event_type, one.ordering_key, slot_of(one.ordering_key)) for at, one in events.items()]
    formats.require(tx, "stored events were reread")
    count_rewrite(tx)
    packing.unpack(tx, [*events, *deleted])
    writing.withdraw(tx, *deleted)
    return tx.values(_REPLACE, arrays.columns(rows)) if rows else []


def overwrite(tx: Transaction, messages: Mapping[int, Message]) -> None:
    """By position, under the append lock and the archive's. Each is the plain form, and no original is kept."""
    count_rewrite(tx)
    new = {at: (one.data, writing.attributes_text(one.attributes)) for at, one in messages.items()}
    done = tx.values(_OVERWRITE, arrays.columns((at, data.hex(), sent) for at, (data, sent) in new.items()))
    packing.overwrite(tx, {at: new[at] for at in new.keys() - done})


def count_rewrite(tx: Transaction) -> None:
    """Under the append lock."""
    tx.run(_COUNT_REWRITE)


def rewrites(tx: Statements) -> int:
    """Whatever was folded from the journal before this number last changed may be out of date."""
    return int(tx.value(_REWRITES))
