"""An operator's merges and unmerges. They only append corrections, as any publisher could."""

from typing import Any, NotRequired

from typing_extensions import TypedDict

from models.events.corrections import MERGED, VOIDED
from models.events.keys import is_placeholder, user_of
from models.events.merges import ERASED_KEY, INACTIVE_KEY
from models.events.merges import Merge as StoredMerge
from tasks.audit import actions
from tasks.db.arguments import key_of_user, named
from tasks.db.errors import NotFound, Problem
from tasks.ingest import intake
from tasks.journal import aliases, entries, merges, tombstones
from tasks.operations import correcting
from tasks.queries import standing
from tasks.runtime.service import Service


class Merge(TypedDict):
    into_user_id: str
    events: int
    events_there: int
    near: list[str]  # Similar known ids, if a given id has no events or has a space at either end.
    done: bool
    position: NotRequired[int]
    already: NotRequired[bool]  # The users were merged before this request.


class Unmerge(TypedDict):
    from_user_id: str  # The user that the events counted for.
    merges: int
    into_user_ids: list[str]  # The users that the voided merges name.
    done: bool
    position: NotRequired[int]


def merge_forecast(service: Service, user_id: str, into_user_id: str) -> Merge:
    """What the merge would do. Raises `Problem` if the merge is not possible."""
    database, old, into = service.database, key_of_user(user_id), key_of_user(into_user_id)
    if old == into:
        raise Problem("name two different users")
    if placeholders := list(filter(is_placeholder, (user_id, into_user_id))):
        raise Problem(f"{placeholders[0]!r} is a placeholder that several people may share, so it cannot be merged")
    if gone := tombstones.erased(database, [old, into]):
        raise Problem(f"{named(min(gone))} was erased")
    owner, final = map(aliases.of_keys(database, [old, into]).resolved, (old, into))
    cannot = f"{named(old)} cannot be merged into {named(into)}"
    if final == old:
        raise Problem(f"{cannot}, who is already merged into them; that would close a circle")
    if owner not in (old, final):
        raise Problem(
            f"{cannot}, because they are already merged into {named(owner)}; undo that with `projections unmerge`"
        )
    moving, present = (standing.count_events(service, key) for key in (old, final))
    if not moving and not present:
        raise NotFound(f"the journal has no events of {named(old)} or of {named(final)}; check the ids")
    done = owner == final
    doubtful = [one for one, events in ((user_id, moving), (into_user_id, present)) if not events or one != one.strip()]
    near = [] if done else [one for given in doubtful for one in standing.near(service, given)]
    return Merge(
        into_user_id=str(user_of(final)), events=0 if done else moving, events_there=present, near=near, done=done
    )


def merge(service: Service, user_id: str, into_user_id: str, reason: str | None = None) -> Merge:
    with actions.recording(service, "merge", user_id=user_id, into_user_id=into_user_id, reason=reason) as entry:
        if (found := merge_forecast(service, user_id, into_user_id))["done"]:
            return found | {"position": entries.head(service.database), "already": True}
        sent = {"event_type": MERGED, "occurred_at": service.now(), "user_id": user_id, "into_user_id": into_user_id}
        position = _append(service, [sent], correcting.attribution(reason, entry.who), "merged")
        if not merge_forecast(service, user_id, into_user_id)["done"]:
            raise Problem("the merge was stored, but another correction has undone it; see `projections events list`")
        entry.count({"events": found["events"]})
    return found | {"done": True, "position": position}


def _append(service: Service, events: list[dict[str, Any]], attributed: dict[str, str | None], verb: str) -> int:
    if (receipt := intake.append(service, correcting.as_messages(events, attributed))).accepted < len(events):
        cause = receipt.rejections[0].reason if receipt.rejections else "the user was erased"
        raise Problem(f"nothing was {verb}: {cause}")
    return receipt.position


def _to_undo(service: Service, key: str) -> tuple[Unmerge, list[StoredMerge]]:
    """The forecast, and all of the user's own merges. A later merge takes effect when an earlier one is voided."""
    with service.database.transaction(snapshot=True) as tx:
        plan = merges.plan(tx, service.registry.parser, [key])
    own = [one for one in plan.people.standing if one.old == key]
    if plan.before[key] == key:
        if guests := sorted(one for one, owner in plan.before.items() if owner == key != one):
            some = ", ".join(repr(user_of(one)) for one in guests[:5]) + (", ..." if len(guests) > 5 else "")
            raise Problem(f"{named(key)} is merged into nobody; unmerge one of the ids merged into them: {some}")
        raise Problem(f"{named(key)} is not merged into anyone")
    into = dict.fromkeys(str(user_of(one.into)) for one in own if one.into not in (ERASED_KEY, INACTIVE_KEY))
    return Unmerge(from_user_id=str(user_of(plan.before[key])), merges=len(own), into_user_ids=[*into], done=False), own


def unmerge_forecast(service: Service, user_id: str) -> Unmerge:
    """What the unmerge would do. Raises `Problem` if the user is not merged."""
    return _to_undo(service, key_of_user(user_id))[0]


def unmerge(service: Service, user_id: str, reason: str | None = None) -> Unmerge:
    """Void the user's merges. Their events return to them, with the events of the ids that were merged into them."""
    with actions.recording(service, "unmerge", user_id=user_id, reason=reason) as entry:
        (found, own), now = _to_undo(service, key := key_of_user(user_id)), service.now()
        sent = {"event_type": VOIDED, "occurred_at": now, "user_id": user_id}
        # Void the latest merge first, so that it does not take effect when an earlier merge is voided.
        voids = [sent | {"voided_event_id": one.event_id} for one in reversed(own)]
        if not voids:
            raise Problem(
                f"no merge in the journal explains the alias of {named(key)}; run `projections verify --repair`"
            )
        position = _append(service, voids, correcting.attribution(reason, entry.who), "unmerged")
        if (owner := aliases.resolved(service.database, key)) != key:
            raise Problem(f"the merges were voided, but another has since merged {named(key)} into {named(owner)}")
        entry.count(found)
    return found | {"done": True, "position": position}
