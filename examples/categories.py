"""A chain: each learner's recalls by the item's category, and on top of that a badge from 100 recalls on."""

from collections.abc import Iterator

from models import ItemMapping, ItemProgress, Rollup, Row, derived


class CategoryItem(Row):
    table = "category_items"
    user_id: str
    item_id: str
    category: str = ""
    recalls: int = 0


class CategoryBadge(Row):
    table = "category_badges"
    user_id: str
    category: str


@derived
def in_category(progress: ItemProgress, item: ItemMapping | None) -> Iterator[CategoryItem]:
    if progress.total_reviews:
        category = item.category if item else None
        yield CategoryItem(progress.user_id, progress.item_id, category or "", progress.total_reviews)


recalls = Rollup(
    "category_recalls", CategoryItem, by=["user_id", "category"], count="items", sums={"recalls": "recalls"}
)


@derived
def category_badges(total: recalls.Row) -> Iterator[CategoryBadge]:
    if total.recalls >= 100:
        yield CategoryBadge(total.user_id, total.category)
