"""`projections plan`, on a connection that cannot write."""

import uuid

import pytest

from tasks.deploy import plan as planning
from tests.events import recalled

FIRST = """
from models import Delete, ItemRecalled, Projector, Row

class Tally(Row):
    table = "tally"
    user_id: str
    points: int = 0

tally = Projector("tally", views={"tally_view": "SELECT user_id, points FROM tally"})

@tally.on
def recalled(event: ItemRecalled, row: Tally):
    if event.user_id == "new":
        return Delete(row)
    row.points += 1
"""
QUALITIES = {"same": 4, "other": 2, "new": 4, "gone": 4, "bad": 0}
SECOND = (
    FIRST.replace("points: int = 0", "points: int = 0\n    note: str = \"100% it's\"\n    indexes = (('points',),)")
    .replace('"tally", views', '"tally", version=2, views')
    .replace("points FROM", "points * 2 AS points FROM")
    .replace('"new"', '"gone"')
    .replace("+= 1", "+= 4 // event.recall_quality")
)
# The first is longer, but PostgreSQL compresses it.
NOTES = "import random\nNOTES = {'same': 'a' * 9000, 'other': random.Random(1).randbytes(1400).hex()}"
DERIVED = """
from models import derived

class Seen(Row):
    table = "seen"
    user_id: str
    counts: dict | None = None

@derived()
def seen(row: Tally) -> Seen:
    return Seen(row.user_id, {1: row.points})
"""


def module(site, source):
    (path := site.folder / f"tally_{uuid.uuid4().hex}.py").write_text(source)
    return path


@pytest.fixture
def plan(site):
    site.load(module(site, FIRST))
    site.append([recalled(user, quality=quality) for user, quality in QUALITIES.items()])
    site.project()
    site.variables["DATABASE_URL"] += "?options=-cdefault_transaction_read_only%3Don"

    def run(source, *options, status=0):
        site.variables["PROJECTOR_MODULES"] = str(module(site, source))
        return site.cli("plan", *options, status=status).stdout

    return run


def test_the_deployed_code_changes_nothing(plan):
    said = plan(FIRST)
    assert said.startswith("schema: no change\n") and said.count("no row differs") == 5


def test_a_new_version_lists_its_schema_changes_its_rows_and_its_failures(plan):
    said = plan(SECOND, "--all", status=1)
    for words in (
        "add the column tally.note",
        "build the index tally_points_idx",
        "replace the view tally_view",
        "tally: a rebuild starts, as its version goes from 1 to 2; folded all 5 keys",
        "tally: 1 appear, 1 change, 1 go",
        "other: points 1 -> 2",
        "1 key would be parked",
        "ZeroDivisionError",
    ):
        assert words in said


def test_a_new_projector_an_unraised_version_and_a_refused_migration_are_told_apart(plan):
    new = plan(FIRST.replace('"tally', '"other').replace("FROM tally", "FROM other"))
    assert "create the table other" in new and "other: 4 appear, 0 change, 0 go" in new
    assert "raise its version" in plan(FIRST.replace("+= 1", "+= 2"), status=1)
    assert "`migrate` will refuse: tally.points has another type" in plan(
        FIRST.replace("int = 0", "float = 0"), status=1
    )


def test_a_value_that_a_write_would_refuse_is_a_failure(plan):
    source = SECOND.replace("points: int = 0", "points: int = 0\n    seen: dict | None = None")
    said = plan(source.replace("row.points += 4 // event.recall_quality", "row.seen = {1: 2}"), status=1)
    assert "4 keys would be parked" in said
    assert "user:same: Unwritable: tally.seen is a column of" in said
    said = plan(FIRST + DERIVED, status=1)
    assert "4 source rows would fail" in said and "seen.counts is a column of" in said


@pytest.mark.parametrize(
    ("index", "cause"), [("indexes = (('note',),)", "'user:other' is too large"), ("unique = (('points',),)", "share")]
)
def test_an_index_that_cannot_hold_a_stored_row_is_an_obstacle(site, index, cause):
    noted = FIRST.replace("points: int = 0", "points: int = 0\n    note: str = ''\n    # index")
    noted = noted.replace("row.points += 1", "row.points, row.note = 1, NOTES[event.user_id]") + NOTES
    site.load(module(site, noted))
    site.append([recalled("same"), recalled("other")])
    site.project()
    site.configure(PROJECTOR_MODULES=module(site, noted.replace("# index", index)))
    for command in ("plan", "migrate"):
        assert cause in site.cli(command, status=1).output
    site.cli("erase", "other", "--yes")
    site.cli("plan")
    site.cli("migrate")


def test_a_reload_finds_a_change_of_one_key_that_no_sample_would_reach(site, monkeypatch):
    monkeypatch.setattr(planning, "CHUNK_EVENTS", 1)
    monkeypatch.setattr(planning, "SAMPLED_CHUNKS", 1)
    site.load(module(site, FIRST))
    site.append([recalled(user) for user in QUALITIES])
    site.project()
    for user, differs in (("nobody", False), ("same", True)):
        edited = site.connect(
            PROJECTOR_MODULES=str(module(site, FIRST.replace("+= 1", f"+= 1 + (event.user_id == {user!r})")))
        )
        assert planning.changes_rows(edited, edited.registry.projector("tally")) == differs
