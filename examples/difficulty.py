"""A rollup: how hard each item is, over all learners."""

from models import ItemProgress, Rollup

HARDEST = """
    SELECT item_id, learners, misses::float / recalls AS miss_rate FROM item_difficulty WHERE learners >= 10
"""
difficulty = Rollup(
    "item_difficulty",
    ItemProgress,
    by=["item_id"],
    where="total_reviews > 0",
    count="learners",
    sums={"recalls": "total_reviews", "misses": "total_reviews - successful_reviews"},
    indexes=[["misses"]],
    views={"item_miss_rates": HARDEST},
)
