"""How `migrate` creates and extends the tables and views of a projector from outside the package."""

from datetime import UTC, date, datetime
from itertools import count

import pytest

from tasks.db.errors import Problem
from tests.events import recalled

SOURCE = """
from datetime import UTC, date, datetime
from models import ItemRecalled, Projector, Row

mine = Projector("mine", views={"best": "SELECT user_id, '100%' AS share FROM counts"})

class Counts(Row):
    table = "counts"
    user_id: str
    recalls: int = 0
    extra: int = 0

@mine.on
def recalled(event: ItemRecalled, row: Counts) -> None:
    row.recalls += 1
"""
NEW_FIELDS = """
    indexes = (("order",),)
    order: str = "it's 100% :a \\\\"
    ratio: float = 0.5
    flag: bool = True
    day: date = date(2024, 3, 1)
    at: datetime = datetime(2024, 3, 1, tzinfo=UTC)
    never: datetime | None = None
    words: list[str] = []
    numbers: list[int] = []
    more: dict[str, int] = {}
"""
_releases = count()


def deploy(site, old="", new=""):
    module = site.folder / f"tables_release_{next(_releases)}.py"
    module.write_text(SOURCE.replace(old, new))
    site.load(module)
    return site.service


def test_a_new_field_gets_its_default_and_both_releases_can_write(site):
    old = deploy(site)
    site.append([recalled("ann")])
    site.project()
    deploy(site, "    extra: int = 0", NEW_FIELDS)
    site.append([recalled("bo")])
    site.project(old)
    site.take_over()
    site.append([recalled("cy")])
    site.project()
    added = {"order": "it's 100% :a \\", "ratio": 0.5, "flag": True, "day": date(2024, 3, 1), "never": None}
    added |= {"at": datetime(2024, 3, 1, tzinfo=UTC), "words": [], "numbers": [], "more": {}}
    assert site.rows("counts") == [{"user_id": user, "recalls": 1, "extra": 0, **added} for user in ("ann", "bo", "cy")]
    assert site.value("SELECT to_regclass('counts_order_idx')::text") == "counts_order_idx"
    assert site.rows("best", user_id="ann") == [{"user_id": "ann", "share": "100%"}]


def test_a_rollback_works_after_a_field_was_removed(site):
    deploy(site)
    deploy(site, "    extra: int = 0", "")
    site.take_over()
    site.append([recalled()])
    site.project()
    deploy(site)
    site.take_over()
    site.append([recalled()])
    site.project()
    assert site.rows("counts") == [{"user_id": "ann", "recalls": 2, "extra": 0}]


def test_a_change_that_cannot_be_made_says_what_to_do_and_changes_nothing(site):
    deploy(site)
    site.sql("CREATE TABLE theirs (user_id text PRIMARY KEY)")
    for old, new, advice in [
        ("extra: int = 0", "added: int = 0\n    extra: str = ''", "counts.extra has another type .* new table name"),
        ("user_id: str", "user_id: str\n    item_id: str", "counts has another key .* new table name"),
        ("AS share", "AS part", "the view best cannot be created: .* drop the view first"),
        ("FROM counts", "FROM cuonts", 'the view best cannot be created: .*"cuonts" does not exist; correct its query'),
        ('"best"', '"event_gaps_view"', "already has a table or view called event_gaps_view; choose another name"),
        ('table = "counts"', 'table = "theirs"', "already has a table or view called theirs"),
    ]:
        with pytest.raises(Problem, match=advice):
            deploy(site, old, new)
    columns = "SELECT count(*) FROM information_schema.columns WHERE table_name IN ('counts', 'theirs')"
    assert site.value(columns) == 4


def test_a_table_made_by_other_migrations_can_be_handed_over(site):
    site.sql("CREATE TABLE counts (user_id text PRIMARY KEY); COMMENT ON TABLE counts IS 'Kept by a projector.'")
    deploy(site)
    site.append([recalled()])
    site.project()
    assert site.rows("counts") == [{"user_id": "ann", "recalls": 1, "extra": 0}]


def test_a_new_table_takes_a_default_of_every_type(site):
    deploy(site, "    extra: int = 0", NEW_FIELDS)
    site.append([recalled("ann")])
    site.project()
    site.sql("INSERT INTO counts (user_id, recalls) VALUES ('bo', 1)")
    ann, bo = site.rows("counts")
    assert ann | {"user_id": "bo"} == bo


@pytest.mark.filterwarnings("error::sqlalchemy.exc.SAWarning")
def test_a_view_may_have_a_type_that_sqlalchemy_does_not_know(site):
    for _ in range(2):
        deploy(site, "'100%' AS share", "point(1, 2) AS share")
    assert site.value("SELECT pg_typeof((NULL::best).share)::text") == "point"
