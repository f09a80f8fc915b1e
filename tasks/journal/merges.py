"""The journal's merges and their voids, and the owner that they give each user.

A merge is always stored under its own `user_id`. Its void, like any other event, is stored under that user's owner.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from models.errors import Invalid
from models.events.corrections import ERASED, INACTIVE, MERGED, MOVED, VOIDED, Merged, Voided
from models.events.documents import encoded
from models.events.keys import user_key, user_of
from models.events.merges import ERASED_KEY, INACTIVE_KEY, Merge, People
from models.events.message import Entry
from models.events.parsed import Parsed
from models.events.parsing import Parser
from tasks.db import arrays
from tasks.db.database import Statements
from tasks.journal import aliases, corrections, lookup, tombstones
from tasks.journal.selection import MENTIONS, sought
from tasks.journal.stored_text import ESCAPED, unescaped

OF_A_MERGE = f"event_type IN ('{MERGED}', '{MOVED}')"  # These entries have an index of their own, and never move.
REPAIR = f"{MOVED}:repair"  # The prefix of the id of an entry that a repair leaves.

_OF_KEYS = f"""
    SELECT key, event_id, {ESCAPED} FROM unnest(%s::text[]) key, LATERAL (
        SELECT * FROM projection_engine.journal WHERE ordering_key = key AND {OF_A_MERGE} OFFSET 0
    ) own WHERE event_type = '{MERGED}'
"""
_ENTRIES_AFTER = f"""
    SELECT position, key, event_type, '', refolds, history
    FROM unnest(%s::text[], %s::bigint[]) wanted (key, through), LATERAL (
        SELECT * FROM projection_engine.journal WHERE ordering_key = key AND position > through AND {OF_A_MERGE}
          AND (%s OR NOT starts_with(event_id, '{REPAIR}')) OFFSET 0
    ) later ORDER BY position
"""
_JOINED = f"""
    SELECT ordering_key FROM projection_engine.aliases WHERE into_key = %(key)s AND position < (
        SELECT max(position + 0) FROM projection_engine.journal
        WHERE ordering_key = %(key)s AND position <= %(through)s AND {OF_A_MERGE}
    )
"""
_MAY_NAME = f"""
    SELECT ordering_key, position, {ESCAPED} FROM projection_engine.journal
    WHERE {OF_A_MERGE} AND event_type = '{MERGED}' AND ({MENTIONS} OR position('\\x5c' IN data) > 0)
      AND (ordering_key, position) > (%(key)s, %(after)s) ORDER BY ordering_key, position LIMIT 10000
"""
_REPLACE = "UPDATE projection_engine.journal SET data = %s, original = NULL, attributes = NULL WHERE position = %s"


@dataclass
class Plan:
    """Each key's owner `before`, according to the stored aliases, and `after`, according to the merges."""

    before: dict[str, str]
    after: dict[str, str]
    people: People = field(compare=False)

    @property
    def changed(self) -> dict[str, str]:
        return {key: owner for key, owner in self.after.items() if owner != self.before[key]}


def plan(
    tx: Statements, parser: Parser, keys: Iterable[str], new: Collection[Parsed] = (), begun: Plan | None = None
) -> Plan:
    """Compute the owners of these keys, as they will be once the `new` merges and voids are stored.

    The plan covers every user whom their merges lead to, and all who are merged with those users. Nobody else can be
    affected. `begun` is a plan whose events, including voids, this transaction has already moved.
    """
    merges, before = [Merge.of(one.event) for one in new if isinstance(one.event, Merged)], dict[str, str]()
    reached = {*keys, *(one.named_key for one in new), *(one.into for one in merges)}
    while reached := reached - before.keys() - {ERASED_KEY, INACTIVE_KEY}:
        members = aliases.of_people(tx, reached)
        found = list(_stored(tx, parser, {key: members[key] for key in members.keys() - before.keys()}))
        before, reached = before | members, {one.into for one in found}
        merges += found
    voided = {(one.named_key, one.event.voided_event_id) for one in new if isinstance(one.event, Voided)}
    places = (before | begun.after if begun else before, before)
    naming = {(owners.get(one.old, one.old), one.event_id) for one in merges for owners in places}
    for target_id, text in corrections.voids_naming(tx, naming):
        voided.add((parser.named_key(VOIDED, text) or "", target_id))
    inactive = tombstones.inactive(tx, erased := tombstones.erased(tx, {one.into for one in merges}))
    # A merge into someone who was erased for inactivity has no effect, as it will once `forget_into` has rewritten it.
    people = People((one for one in merges if one.into not in inactive), voided, erased)
    return Plan(before, {key: people.resolved(key) for key in before}, people)


def _stored(tx: Statements, parser: Parser, owners: Mapping[str, str]) -> Iterator[Merge]:
    for key, event_id, text in tx.rows(_OF_KEYS, [arrays.array(owners)]):
        if event := _decoded(parser, text):
            yield Merge.of(event)
        else:  # The merge cannot be decoded, so the user keeps their present owner.
            yield Merge("", key, owners[key], event_id)


def _decoded(parser: Parser, escaped: str) -> Merged | None:
    with suppress(Invalid):
        return event if isinstance(event := parser.codec.decode(MERGED, unescaped(escaped)), Merged) else None
    return None


def ids_under(tx: Statements, keys: Collection[str]) -> set[tuple[str, str]]:
    """The key and id of each merge of these keys."""
    return {(key, event_id) for key, event_id, _ in tx.rows(_OF_KEYS, [arrays.array(keys)])} if keys else set()


def still_merging(tx: Statements, through: Mapping[str, int]) -> set[str]:
    """The keys that have gained or lost events through an entry after their position in `through`."""
    return {entry.ordering_key for entry in unapplied(tx, through, repairs=True)}


def unapplied(tx: Statements, through: Mapping[str, int], *, repairs: bool = False) -> list[Entry]:
    """The `Merged` and `Moved` entries after each key's position, without their text.

    The entries that a repair leaves merge nobody, so they are included only with `repairs`.
    """
    found = tx.rows(_ENTRIES_AFTER, [arrays.array(through), arrays.array(through.values()), repairs])
    return [Entry(*row) for row in found]


def joined(tx: Statements, key: str, through: int) -> list[str]:
    """The keys that were merged into this key by its entries up to a position, and are still merged into it."""
    return tx.values(_JOINED, {"key": key, "through": through})


def into_the_erased(merge: Merged, inactive: Collection[str]) -> bytes:
    """The text of a merge into an erased user, without that user's id or any field that may describe them."""
    kept = {"event_id": merge.event_id, "occurred_at": merge.occurred_at, "user_id": merge.user_id}
    into = INACTIVE if user_key(merge.into_user_id) in inactive else ERASED
    return encoded({"event_type": MERGED, **kept, "into_user_id": into})


def forget_into(tx: Statements, parser: Parser, erased_keys: Collection[str]) -> None:
    """Remove these erased users' ids from other users' merges into them.

    Such a merge is kept, because it takes effect if an earlier merge of its user is voided.
    """
    inactive = tombstones.inactive(tx, erased_keys)
    for position, merge in stored_into(tx, parser, erased_keys):
        tx.run(_REPLACE, [into_the_erased(merge, inactive), position])


def stored_into(tx: Statements, parser: Parser, keys: Collection[str]) -> Iterator[tuple[int, Merged]]:
    """The merges that name one of these keys as `into_user_id`, with their positions."""
    users, key, position = set(filter(None, map(user_of, keys))), "", 0
    while users and (page := tx.rows(_MAY_NAME, {"texts": sought(users), "key": key, "after": position})):
        for _, at, text in page:
            if (merge := _decoded(parser, text)) and merge.into_user_id in users:
                yield at, merge
        key, position, _ = page[-1]


def positions_with_voids(tx: Statements, keys: Collection[str]) -> list[int]:
    """The positions of the merges that involve these keys' people, and of the voids of those merges."""
    owners = aliases.of_people(tx, keys)
    ids = ids_under(tx, owners)
    found = [one.position for one in lookup.identities_under(tx, ids) if one.event_type == MERGED]
    return found + list(corrections.under_keys(tx, {(owners[key], event_id) for key, event_id in ids}))
