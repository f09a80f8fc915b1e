"""Messages of merged users: which count as sent, and which id each keeps.

Records stay under the key that they were made for, and are joined through the current aliases. So an unmerge has
nothing to undo.
"""

from collections import defaultdict
from collections.abc import Collection

from tasks.db import arrays
from tasks.journal import aliases
from tasks.reactions.outbox import Outbox, Planned

_ATTEMPTED = """
    SELECT key, wanted FROM unnest(%s::text[], %s::text[]) pairs (key, wanted), LATERAL (
        SELECT attempted_at FROM projection_engine.attempted
        WHERE (ordering_key, reaction, name) = (key, %s, wanted) LIMIT 1
    ) found ORDER BY attempted_at DESC, key
"""
_ATTEMPT = """
    INSERT INTO projection_engine.attempted (reaction, ordering_key, name)
    SELECT %s, * FROM unnest(%s::text[], %s::text[]) ON CONFLICT DO NOTHING
"""

_Pair = tuple[str, str]  # An ordering key and a message's name.


def _of_former_keys(outbox: Outbox, planned: Collection[Planned]) -> dict[_Pair, _Pair]:
    """Maps each message's pair under every key that was merged into its key to its current pair."""
    former = defaultdict[str, list[str]](list)
    for old, into in aliases.merged_into(outbox.tx, {one.ordering_key for one in planned}).items() if planned else ():
        former[into].append(old)
    return {(old, one.name): one.pair for one in planned for old in former[one.ordering_key]}


def settled(outbox: Outbox, planned: Collection[Planned]) -> set[_Pair]:
    """The pairs that already have an outcome. After a merge, what either user was sent counts as sent."""
    pairs = {one.pair: one.pair for one in planned} | _of_former_keys(outbox, planned)
    found, times = outbox.settled(pairs), {one.pair: one.at for one in planned}
    return {pairs[pair] for pair in found if found.covers(pair, times[pairs[pair]])}


def share(outbox: Outbox, sent: Collection[Planned]) -> None:
    """Records sent messages under the merged keys too, so that they still count as sent after an unmerge."""
    outbox.settle(_of_former_keys(outbox, sent), "sent")


def first_tried(outbox: Outbox, planned: Collection[Planned]) -> dict[_Pair, _Pair]:
    """For each message, the pair from which its id is made: the pair it was first tried under, or else its own."""
    own = {one.pair: one.pair for one in planned}
    if not (former := _of_former_keys(outbox, planned)):
        return own
    pairs = own | former
    tried = outbox.tx.rows(_ATTEMPTED, [*arrays.columns(pairs), outbox.reaction.name])
    return own | {pairs[pair]: pair for pair in sorted(tried, key=own.__contains__)}  # Later entries win.


def attempt(outbox: Outbox, planned: Collection[Planned]) -> dict[_Pair, str]:
    """Returns the messages' ids. The attempt is recorded before it is made, so that the record survives a crash."""
    if pairs := first_tried(outbox, planned):
        outbox.tx.run(_ATTEMPT, [outbox.reaction.name, *arrays.columns(pairs.values())])
    return {pair: outbox.reaction.id_of(*first) for pair, first in pairs.items()}
