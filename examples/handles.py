"""Inline: each user's public handle. An event that claims someone else's is rejected."""

from models import Event, Id, Projector, Refused, Row

handles = Projector("handles", inline=True)


class HandleClaimed(Event, frozen=True):
    user_id: Id
    handle: Id


class Handle(Row):
    table = "user_handles"
    unique = (("handle",),)

    user_id: str
    handle: str = ""
    stamp: str = ""


@handles.on
def claimed(event: HandleClaimed, row: Handle) -> None:
    handle = event.handle.casefold()
    if handle in ("admin", "support"):
        raise Refused(f"the handle {handle} is reserved")
    if event.stamp > row.stamp:
        row.handle, row.stamp = handle, event.stamp
