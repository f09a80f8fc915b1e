"""The routes that look into the journal and correct it."""

import pytest

from tests.events import event, recalled
from tests.workers.http.serving import answer, refusal, serving


def get(api, path, **query):
    return answer(api.get(f"/api/{path}", params=query))


@pytest.mark.parametrize(("order", "bound"), [("oldest", "from_position"), ("newest", "to_position")])
def test_events_are_found_page_by_page_even_when_a_search_ends_early(site, order, bound):
    sent = [recalled(order, "cat" if number % 5 == 0 else "dog") for number in range(22)]
    site.append(sent)
    pages, start = [], {}
    with serving(site, TIMING__EVENT_SEARCH=0) as hurried:
        while start != {bound: None}:
            pages.append(get(hurried, "events", user_id=order, item_id="cat", order=order, limit=2, **start))
            start = {bound: pages[-1]["next_position"]}
    assert min(len(page["items"]) for page in pages[:-1]) < 2
    found = [one["event_id"] for page in pages for one in page["items"]]
    assert found == [one["event_id"] for one in sent[::5]][:: 1 if order == "oldest" else -1]


def test_an_event_is_shown_with_what_it_changed_and_is_voided_and_restored(site, api):
    position = site.append([recalled("ann"), recalled("ann", event_id="a/b", at="2024-03-02T09:00:00Z")]).position
    site.project()
    assert get(api, "events/a/b")["projectors"]["progress"] == "applied"
    totals = next(one for one in get(api, f"changes/{position}")["changes"] if one["table"] == "user_item_totals")
    assert totals["columns"]["total_reviews"] == {"before": 1, "after": 2}
    assert get(api, "users/ann/history", limit=1)["next_position"] == position
    assert get(api, "users/ann/state", at="2024-03-01")["progress"]["total_reviews"] == 1
    assert answer(api.post("/api/events/void", json={"user_id": "ann", "dry_run": True}))["events"] == 2
    for verb, reviews in (("void", 1), ("restore", 2)):
        assert answer(api.post(f"/api/events/{verb}", json={"event_ids": ["a/b"]}))["corrected"] == 1
        assert any("progress" in holdup for holdup in get(api, "users/ann/freshness")["holdups"])
        site.project()
        assert get(api, "users/ann/progress")["total_reviews"] == reviews
    assert len(get(api, "events/a/b")["corrections"]) == 2
    assert "say which" in refusal(api.post("/api/events/void", json={}), 422)
    assert "since" in refusal(api.get("/api/events?since=soon"), 422)


def test_a_user_is_merged_exported_and_erased(site, api):
    site.append([recalled("guest"), recalled("bo")])
    asked = {"into_user_id": "bo"}
    assert not answer(api.post("/api/users/guest/merge", json=asked | {"dry_run": True}))["done"]
    assert answer(api.post("/api/users/guest/merge", json=asked))["events"] == 1
    site.project()
    assert get(api, "users/guest/export")["user_ids"] == ["bo", "guest"]
    assert answer(api.post("/api/users/bo/erase"))["rows"]
    assert refusal(api.get("/api/users/bo/export"), 404)


def test_gaps_notices_types_and_reactions_are_listed(site, api):
    site.append([recalled("cy", aggregate_id="p", aggregate_version=3), event("ItemRecaled", user_id="cy")])
    assert [(one["missing_from"], one["missing_to"]) for one in get(api, "gaps")["items"]] == [(1, 2)]
    assert [one["event_type"] for one in get(api, "notices")["items"]] == ["ItemRecaled"]
    assert "ItemRecaled" in [one["event_type"] for one in get(api, "event-types")["items"] if one["notices"]]
    assert get(api, "reactions") == get(api, "users/cy/messages") == {"items": []}
    assert "no reaction" in refusal(api.post("/api/reactions/stats/pause"), 404)


def test_lists_have_a_total_pages_an_order_and_kinds(site, api):
    first = recalled("di")
    site.append([first, *(first | {"recall_quality": quality} for quality in range(3)), b"one", b"two", b"three"])
    for path, kinds in (("dead-letters", ("conflict", "fold")), ("rejected", ("invalid", "refused"))):
        ids = [one["id"] for one in get(api, path)["items"]]
        page = get(api, path, order="newest", limit=1, offset=1)
        assert (page["items"][0]["id"], page["total"], page["next_offset"], page["more"]) == (ids[1], 3, 2, True)
        assert [get(api, path, kind=kind)["total"] for kind in kinds] == [3, 0]
        assert get(api, f"{path}/{ids[0]}")["kind"] == kinds[0]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("events/void", {"from_position": True, "dry_run": True}),
        ("rebuilds/cancel", {"id": True}),
        ("projectors/progress/lanes", {"lanes": True}),
        ("sync", {"tables": ["user_item_totals"], "user_id": "ann", "timeout": False}),
    ],
)
def test_true_and_false_are_not_taken_for_numbers(api, path, body):
    assert "cannot be true or false" in refusal(api.post(f"/api/{path}", json=body), 422)


def test_an_id_in_the_query_does_not_silently_replace_the_one_in_the_path(site, api):
    site.append([recalled("two", event_id="in-path"), recalled("two", event_id="in-query")])
    assert get(api, "events/-", event_id="in-query")["event_id"] == "in-query"
    assert "needs `-`" in refusal(api.get("/api/events/in-path?event_id=in-query"), 422)
