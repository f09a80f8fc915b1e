"""What each vocabulary item is. Inline, so an item can be read as soon as its event is accepted."""

from models import Projector, Row
from models.learning.events import VocabularyItemCreated

catalog = Projector("catalog", inline=True, strict=False)  # It refuses nothing, so no event need wait for it.


class ItemMapping(Row):
    """One row for each item, in `item_mapping`."""

    table = "item_mapping"
    bookkeeping_columns = ("stamp",)

    item_id: str
    entry_id: str | None = None
    title: str = ""
    category: str | None = None
    tags: list[str] = []
    stamp: str = ""


@catalog.on
def created(event: VocabularyItemCreated, item: ItemMapping) -> None:
    if (stamp := event.stamp) > item.stamp:
        item.stamp = stamp
        item.entry_id = event.entry_id
        item.title = event.title
        item.category = event.category
        item.tags = list(event.tags)
