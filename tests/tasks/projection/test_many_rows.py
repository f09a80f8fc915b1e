"""One event that touches many rows, and a fold that takes a row without creating it."""

from models import Delete, Event, Id, Projector, Row
from tests.events import event, voided

tagging = Projector("tagging")


class Tagged(Event, frozen=True):
    user_id: Id
    tags: tuple[str, ...]


class Untagged(Tagged, frozen=True):
    pass


class Tag(Row):
    table = "tags"
    user_id: str
    tag: str
    uses: int = 0

    @staticmethod
    def tag_of(event, calendar):
        return list(event.tags)


@tagging.on
def tagged(event: Tagged, row: Tag):
    row.uses += 1


@tagging.on
def untagged(event: Untagged, row: Tag | None):
    if row:
        row.uses -= 1
        return None if row.uses else Delete(row)


def test_each_distinct_value_is_a_row_and_an_optional_one_is_not_created(site):
    site.load(__name__)
    first, *rest = (event("Tagged", user_id="ann", tags=list(tags)) for tags in ("abba", "bc", ""))
    site.append([first, *rest, event("Untagged", user_id="ann", tags=list("ccz"))])
    site.project()
    assert site.sql("SELECT tag, uses FROM tags ORDER BY 1") == [("a", 1), ("b", 2)]
    site.append([voided(first)])
    site.project()
    assert site.sql("SELECT tag, uses FROM tags ORDER BY 1") == [("b", 1)]
    site.cli("verify")


def test_an_event_past_the_limit_parks_its_key_with_the_cause(site):
    site.load(__name__)
    site.append(event("Tagged", user_id=str(size), tags=list(map(str, range(size)))) for size in (1000, 1001))
    site.project()
    [letter] = site.json("dlq", "list", "--state", "all")
    assert "more than 1,000 rows of tags" in letter["error"] and site.value("SELECT count(*) FROM tags") == 1000
