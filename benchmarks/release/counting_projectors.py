"""Nine more projectors, each of which counts a user's recalls. Both sides load this file, so it uses the public API."""

from models import ItemRecalled, Projector, Row

TABLES = [f"recall_counts_{number}" for number in range(9)]


def _counting(name: str) -> Projector:
    projector = Projector(name)

    class RecallCount(Row):
        table = name

        user_id: str
        recalls: int = 0

    @projector.on
    def recalled(event: ItemRecalled, count: RecallCount) -> None:
        count.recalls += 1

    return projector


globals().update({name: _counting(name) for name in TABLES})
