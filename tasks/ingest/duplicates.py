"""Telling new events from duplicates and conflicts. The caller holds the append lock."""

from collections import defaultdict
from contextlib import suppress
from itertools import chain

from models.errors import Invalid
from models.events.parsed import Parsed
from models.events.parsing import Parser
from models.events.sameness import is_duplicate
from tasks.db.database import Transaction
from tasks.journal import lookup, originals
from tasks.journal.stored_text import Whole


def sort_out(tx: Transaction, parser: Parser, valid: list[Parsed]) -> tuple[list[Parsed], list[Parsed], list[Parsed]]:
    """The new events in their order, the duplicates, and the conflicts."""
    first: dict[str, Parsed] = {}
    repeats: dict[str, list[Parsed]] = defaultdict(list)
    for parsed in valid:
        if first.setdefault(parsed.event.event_id, parsed) is not parsed:
            repeats[parsed.event.event_id].append(parsed)
    pages = lookup.pages_of_ids(tx, first)
    for event_id in chain(*pages):
        repeats[event_id].insert(0, first.pop(event_id))
    in_batch = [(event_id, first[event_id]) for event_id in repeats if event_id in first]
    stored = ((one.event_id, one) for page in pages for one in lookup.with_ids(tx, page))
    duplicates, conflicts = list[Parsed](), list[Parsed]()
    for event_id, original in chain[tuple[str, Parsed | Whole]](in_batch, stored):
        for parsed in repeats[event_id]:
            same = is_duplicate(parser.codec, parsed, original.event_type, original.text)
            same = same or (isinstance(original, Whole) and _is_duplicate_as_read_today(tx, parser, parsed))
            (duplicates if same else conflicts).append(parsed)
    return list(first.values()), duplicates, conflicts


def _is_duplicate_as_read_today(tx: Transaction, parser: Parser, parsed: Parsed) -> bool:
    """The stored event may have been read with other readers or settings, and a redelivery is no conflict."""
    with suppress(Invalid):
        if stored := originals.with_id(tx, parsed.event.event_id):
            today = parser.parse(stored.message)
            return is_duplicate(parser.codec, parsed, today.event_type, today.text)
    return False
