"""Deciding which merges take effect, and which user each key ends up with. Arrival order makes no difference."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from models.events.corrections import ERASED, INACTIVE, Merged
from models.events.keys import user_key
from models.events.notices import MERGE_CIRCLE, MERGED_BEFORE, Notice

ERASED_KEY, INACTIVE_KEY = user_key(ERASED), user_key(INACTIVE)


class Merge(NamedTuple):
    stamp: str  # The merge event's `time_stamp`.
    old: str  # An ordering key, as is `into`.
    into: str
    event_id: str

    @classmethod
    def of(cls, event: Merged) -> "Merge":
        return cls(event.time_stamp, user_key(event.user_id), user_key(event.into_user_id), event.event_id)


class Aliases:
    """Maps each merged key to the key that it was merged into."""

    def __init__(self, known: Iterable[tuple[str, str]] = ()) -> None:
        self._into = dict(known)

    def resolved(self, key: str) -> str:
        chain = []
        while key in self._into:
            chain.append(key)
            key = self._into[key]
        self._into.update(dict.fromkeys(chain, key))  # So that a long chain is walked only once.
        return key


class People(Aliases):
    """The result of applying merges in time order.

    `voided` holds each void's key as sent and its target's id. A user who is merged into one of the `erased` keys keeps
    their own key, and is listed in `to_erase`.
    """

    def __init__(
        self, merges: Iterable[Merge], voided: Collection[tuple[str, str]] = (), erased: Collection[str] = ()
    ) -> None:
        super().__init__()
        self.standing = sorted(
            one for one in merges if (one.old, one.event_id) not in voided and one.into != INACTIVE_KEY
        )
        self.in_effect: dict[str, Merge] = {}  # By the key that it merges.
        self.to_erase: set[str] = set()
        for merge in self.standing:
            if merge.old not in self.in_effect and self.resolved(merge.into) != merge.old:
                self.in_effect[merge.old] = merge
                if merge.into == ERASED_KEY or merge.into in erased:
                    self.to_erase.add(merge.old)
                else:
                    self._into[merge.old] = merge.into

    def why_no_effect(self, merge: Merge) -> Notice:
        """The notice for a merge that is not voided, but has no effect."""
        return MERGED_BEFORE if self.in_effect.get(merge.old, merge) < merge else MERGE_CIRCLE
