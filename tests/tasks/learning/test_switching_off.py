"""LEARNING_MODELS=false."""

import pytest

from tasks.db.errors import Problem
from tasks.deploy.migrate import migrate
from tests.events import created, event, recalled

OWN = """
from models import *

quiz = Projector("progress")

class ItemRecalled(Event, frozen=True):
    user_id: Id
    score: Count

class Score(Row):
    table = "item_progress_view"
    user_id: str
    score: int = 0

@quiz.on
def scored(event: ItemRecalled, row: Score) -> None:
    row.score += event.score
"""
RELATIONS = "SELECT table_name FROM information_schema.tables WHERE table_schema = %s"


def test_a_fresh_database_gets_none_of_their_tables_and_their_names_are_free(new_site):
    site = new_site(migrated=False, LEARNING_MODELS="false")
    site.sql("CREATE TABLE item_mapping (theirs int)")
    migrate(site.service)
    engine = {"study_today_view", "study_calendar_view", "event_gaps_view"}
    assert {name for (name,) in site.sql(RELATIONS, ["public"])} == {"item_mapping", *engine}
    assert not [name for (name,) in site.sql(RELATIONS, ["projection_engine"]) if name.startswith(("user_", "item_"))]
    assert site.json("status")["projectors"] == []
    assert site.json("verify")["differing"] == 0

    (module := site.folder / "own_recalls.py").write_text(OWN)
    site.load(module)
    sent = [event("ItemRecalled", user_id="ann", score=7), event("ItemStudied", user_id="ann")]
    assert site.append(sent).accepted == 2
    site.project()
    assert site.json("show", "ann", "--table", "item_progress_view") == [{"user_id": "ann", "score": 7}]
    assert site.json("show", "ann", "--table", "item_progress_view", "--at", 1) == [{"user_id": "ann", "score": 7}]
    assert "the learning models are off" in site.cli("show", "ann", status=1).stderr
    assert site.rows("projection_engine.stale_users") == []
    with pytest.raises(Problem, match="two projectors or queues are named progress"):
        site.configure(LEARNING_MODELS="true")


def test_an_existing_database_loses_nothing_and_catches_up_when_they_are_on_again(site):
    site.append([recalled("ann"), recalled("bob"), created()])
    site.project()
    before = site.tables()

    site.load(LEARNING_MODELS="false")
    site.append([recalled("ann")])
    site.project()
    assert {name: site.rows(name) for name in before} == before
    site.cli("erase", "bob", "--yes")

    site.load(LEARNING_MODELS="true")
    site.project()
    assert site.sql("SELECT user_id, total_reviews FROM user_progress_view") == [("ann", 2)]
    site.cli("verify")


def test_they_can_be_turned_on_later(new_site):
    site = new_site(migrated=False, LEARNING_MODELS="false")
    migrate(site.service)
    site.append([recalled("ann")])
    site.load(LEARNING_MODELS="true")
    site.project()
    assert site.sql("SELECT user_id, total_reviews FROM user_progress_view") == [("ann", 1)]
