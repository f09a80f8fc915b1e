"""The map of the tables, the inbox, and the lists of groups and members."""

import json
from contextlib import contextmanager
from dataclasses import replace
from uuid import uuid4

import pytest

from models import Group, Mirror, reader
from tasks.db.errors import Outage
from tasks.inbox import listing
from tasks.monitoring.health_inputs import Reader
from tasks.runtime.extension import Report
from tests.events import event, merged, recalled, scheduled, voided
from tests.recording import commit, move
from tests.workers.http import classrooms
from tests.workers.http.serving import answer, bearing, refusal, serving
from workers.http import table_map

copies = Mirror("copies", classrooms.Pupil, lambda changes: None)
tutors = Group("tutors", classrooms.Enrolment, by="class_id", tables=["user_progress_view"])
clerks = Group("clerks", classrooms.Enrolment, by="class_id", tables=["enrolments"])
MODULES = classrooms.__name__, "examples.badges", "examples.handles", "tests.workers.http.test_layout"
HOUSE = str(uuid4())


@reader
def several(data, attributes):
    return json.loads(data).get("events")


def enrolled(user, class_id, at="2024-03-01T09:00:00Z", **fields):
    return event("Enrolled", at, user_id=user, class_id=class_id, **fields)


def apply(site, *events):
    site.append(events)
    site.project()
    site.derive()
    site.react()


@pytest.fixture(scope="module")
def api(site):
    site.load(*MODULES, TIMING__ERASURE_WAIT=0)
    classes = {"ann": "red", "bo": "red", "cy": "blue", "di": "Dark red"}
    apply(
        site,
        event("ClassOpened", class_id="red", school_id="north"),
        *(enrolled(user, classes[user], year=year, house=HOUSE) for year, user in enumerate(classes, 8)),
        *(one(user) for user in ("ann", "cy") for one in (recalled, scheduled)),
        *(event("Scored", user_id=user, class_id=classes[user], points=1, email="a@b") for user in classes),
    )
    with serving(site, TIMING__MEMBERSHIP_WAIT=0) as api:
        yield api


@contextmanager
def paused(site, name):
    site.cli("pause", name)
    yield
    site.cli("resume", name)
    apply(site)


def get(api, path, *claims, status=200, sub=None, **query):
    headers = bearing("read", groups=list(claims), **({"sub": sub} if sub else {})) if claims else None
    return answer(api.get(f"/api/{path}", params=query, headers=headers), status)


def column(page, name):
    return [one[name] for one in page["items"]]


# The map


def nodes(site, service=None, **instead):
    """By default as if every queue had a worker."""
    service = service or site.service
    reading = replace(Reader(service).read(60), **{"fleet": Report()} | instead)
    live = dict.fromkeys(service.registry.live, table_map.LiveStatus("running", 0, 0, 0, 0))
    return {one.name: one for one in table_map.nodes(service, reading, live)}


def not_running(found):
    return {name: (one.state, *one.held_by) for name, one in found.items() if one.state != "running"}


def test_the_map_has_each_nodes_inputs(api):
    found = {one["name"]: one for one in get(api, "map")["items"]}
    parts = "kind", "event_types", "source", "lookups", "tables"
    assert {name: [found[name][part] for part in parts] for name in found if name in EXPECTED} == EXPECTED
    assert "ranking" in [one["name"] for one in found["scoring"]["views"]]


EXPECTED = {
    "timetable": ["projector", ["ClassOpened", "ClubChanged"], None, [], ["classes", "club_members"]],
    "handles": ["inline", ["HandleClaimed"], None, [], ["user_handles"]],
    "bell": ["live", ["ClubChanged"], None, [], []],
    "pupils": ["derived", [], "enrolments", ["classes"], ["pupils"]],
    "class_points": ["rollup", [], "scores", [], ["class_points"]],
    "copies": ["mirror", [], "pupils", [], []],
}


def test_all_that_is_made_from_a_paused_projector_is_held_up_and_has_its_lag(site, api):
    assert not_running(nodes(site)) == {}
    with paused(site, "timetable"):
        site.append([event("ClassOpened", class_id="green", school_id="south")])
        found = nodes(site)
    held = ("held_up", "timetable")
    assert not_running(found) == {"timetable": ("paused",), "pupils": held, "copies": held}
    assert found["copies"].lag_seconds == found["timetable"].lag_seconds > 0 == found["copies"].waiting
    assert found["timetable"].causes == ["timetable is paused, with 1 event waiting"]


def test_a_view_waits_for_any_projector_whose_table_it_reads(site, api):
    with paused(site, "stats"):
        found = nodes(site)
    views = {one.name: one.held_by for one in found["progress"].views}
    assert (found["progress"].state, views) == (
        "running",
        {"review_calendar_view": [], "user_progress_view": ["stats"]},
    )


def test_a_late_projector_is_behind(site, api):
    site.append([event("Scored", user_id="late", class_id="none", points=1)])
    found = nodes(site, site.connect(TIMING__LAG_DEGRADED="0.001"))
    assert (found["scoring"].state, found["class_points"].state) == ("behind", "held_up")
    apply(site)


def test_a_failed_event_shows_with_its_cause(site, api):
    apply(site, failing := event("Scored", user_id="stuck", class_id="none", points=-1))
    found = nodes(site)
    assert (found["scoring"].state, found["scoring"].dead_letters) == ("partly_stuck", 1)
    assert "AssertionError" in found["scoring"].causes[0] and found["by_email"].held_by == ["scoring"]
    apply(site, voided(failing))


def test_only_an_inline_projector_runs_without_a_worker(api):
    found = {one["name"]: one for one in get(api, "map")["items"]}
    states = [found[name]["state"] for name in ("handles", "scoring", "pupils", "copies", "class_points")]
    assert states == ["running", "no_worker", "no_worker", "no_worker", "held_up"]
    assert found["scoring"]["causes"][0].startswith("no worker serves the queue scoring")


def test_without_the_database_no_state_is_claimed(site, api):
    found = nodes(site, stored=Outage("away")).values()
    assert {(one.state, one.lag_seconds) for one in found if one.kind != "live"} == {("unknown", None)}


def test_what_is_deployed_and_not_declared_is_on_the_map(site, api):
    found = nodes(site, site.connect(PROJECTOR_MODULES=classrooms.__name__))
    assert not_running(found) == {"badges": ("not_declared",), "copies": ("not_declared",)}
    assert found["badges"].source == "user_study_days"


# The inbox


def test_the_inbox_says_what_waits_and_why_in_pages_and_without_other_fields(site, api):
    assert (get(api, "inbox")["ever_used"], get(api, "inbox")["cause"]) == (False, None)
    site.cli("erase", "gone", "--yes", status=None)
    with paused(site, "handles"):
        sent = [event("HandleClaimed", user_id="eve", handle="a secret"), recalled("gone")]
        sent += [event("Scored", user_id="eve", class_id="c", points="x", email="a secret")]
        commit(site, *sent, {"events": [recalled("many") for _ in range(listing.MOST_EVENTS + 2)]})
        state, first = get(api, "inbox"), get(api, "inbox/entries", limit=3)
        second = get(api, "inbox/entries", limit=3, cursor=first["next_cursor"])
    assert (state["waiting"], state["cause"], state["paused"]) == (4, "no worker serves a projector", ["handles"])
    claim, dropped, invalid, many = first["items"] + second["items"]
    expected = {"event_type": "HandleClaimed", "ordering_key": "user:eve", "checked_by": ["handles"], "erased": False}
    assert claim["events"] == [expected | {"event_id": sent[0]["event_id"]}]
    assert dropped["events"][0]["erased"] and "points" in invalid["invalid"]
    assert (len(many["events"]), many["more_events"], second["next_cursor"]) == (listing.MOST_EVENTS, 2, None)
    assert "secret" not in str(first)
    move(site)
    assert (get(api, "inbox")["waiting"], get(api, "inbox/entries")["items"]) == (0, [])
    apply(site)


# Groups


def sizes(page):
    return dict(zip(column(page, "group"), column(page, "members"), strict=True))


def every_page(api, *claims, **query):
    found, page = [], {"next_cursor": None}
    while not found or page["next_cursor"]:
        page = get(api, "groups", *claims, limit=1, **query, **({"cursor": page["next_cursor"]} if found else {}))
        found += column(page, "id")
    return found


def test_groups_are_listed_with_their_sizes_searched_and_paged_by_any_type_of_id(api):
    assert sizes(get(api, "groups", kind="class", search="RED")) == {"class:Dark red": 1, "class:red": 2}
    assert sizes(get(api, "groups", kind="school")) == {"school:north": 2}
    assert sizes(get(api, "groups", kind="house")) == {f"house:{HOUSE}": 4}
    assert get(api, "groups", kind="class", search="%")["items"] == []
    assert every_page(api, kind="year") == ["8", "9", "10", "11"]
    assert every_page(api, "class:red", "class:blue", "year:8", kind="class") == ["blue", "red"]
    for cursor in ("x", "ff", "00", b"red".hex()):
        refusal(api.get(f"/api/groups?kind=year&cursor={cursor}"), 422)
    assert "no group called 'team'" in refusal(api.get("/api/groups?kind=team"), 404)


def test_merged_users_are_one_member_also_in_a_roster(site, api):
    apply(site, *(event("ClubChanged", club_id="chess", user_id=user) for user in ("old", "new")), merged("old", "new"))
    assert sizes(get(api, "groups", kind="club")) == {"club:chess": 1}
    assert column(get(api, "groups/members", "club:chess", group="club:chess"), "user_id") == ["new"]


@pytest.mark.parametrize("claims", [(), ("class:red", "class:blue")])
def test_members_come_with_their_progress(api, claims):
    ann, bo = get(api, "groups/members", *claims, group="class:red")["items"]
    assert (ann["progress"]["total_reviews"], ann["progress"]["items_overdue"], bo["progress"]) == (1, 1, None)
    for query, total in (({"offset": 1}, 2), ({"search": "B"}, 1)):
        page = get(api, "groups/members", *claims, group="class:red", **query)
        assert (column(page, "user_id"), page["total"]) == (["bo"], total)


def test_a_groups_token_learns_nothing_of_other_groups_or_their_members(api):
    assert column(get(api, "groups/kinds", "class:red"), "name") == ["class"]
    assert sizes(get(api, "groups", "class:red", kind="class")) == {"class:red": 2}
    for query in ({"kind": "class", "search": "blue"}, {"kind": "school"}, {"kind": "team"}):
        assert get(api, "groups", "class:red", **query)["items"] == []
    assert get(api, "groups/members", "class:red", group="class:red", search="cy", sub="cy")["total"] == 0
    for other in ("class:blue", "class:unheard", "carers:red"):
        for path, name in (("groups/members", "group"), ("tables", "as_group"), ("tables/scores", "as_group")):
            refused = get(api, path, "class:red", status=403, **{name: other})
            assert refused["detail"] == "the token is not for this group"
    as_ann = bearing("read", sub="ann")
    assert answer(api.get("/api/groups?kind=class", headers=as_ann))["items"] == []
    refusal(api.get("/api/groups/members?group=class:red", headers=as_ann), 403)


def test_a_group_that_reads_only_some_tables_does_not_list_its_members(api):
    [kind] = get(api, "groups/kinds", "classmates:red", sub="ann")["items"]
    assert (kind["reads_members"], kind["reads_progress"]) == (False, False)
    assert sizes(get(api, "groups", "classmates:red", kind="classmates")) == {"classmates:red": None}
    get(api, "groups/members", "classmates:red", group="classmates:red", status=403)
    assert get(api, "groups/members", group="classmates:red")["total"] == 2


def test_a_member_has_progress_only_if_that_group_reads_it(api):
    claims = "tutors:red", "clerks:red"
    kinds = get(api, "groups/kinds", *claims)["items"]
    assert {one["name"]: one["reads_progress"] for one in kinds} == {"tutors": True, "clerks": False}
    firsts = [get(api, "groups/members", *claims, group=one)["items"][0] for one in claims]
    assert [(one["user_id"], bool(one["progress"])) for one in firsts] == [("ann", True), ("ann", False)]


def test_a_member_who_may_have_left_is_shown_only_to_a_token_for_everyone(site, api):
    apply(site, enrolled("stays", "gold"), enrolled("leaves", "gold"), recalled("leaves"))
    with paused(site, "office"):
        site.append([enrolled("leaves", None, "2024-03-02T09:00:00Z")])
        own, whole = (get(api, "groups/members", *claims, group="class:gold") for claims in (["class:gold"], []))
        assert sizes(get(api, "groups", "class:gold", kind="class")) == {"class:gold": 1}
    assert (column(own, "user_id"), own["withheld"]) == (["stays"], 1) and "leaves" not in str(own)
    assert [(one["user_id"], one["withheld"]) for one in whole["items"]] == [("leaves", True), ("stays", False)]


@pytest.mark.parametrize("claims", [(), ("classmates:red", "carers:red", "class:red", "class:blue")])
def test_as_group_reads_what_a_token_for_only_that_group_does(api, claims):
    for path, group in (("tables", "classmates:red"), ("tables/scores", "class:red")):
        assert get(api, path, *claims, as_group=group, sub="cy") == get(api, path, group)
    get(api, "tables/scores", *claims, as_group="classmates:red", status=403)


def test_the_list_of_tables_says_which_are_derived_and_which_columns_can_be_compared(api):
    tables = {one["name"]: one for one in get(api, "tables")["items"]}
    assert [name for name, one in tables.items() if one["derived"]] == ["badges", "pupils"]
    assert [one["comparable"] for one in tables["dumps"]["columns"]] == [True, False]
