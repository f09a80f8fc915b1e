"""Applying the corrections among some events, as the journal and a refold do between them."""

from collections.abc import Collection, Sequence

from models.events.corrections import CORRECTIONS, Aliases, Correction, Merged, corrected, in_effect
from models.events.keys import user_key
from models.events.message import Entry
from models.events.parsed import Parsed


def has_corrections(journal: Sequence[Parsed]) -> bool:
    return any(type(parsed.event) in CORRECTIONS for parsed in journal)


def settled(journal: Sequence[Parsed], types: Collection[str]) -> list[Entry]:
    """The events of these types that count, in the journal's order. A merge that it would reject raises `Invalid`."""
    aliases = Aliases()
    for parsed in journal:
        if isinstance(parsed.event, Merged):
            aliases.merge(parsed.ordering_key, user_key(parsed.event.into_user_id))
    entries = [
        Entry(at, aliases.resolved(one.ordering_key), one.event_type, one.text) for at, one in enumerate(journal)
    ]
    targets = {
        (entry.ordering_key, one.event.event_id): entry.position
        for one, entry in zip(journal, entries, strict=True)
        if type(one.event) not in CORRECTIONS
    }
    effect = in_effect(
        Correction(entry.ordering_key, target, one.event.time_stamp, one.amended_type, one.text)
        for one, entry in zip(journal, entries, strict=True)
        if (target := targets.get((entry.ordering_key, one.target_id or ""))) is not None
    )
    by_key = sorted(entries, key=lambda entry: entry.ordering_key)
    return sorted(corrected(by_key, effect, types), key=lambda entry: entry.position)
