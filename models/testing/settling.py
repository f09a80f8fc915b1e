"""Applies voids, amendments and merges to a list of events, as the journal and a refold do together."""

from collections import defaultdict
from collections.abc import Sequence

from models.events.corrections import CORRECTIONS, Correction, Merged, Voided, corrected, in_effect
from models.events.devices import may_correct
from models.events.merges import Merge, People
from models.events.message import Entry
from models.events.parsed import Parsed
from models.projection.driver import counted
from models.projection.projector import Projector


def has_corrections(journal: Sequence[Parsed]) -> bool:
    return any(type(parsed.event) in CORRECTIONS for parsed in journal)


def people_of(journal: Sequence[Parsed]) -> People:
    trusted = (one for one in journal if one.device_mark is None)
    voided = {(one.ordering_key, one.event.voided_event_id) for one in trusted if isinstance(one.event, Voided)}
    return People((Merge.of(one.event) for one in journal if isinstance(one.event, Merged)), voided)


def settled(journal: Sequence[Parsed], projector: Projector) -> list[Entry]:
    """The events that the projector folds once corrections are applied, in journal order."""
    people, targets = people_of(journal), defaultdict(list)
    entries = [Entry(at, people.resolved(one.ordering_key), one.event_type, one.text) for at, one in enumerate(journal)]
    for one, entry in zip(journal, entries, strict=True):
        if type(one.event) not in CORRECTIONS:
            targets[entry.ordering_key, one.event.event_id].append(entry.position)
    effect = in_effect(
        Correction(
            entry.ordering_key, target, one.event.time_stamp, one.amended_type, one.text, one.device_mark is not None
        )
        for one, entry in zip(journal, entries, strict=True)
        for target in targets.get((entry.ordering_key, one.target_id or ""), ())
        if may_correct(one.device_mark, journal[target].event_type)
    )
    found = corrected(sorted(entries, key=lambda entry: entry.ordering_key), effect, projector.event_types or ())
    keys = {key for (key, _), positions in targets.items() if len(positions) > 1}
    kept = list(counted(projector, found, keys))
    places = sorted((one.ordering_key, one.position) for one in kept)  # Tied events may have changed places.
    return [one for _, one in sorted(zip(places, kept, strict=True), key=lambda pair: pair[0][1])]
