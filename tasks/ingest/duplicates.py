"""Telling new events from duplicates and conflicts. The caller holds the append lock."""

from collections import defaultdict
from collections.abc import Iterator

from models.documents import same_content
from models.parsing import Parsed
from tasks import arrays
from tasks.database import Transaction
from tasks.entries import PAGE_BYTES

_KNOWN = "SELECT event_id, octet_length(data) FROM projection_engine.journal WHERE event_id = ANY(%s::text[])"
_STORED = """
    SELECT event_id, event_type, convert_from(data, 'UTF8') FROM projection_engine.journal
    WHERE event_id = ANY(%s::text[])
"""


def sort_out(tx: Transaction, valid: list[Parsed]) -> tuple[list[Parsed], list[Parsed], list[Parsed]]:
    """The new events in their order, the duplicates, and the conflicts."""
    first: dict[str, Parsed] = {}
    repeats: dict[str, list[Parsed]] = defaultdict(list)
    for parsed in valid:
        if first.setdefault(parsed.event.event_id, parsed) is not parsed:
            repeats[parsed.event.event_id].append(parsed)
    sizes = dict(tx.rows(_KNOWN, [arrays.array(first)]))
    for event_id in sizes:
        repeats[event_id].insert(0, first.pop(event_id))
    in_batch = [(event_id, first[event_id].event_type, first[event_id].text) for event_id in repeats.keys() - sizes]
    duplicates: list[Parsed] = []
    conflicts: list[Parsed] = []
    for originals in (in_batch, _stored(tx, sizes)):
        for event_id, event_type, text in originals:
            for parsed in repeats[event_id]:
                same = parsed.event_type == event_type and same_content(text, parsed.text)
                (duplicates if same else conflicts).append(parsed)
    return list(first.values()), duplicates, conflicts


def _stored(tx: Transaction, sizes: dict[str, int]) -> Iterator[tuple[str, str, str]]:
    """A page at a time: small messages can repeat the ids of large ones."""
    pages: dict[int, list[str]] = defaultdict(list)
    total = 0
    for event_id, size in sizes.items():
        pages[(total := total + size) // PAGE_BYTES].append(event_id)
    for page in pages.values():
        yield from tx.rows(_STORED, [arrays.array(page)])
