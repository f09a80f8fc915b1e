"""Derived tables over HTTP: under a user's token, after a write, and as live rows."""

import pytest

from tests.events import created, recalled, voided
from tests.levels import happen
from tests.site import ROOT
from tests.workers.http.serving import answer, bearing, refusal, serving
from tests.workers.http.test_live_rows import following

MODULE = """
from models import ItemProgress, Rollup, Row, derived

per_item = Rollup("per_item", ItemProgress, by=["item_id"], maxima={"last_user": "user_id"})
pairs = Rollup("pairs", ItemProgress, by=["item_id", "user_id"], sums={"recalls": "total_reviews"})

class Crowd(Row):
    table = "crowds"
    item_id: str
    last_user: str = ""

class Pair(Row):
    table = "doubled"
    item_id: str
    user_id: str
    recalls: int = 0

@derived
def crowds(group: per_item.Row) -> Crowd:
    return Crowd(group.item_id, group.last_user)

@derived
def doubled(pair: pairs.Row) -> Pair:
    return Pair(pair.item_id, pair.user_id, 2 * pair.recalls)
"""


@pytest.fixture(scope="module")
def api(site):
    (module := site.folder / "derived_from_groups.py").write_text(MODULE)
    site.load(ROOT / "examples/categories.py", module)
    with serving(site, TIMING__ROW_RECHECK=3600) as api:  # So that only a signal can bring a change.
        yield api


def test_a_users_token_reads_only_their_rows_and_none_that_have_no_owner(site, api):
    happen(site, recalled(), recalled("bo"))
    ann = bearing("read", sub="ann")
    for table in ("category_items", "doubled"):
        assert [row["user_id"] for row in answer(api.get(f"/api/tables/{table}", headers=ann))["items"]] == ["ann"]
        assert "another user" in refusal(api.get(f"/api/tables/{table}?user_id=bo", headers=ann), 403)
    for path in ("tables/crowds", "live?table=crowds"):
        assert "crowds" in refusal(api.get(f"/api/{path}", headers=ann), 403)
    assert {"item_id": "cat", "last_user": "bo"} in answer(api.get("/api/tables/crowds"))["items"]


def test_a_read_with_a_position_waits_for_the_end_of_the_chain(site, api):
    happen(site, *(recalled("cy", "owl") for _ in range(99)))
    asked = {"user_id": "cy", "min_position": site.append([recalled("cy", "owl")]).position, "timeout": 0}
    site.project()
    assert "category_items" in refusal(api.get("/api/tables/category_badges", params=asked), 409)
    assert "category_items" in refusal(api.post("/api/sync", json=asked | {"tables": ["category_badges"]}), 409)
    site.derive()
    synced = answer(api.post("/api/sync", json=asked | {"tables": ["category_badges", "pairs"]}))["tables"]
    assert [list(one["rows"]) for one in synced.values()] == [['["cy",""]'], ['["owl","cy"]']]
    assert answer(api.get("/api/tables/category_badges", params=asked))["items"] == [{"user_id": "cy", "category": ""}]


def test_live_rows_follow_a_lookup_and_a_table_whose_owner_is_not_first(site, api):
    happen(site, first := recalled("di", "fox"))
    with following(api, "table=category_items&table=doubled&user_id=di") as wait_for:
        wait_for("doubled", ["user_id", "recalls"], {("di", 2)})
        happen(site, created("fox", category="wild"), recalled("di", "fox"), recalled("ed", "fox"))
        wait_for("category_items", ["category", "recalls"], {("wild", 2)})
        wait_for("doubled", ["user_id", "recalls"], {("di", 4)})
        happen(site, voided(first))
        wait_for("doubled", ["user_id", "recalls"], {("di", 2)})
        site.cli("erase", "di", "--yes")
        wait_for("doubled", ["user_id"], set())
        wait_for("category_items", ["user_id"], set())
