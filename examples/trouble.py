"""Time order: the items that a user has missed every time since they last got them right."""

from datetime import datetime

from models import Delete, ItemRecalled, Projector, Row

trouble = Projector("trouble", time_order=True)


class TroubleItem(Row):
    table = "trouble_items"

    user_id: str
    item_id: str
    misses: int = 0
    since: datetime | None = None


@trouble.on
def recalled(event: ItemRecalled, item: TroubleItem) -> Delete | None:
    if event.successful:
        return Delete(item)
    item.misses += 1
    item.since = item.since or event.occurred_at
    return None
