"""Tokens for groups. Each test has users and classes of its own."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count
from threading import Event
from types import SimpleNamespace
from unittest import mock
from uuid import uuid4

import jwt
import pytest
from fastapi import APIRouter

from examples.sync_client import sync
from tasks.broker.names import channel
from tasks.db.errors import Problem
from tasks.operations import erasure
from tasks.projection import lanes
from tasks.queries import groups, row_watches
from tasks.runtime.wakeups import ROWS_CHANGED
from tests.events import created, event, merged, recalled, scheduled, voided
from tests.site import PATIENCE_SECONDS, until
from tests.workers.http import classrooms
from tests.workers.http.serving import SECRETS, answer, bearing, frames_of, refusal, serving, socket_to
from workers import bootstrap
from workers.http import app
from workers.http.access import needs

_numbers = count(1)
MAX_STREAMS = 20
NO_MEMBER, UNSURE = "the user is in none of the token's groups", "the user may have left the group"


@pytest.fixture(scope="module")
def api(site):
    site.load(classrooms.__name__, TOKEN_SECRETS=SECRETS[0], TIMING__ERASURE_WAIT=0)
    site.append([created()])
    with serving(site, MAX_STREAMS=MAX_STREAMS, TIMING__MEMBERSHIP_WAIT=0, TIMING__ROW_RECHECK=0.05) as api:
        api.timing = vars(bootstrap.service().timing)
        yield api


def enrolled(user, class_id=None, at="2024-03-01T09:00:00Z", **fields):
    return event("Enrolled", at, user_id=user, class_id=class_id, **fields)


def left(user, to=None):
    return enrolled(user, to, "2024-03-02T09:00:00Z")


def scored(user, class_id, points, **fields):
    return event("Scored", user_id=user, class_id=class_id, points=points, **fields)


def apply(site, *events):
    site.append(events)
    site.project()
    site.derive()


def apply_only(site, name, *events):
    site.append(events)
    for lane in range(2):
        lanes.project(site.service, site.service.registry.projector(name), lane)


@pytest.fixture
def it(site, api):
    """Ann and Bo are in the class `red` of the school `north`, and Cy in `blue`."""
    number = next(_numbers)
    it = SimpleNamespace(**{name: f"{name}'%s{number}" for name in ("ann", "bo", "cy", "red", "blue", "north")})
    it.teacher, it.events = reader(f"class:{it.red}"), {}
    events = [event("ClassOpened", class_id=it.red, school_id=it.north)]
    for points, (user, class_id) in enumerate([(it.ann, it.red), (it.bo, it.red), (it.cy, it.blue)], 1):
        it.events[user] = enrolled(user, class_id)
        events += [it.events[user], recalled(user), scheduled(user), scored(user, class_id, points, email=f"{user}@x")]
    apply(site, *events)
    return it


def reader(*claims, **more):
    return bearing("read", groups=list(claims), **more)


def get(api, headers, path, **query):
    return api.get(f"/api/{path}", params=query, headers=headers)


def column(api, headers, table, name="user_id", **query):
    return [row[name] for row in answer(get(api, headers, f"tables/{table}", **query))["items"]]


def of_user(api, headers, route, user, **query):
    return get(api, headers, f"users/-/{route}", user_id=user, **query)


class Copy:
    """What a stream's client holds."""

    def __init__(self, frames):
        self.frames, self.rows, self.text = frames, {}, ""

    def until(self, name, expected):
        while sorted(row[name] for row in self.rows.values()) != expected:
            frame = next(self.frames)
            assert frame["event"] == "rows", frame
            self.text += json.dumps(data := frame["data"])
            self.rows = {key: row for key, row in (self.rows | data["rows"]).items() if key not in data["deleted"]}


@contextmanager
def following(api, headers, websocket=False, **query):
    if websocket:
        with socket_to(api, api.base_url.copy_with(params=query).query.decode(), headers["Authorization"][7:]) as link:
            yield Copy(link[1])
    else:
        with api.stream("GET", "/api/live", params=query, headers=headers) as response:
            assert response.is_success, response.read()
            yield Copy(frames_of(response))


# Tokens


def test_the_command_mints_a_token_that_names_its_groups(site, api):
    options = ["--scope", "read", "--group", "year:7", "--group", "class:a:b"]
    token = site.cli("token", *options).stdout.strip()
    assert jwt.decode(token, SECRETS[0], ["HS256"])["groups"] == ["class:a:b", "year:7"]
    grant = answer(get(api, {"Authorization": f"Bearer {token}"}, "token"))
    assert (grant["user_id"], grant["groups"]) == (None, ["class:a:b", "year:7"])
    assert "no group called 'team'" in site.cli("token", "--scope", "read", "--group", "team:1", status=1).output
    assert "cannot be limited to groups" in site.cli("token", *options, "--scope", "operate", status=1).output


def test_a_minted_token_with_no_user_has_no_scope_that_a_server_without_groups_knows(site, api, it):
    token = site.cli("token", "--scope", "read write", "--group", f"class:{it.red}").stdout.strip()
    assert jwt.decode(token, SECRETS[0], ["HS256"])["scope"] == "groups:read groups:write"
    assert column(api, {"Authorization": f"Bearer {token}"}, "scores") == [it.ann, it.bo]
    assert "needs the scope read" in refusal(get(api, bearing("groups:read"), "tables/scores"), 403)
    refusal(get(api, bearing("groups:operate", groups=[]), "status"), 401)


@pytest.mark.parametrize(
    ("claim", "cause"),
    [
        *((one, "groups must be a list") for one in (None, "class:c1", "", {"class:c1": 1}, ["class:c1"] * 101)),
        *(([one], "is no group") for one in (None, 7, "class", ["class:c1"])),
        (["class:c1", "team:t1"], "no group called 'team' is declared"),
        (["class:"], "the id of the class is empty"),
        (["class:a\0"], "the id of the class"),
        *(([f"year:{one}"], "must be a whole number") for one in ("x", "1_0", 2**63)),
        (["house:7"], "must be a UUID"),
    ],
)
def test_a_malformed_claim_is_refused(api, claim, cause):
    assert cause in refusal(get(api, bearing("read", groups=claim), "token"), 401)


def test_operate_cannot_be_for_groups(api):
    assert "cannot be limited to groups" in refusal(get(api, bearing("operate", groups=[]), "status"), 401)


def test_an_empty_list_reads_nothing(api, it):
    assert answer(get(api, reader(), "tables"))["items"] == []
    for path in ("tables/scores", "tables/item_mapping", "live?table=scores", "live", "events", "users/x/progress"):
        refusal(api.get(f"/api/{path}", headers=reader()), 403)


def test_it_writes_and_erases_for_nobody_but_its_user(api, it):
    for sub in ({}, {"sub": it.bo}):
        headers = bearing("write erase", groups=[f"class:{it.red}"], **sub)
        refusal(api.post("/api/events", json=recalled(it.ann), headers=headers), 403)
        refusal(api.post("/api/users/-/erase", params={"user_id": it.ann}, headers=headers), 403)
    assert answer(api.post("/api/events", json=recalled(it.bo), headers=headers))["accepted"] == 1


def test_a_route_that_says_nothing_of_limited_tokens_refuses_them(site, api, it):
    router = APIRouter()
    router.get("/api/forgotten", dependencies=needs("read"))(lambda: "everyone's")
    with mock.patch.object(routes := app._routes().router, "routes", [*router.routes, *routes.routes]):
        tokens = bearing("read"), it.teacher, reader(), bearing("read", sub=it.ann)
        assert [get(api, one, "forgotten").status_code for one in tokens] == [200, 403, 403, 403]


# What it reads


def test_a_group_reads_its_members_rows_and_no_events(site, api, it):
    for table in ("item_progress_view", "user_progress_view", "learning_stats_daily", "scores", "enrolments"):
        assert column(api, it.teacher, table) == [it.ann, it.bo]
    assert column(api, it.teacher, "scores", user_id=it.bo) == [it.bo]
    assert column(api, it.teacher, "scores", **{"user_id.gt": it.bo}) == []
    assert column(api, reader(f"class:{it.red}", f"class:{it.blue}"), "scores") == [it.ann, it.bo, it.cy]
    assert NO_MEMBER in refusal(get(api, it.teacher, "tables/scores", user_id=[it.ann, it.cy]), 403)
    for route in ("progress", "due", "stats", "freshness"):
        assert answer(of_user(api, it.teacher, route, it.ann)) == answer(of_user(api, {}, route, it.ann))
        assert NO_MEMBER in refusal(of_user(api, it.teacher, route, it.cy), 403)
    for headers in (it.teacher, reader(f"class:{it.red}", sub=it.bo)):
        for path in ("users/-/history", "users/-/export", "events", "live"):
            refusal(get(api, headers, path, user_id=it.ann), 403)
        refusal(of_user(api, headers, "state", it.ann, at=1), 403)
        refusal(get(api, headers, "wait", user_id=it.ann, event_id=it.events[it.ann]["event_id"]), 403)


def test_rollups_and_views_go_by_the_groups_column_and_a_user_who_left_is_not_in_them(site, api, it):
    assert column(api, it.teacher, "class_points", "points") == [1, 2]
    assert column(api, it.teacher, "classes", "school_id") == [it.north]
    apply(site, left(it.bo, it.blue), scored(it.bo, it.blue, 9))
    blue = reader(f"class:{it.blue}")
    assert column(api, it.teacher, "ranking") == column(api, it.teacher, "scores") == [it.ann]
    assert column(api, blue, "ranking", "class_id") == [it.blue, it.blue]
    assert column(api, blue, "scores", "class_id", user_id=it.bo) == [it.blue, it.red]
    both = reader(f"class:{it.red}", f"class:{it.blue}")
    assert column(api, both, "ranking") == [it.bo, it.cy, it.ann]
    assert "none of the token's groups reads" in refusal(
        get(api, reader(f"school:{it.north}"), "tables/class_points"), 403
    )


def test_an_id_can_be_a_number_or_a_uuid_and_a_view_may_change_its_type(site, api, it):
    year, house = next(_numbers), uuid4()
    apply(site, enrolled(it.cy, at="2024-03-02T09:00:00Z", year=year, house=house))
    for claim in (f"year:{year}", f"house:{str(house).upper()}"):
        assert column(api, reader(claim), "scores") == [it.cy]
        assert answer(get(api, reader(claim), "tables/years"))["items"] == [
            {"year": year, "house": str(house), "count": 1}
        ]


def test_a_learner_sees_the_classs_ranking_and_no_classmates_reviews(api, it):
    learner = reader(f"classmates:{it.red}", sub=it.ann)
    assert column(api, learner, "ranking", order="rank") == [it.bo, it.ann]
    assert column(api, learner, "item_progress_view") == column(api, learner, "scores") == [it.ann]
    statuses = {one: of_user(api, learner, one, it.bo).status_code for one in ("progress", "due", "stats", "freshness")}
    assert statuses == {"progress": 403, "due": 403, "stats": 200, "freshness": 403}
    assert answer(of_user(api, learner, "progress", it.ann))["user_id"] == it.ann
    refusal(api.post("/api/sync", json={"tables": ["scores"], "user_id": it.bo}, headers=learner), 403)
    refusal(get(api, learner, "live", table="scores", user_id=it.bo), 403)
    listed = answer(get(api, reader(f"classmates:{it.red}"), "tables"))["items"]
    assert [one["name"] for one in listed] == ["learning_stats_daily", "ranking"]


def test_a_token_with_a_user_reads_that_users_rows_as_well(api, it):
    both = reader(f"class:{it.red}", sub=it.cy)
    assert column(api, both, "scores") == [it.ann, it.bo, it.cy]
    assert column(api, both, "ranking") == [it.ann, it.bo]
    assert column(api, both, "ranking", user_id=it.cy) == [it.cy]
    assert {one["ordering_key"] for one in answer(get(api, both, "events"))["items"]} == {f"user:{it.cy}"}


def test_a_learner_who_is_withheld_keeps_their_own_row_of_the_class(site, api, it):
    site.append([left(it.bo)])
    assert column(api, reader(f"classmates:{it.red}", sub=it.bo), "ranking") == [it.ann, it.bo]


def test_personal_columns_are_null_unless_the_group_names_them(api, it):
    carer, emails = reader(f"carers:{it.red}"), [f"{it.ann}@x", f"{it.bo}@x"]
    assert column(api, it.teacher, "scores", "email") == [None, None]
    assert column(api, it.teacher, "scores", email=emails) == []
    assert column(api, reader(f"class:{it.red}", sub=it.bo), "scores", "email") == [None, emails[1]]
    mixed = reader(f"class:{it.red}", f"carers:{it.blue}")
    assert column(api, mixed, "scores", "email") == [None, None, f"{it.cy}@x"]
    assert column(api, carer, "scores", "email") == column(api, carer, "by_email", "email") == emails
    for name in ("contacts", "letters", "dumps", "by_email"):
        assert "personal=['email']" in refusal(get(api, it.teacher, f"tables/{name}"), 403)
        assert len(answer(get(api, carer, f"tables/{name}"))["items"]) == 2


@pytest.mark.slow
def test_the_schema_has_what_the_groups_read_and_hidden_columns_can_be_null(site, api, it):
    document = answer(api.get("/openapi.json", headers=bearing("read write", groups=[f"class:{it.red}"])))
    schemas = document["components"]["schemas"]
    assert "/api/tables/ranking" in document["paths"] and "/api/tables/contacts" not in document["paths"]
    assert "null" in str(schemas["ScoresRow"]["properties"]["email"]) and "DeclaredEvent" not in schemas
    printed = json.loads(site.cli("openapi", "--group", "class:any").stdout)
    assert printed["paths"].keys() == document["paths"].keys()


def test_the_catalog_can_be_shared(api, it):
    for headers in (bearing("read", sub=it.ann), it.teacher):
        assert column(api, headers, "item_mapping", "item_id") == ["cat"]
        assert len(answer(api.post("/api/sync", json={"tables": ["item_mapping"]}, headers=headers))["tables"]) == 1


def test_a_shared_live_projector_is_for_groups_with_no_limit_of_tables(api, it):
    with following(api, it.teacher, source="bell") as stream:
        assert next(stream.frames)["event"] == "ready"
    for headers in (reader(), reader(f"classmates:{it.red}")):
        with api.stream("GET", "/api/live?source=bell", headers=headers) as response:
            assert response.status_code == 403


def test_a_view_of_personal_columns_is_shared_only_if_they_are_named(api, it):
    for headers in (bearing("read", sub=it.ann), it.teacher):
        assert column(api, headers, "directory", "email", email=f"{it.cy}@x") == [f"{it.cy}@x"]
        assert "would show every user personal columns" in refusal(get(api, headers, "tables/register"), 403)


FUNCTIONS = """
    CREATE FUNCTION standard(id text) RETURNS text RETURN (SELECT max(email) FROM scores WHERE user_id = id);
    CREATE FUNCTION nested(id text) RETURNS text RETURN standard(id);
    CREATE FUNCTION of_view(id text) RETURNS text RETURN (SELECT max(line) FROM letters WHERE user_id = id);
    CREATE FUNCTION whole(id text) RETURNS text RETURN (SELECT max(scores::text) FROM scores WHERE user_id = id);
    CREATE FUNCTION as_xml() RETURNS text RETURN table_to_xml('scores', true, true, '')::text;
    CREATE FUNCTION opaque(id text) RETURNS text IMMUTABLE LANGUAGE sql AS 'SELECT max(email) FROM scores';
    CREATE FUNCTION step(state text, id text) RETURNS text RETURN standard(id);
    CREATE AGGREGATE gathered(text) (sfunc = step, stype = text);
    CREATE OPERATOR ### (function = standard, rightarg = text);
    CREATE FUNCTION harmless(id text) RETURNS text RETURN (SELECT max(points)::text FROM scores WHERE user_id = id)
"""


def test_a_view_cannot_show_a_personal_column_through_a_function(site, api, it):
    def read(expression, headers=it.teacher):
        query = f'SELECT user_id, ({expression}) COLLATE "default" AS value FROM scores GROUP BY 1'
        site.sql(f"CREATE OR REPLACE VIEW computed AS {query}")
        return get(api, headers, "tables/computed")

    site.sql(FUNCTIONS)
    for call in ("standard", "nested", "of_view", "whole", "gathered", "###"):
        assert "personal=['email']" in refusal(read(f"{call}(user_id)"), 403), call
    for name, call in {
        "opaque": "opaque(user_id)",
        "query_to_xml": "query_to_xml('TABLE scores', true, true, '')::text",
        "table_to_xml": "as_xml()",
    }.items():
        assert f"calls {name}()" in refusal(read(call), 403)
    assert read("opaque(user_id)", reader(f"carers:{it.red}")).status_code == 200
    for call in ("harmless(user_id)", "upper(user_id) || now()", "projection_engine.fields_in('{}')::text"):
        assert read(call).status_code == 200, call


def test_migrate_builds_the_indexes(site, api):
    names = {name for (name,) in site.sql("SELECT indexname FROM pg_indexes WHERE schemaname = 'public'")}
    wanted = {f"enrolments_{one}_user_id_idx" for one in ("class_id", "year", "house")}
    assert names >= wanted | {"pupils_school_id_user_id_idx", "class_points_class_id_idx"}
    assert "club_members_club_id_user_id_idx" not in names


# Who is a member


def test_merges_and_their_voids_are_followed(site, api, it):
    apply(site, merge := merged(it.ann, new := f"{it.ann}-new"))
    assert (
        column(api, it.teacher, "scores") == column(api, it.teacher, "scores", user_id=[it.ann, it.bo]) == [new, it.bo]
    )
    assert groups.members(site.service, site.service.database, f"class:{it.red}") == [f"user:{new}", f"user:{it.bo}"]
    site.append([voided(merge)])
    assert UNSURE in refusal(of_user(api, it.teacher, "progress", new), 403)
    apply(site)
    assert column(api, it.teacher, "scores") == [it.ann, it.bo]
    with pytest.raises(Problem, match="no group called 'team'"):
        groups.members(site.service, site.service.database, "team:1")


def test_a_roster_that_a_club_keeps_follows_merges_and_departures(site, api, it):
    club, new = reader(f"club:{it.red}"), f"{it.cy}-new"
    apply(site, event("ClubChanged", club_id=it.red, user_id=it.cy), merged(it.cy, new))
    assert column(api, club, "scores") == column(api, club, "scores", user_id=new) == [new]
    site.append([event("ClubChanged", club_id=it.red, user_id=it.cy, is_in=False)])
    assert column(api, club, "scores") == []


@pytest.mark.parametrize("how", ["leaves", "is voided", "is merged", "is merged into", "is parked"])
def test_a_member_is_left_out_as_soon_as_the_journal_has_a_change(site, api, it, how):
    changes = {"leaves": left(it.bo), "is voided": voided(it.events[it.bo]), "is merged": merged(it.bo, it.cy)}
    changes["is merged into"] = merged(it.cy, it.bo)
    site.append([changes.get(how) or left(it.bo, "fail"), recalled(it.ann)])
    if how == "is parked":
        site.project()
    for headers in (it.teacher, reader(f"school:{it.north}")):
        page = answer(get(api, headers, "tables/user_item_totals"))
        assert ([row["user_id"] for row in page["items"]], page["withheld"]) == ([it.ann], 1)
        assert UNSURE in refusal(of_user(api, headers, "progress", it.bo), 403)
        synced = answer(api.post("/api/sync", json={"tables": ["user_item_totals"]}, headers=headers))
        assert (len(synced["tables"]["user_item_totals"]["rows"]), synced["withheld"]) == (1, 1)


def test_a_member_is_left_out_as_soon_as_an_erasure_has_begun(site, api, it):
    erasure.leave_tombstone(site.service, f"user:{it.bo}")
    assert column(api, it.teacher, "scores") == [it.ann]
    site.cli("erase", it.bo, "--yes", status=None)


def test_a_derived_table_of_members_is_trusted_only_where_it_is_up_to_date(site, api, it):
    school, moved = reader(f"school:{it.north}"), lambda to: event("ClassOpened", class_id=it.red, school_id=to)
    apply(site, event("ClassOpened", class_id=it.blue, school_id=it.north))
    assert column(api, school, "scores") == [it.ann, it.bo, it.cy]
    for step in (lambda: site.append([moved("underived")]), site.project, site.derive):
        step()
        assert column(api, school, "scores") == [it.cy]
    apply(site, moved(it.north))
    site.append([left(it.ann)])
    site.project()
    assert column(api, school, "scores") == [it.bo, it.cy]


def test_a_read_waits_briefly_for_a_correction_to_be_applied(site, api, it):
    roll, looks = groups.People.roll, count()

    def applied_meanwhile(*arguments):
        found = roll(*arguments)
        if not next(looks):
            with ThreadPoolExecutor() as other:
                other.submit(site.project).result()
        return found

    with mock.patch.dict(api.timing, membership_wait=60), mock.patch.object(groups.People, "roll", applied_meanwhile):
        for read in (lambda: column(api, it.teacher, "scores"), lambda: streamed(api, it.teacher)):
            site.append([mistake := recalled(it.bo), voided(mistake)])
            looks = count()
            assert read() == [it.ann, it.bo]


def streamed(api, headers):
    with (
        mock.patch("workers.http.subscriptions.check_members", return_value=0),
        following(api, headers, table="scores") as copy,
    ):
        return [row["user_id"] for row in next(copy.frames)["data"]["rows"].values()]


def test_a_read_does_not_wait_for_a_paused_projector(site, api, it):
    site.cli("pause", "office")
    try:
        site.append([left(it.bo)])
        assert (
            not groups.People(None, (groups.claim_of(site.service, f"class:{it.red}"),))
            .roll(site.service, site.service.database)
            .is_settling
        )
        assert column(api, it.teacher, "scores") == [it.ann]
    finally:
        site.cli("resume", "office")


def test_a_groups_wait_is_not_held_up_by_a_stranger_and_tells_nothing_of_them(site, api, it):
    position = site.append([left(it.cy, "fail"), recalled(it.ann)]).position
    asked = {"min_position": position, "timeout": 0}
    assert "has not got there yet" in refusal(get(api, it.teacher, "tables/scores", **asked), 409)
    apply(site)
    assert column(api, it.teacher, "scores", **asked) == [it.ann, it.bo]
    assert NO_MEMBER in refusal(of_user(api, it.teacher, "progress", it.cy, **asked), 403)
    for whose in ({}, {"user_id": it.ann}):
        assert answer(get(api, it.teacher, "wait", position=position, timeout=0, **whose)) == {"position": position}
    assert NO_MEMBER in refusal(get(api, it.teacher, "wait", position=position, user_id=it.cy), 403)
    apply(site, scored(it.bo, it.red, -1))
    asked["min_position"] += 1
    assert "is parked in scoring" in refusal(get(api, it.teacher, "tables/scores", **asked), 409)
    assert "is parked" in refusal(api.post("/api/sync", json={"tables": ["scores"]} | asked, headers=it.teacher), 409)


def test_a_wait_for_rows_that_name_no_user_covers_the_members(site, api, it):
    asked = {"min_position": site.append([scored(it.bo, it.red, -1)]).position, "timeout": 0}
    teacher = reader(f"class:{it.red}", sub=it.cy)
    for cause in ("scoring has not got there yet", "a member is parked in scoring"):
        assert cause in refusal(get(api, teacher, "tables/class_points", **asked), 409)
        assert cause in refusal(api.post("/api/sync", json={"tables": ["class_points"]} | asked, headers=teacher), 409)
        apply(site)


def test_a_parked_classmate_does_not_hold_up_a_learner(site, api, it):
    asked = {"min_position": site.append([scored(it.bo, it.red, -1), scored(it.ann, it.red, 5)]).position, "timeout": 0}
    apply(site)
    assert column(api, reader(f"classmates:{it.red}", sub=it.ann), "ranking", order="rank", **asked) == [it.ann, it.bo]
    refusal(get(api, reader(f"classmates:{it.red}", sub=it.bo), "tables/ranking", **asked), 409)


def test_freshness_quotes_an_error_only_to_an_operator(api, it):
    with mock.patch("tasks.queries.read_your_writes.why_stale", return_value=["pupils is failing: a secret"]):
        told = [answer(of_user(api, one, "freshness", it.ann))["holdups"] for one in (it.teacher, {})]
    assert told == [["pupils is failing: (needs an operate token)"], ["pupils is failing: a secret"]]


# Sync and live rows


def test_a_device_syncs_the_whole_group_and_drops_whoever_leaves(site, api, it):
    saved, device = {}, SimpleNamespace(post=lambda *path, **body: api.post(*path, **body, headers=it.teacher))

    def held(**options):
        sync(device, ["scores", "class_points"], saved, **options)
        return [sorted((row["points"], row.get("email")) for row in rows.values()) for rows in saved["tables"].values()]

    assert held() == [[(1, None), (2, None)]] * 2
    assert held(user_id=it.bo) == [[(2, None)], [(1, None), (2, None)]]
    apply(site, left(it.bo), left(it.cy, it.red))
    assert held()[0] == [(1, None), (3, None)]


@pytest.mark.parametrize("websocket", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_stream_of_the_group_follows_its_members(site, api, it, websocket):
    with following(api, it.teacher, websocket, table="item_progress_view") as copy:
        copy.until("user_id", [it.ann, it.bo])
        apply_only(site, "progress", recalled(it.cy, "secret"), recalled(it.ann, "dog"))
        copy.until("item_id", ["cat", "cat", "dog"])
        apply_only(site, "progress", left(it.bo), recalled(it.bo, "secret"), recalled(it.ann, "eel"))
        copy.until("item_id", ["cat", "dog", "eel"])
        apply(site, enrolled(new := f"{it.cy}-new", it.red), recalled(new), merged(it.ann, new))
        copy.until("user_id", [new] * 3)
        site.cli("erase", new, "--yes", status=None)
        copy.until("user_id", [])
        assert "secret" not in copy.text


def test_signals_alone_keep_a_groups_stream_right(site, api, it):
    with (
        mock.patch.dict(api.timing, row_recheck=3600),
        following(api, it.teacher, table="scores") as scores,
        following(api, it.teacher, table="item_progress_view") as items,
    ):
        scores.until("points", [1, 2])
        items.until("user_id", [it.ann, it.bo])
        until(lambda: site.service.broker.pubsub_numsub(channel(site.service.broker, ROWS_CHANGED))[0][1])
        apply(site, scored(it.ann, it.red, 10))
        scores.until("points", [2, 11])
        apply_only(site, "progress", left(it.bo), recalled(it.bo, "secret"))
        items.until("user_id", [it.ann])
        assert '"withheld": 1' in items.text
        apply(site)
        scores.until("points", [11])
        assert "@x" not in scores.text and "secret" not in items.text


def test_a_change_reads_only_that_members_rows_of_a_view(site, api, it):
    with (
        mock.patch.dict(api.timing, row_recheck=3600),
        mock.patch.object(row_watches, "updates", wraps=row_watches.updates) as reads,
        following(api, it.teacher, table="review_calendar_view") as copy,
    ):
        copy.until("user_id", [it.ann, it.bo])
        until(lambda: site.service.broker.pubsub_numsub(channel(site.service.broker, ROWS_CHANGED))[0][1])
        apply(site, scheduled(it.ann, "dog"))
        copy.until("item_id", ["cat", "cat", "dog"])
        site.sql("DELETE FROM item_progress_view WHERE user_id = %s AND item_id = 'cat'", [it.ann])
        apply(site, recalled(it.ann, "dog"))
        copy.until("user_id", [it.ann, it.bo])
        assert {(it.ann,)} in [keys for call in reads.call_args_list for _, keys in call.args[1]]
        apply_only(site, "progress", left(it.bo), scheduled(it.bo, "secret"))
        copy.until("user_id", [it.ann])
        assert "secret" not in copy.text


@pytest.mark.parametrize("how", ["leaves", "has yet to leave", "loses the row"])
def test_a_stream_of_one_member_ends_when_they_leave(site, api, it, how):
    with following(api, it.teacher, how == "leaves", table="scores", user_id=it.bo) as copy:
        copy.until("points", [2])
        if how == "loses the row":  # As by a rebuild, with no event.
            apply(site, scored(it.bo, it.red, 1))
            copy.until("points", [3])
            site.sql("DELETE FROM enrolments WHERE user_id = %s", [it.bo])
        else:
            apply_only(site, "office" if how == "leaves" else "scoring", left(it.bo), scored(it.bo, it.red, 5))
        last = next(copy.frames)
        assert last["event"] == "dropped" and last["data"]["reason"].startswith((NO_MEMBER, UNSURE))
    refusal(get(api, it.teacher, "live", table="scores", user_id=it.bo), 403)


def test_a_slow_read_of_a_large_group_does_not_delay_other_streams(api, it):
    read, is_reading, may_finish = row_watches.updates, Event(), Event()

    def slow(service, asked):
        if any(watch.sight for watch, _ in asked):
            is_reading.set()
            assert may_finish.wait(PATIENCE_SECONDS * 2)
        return read(service, asked)

    with (
        mock.patch.object(row_watches, "updates", slow),
        mock.patch("workers.http.subscriptions._LARGE_GROUP", 1),
        following(api, it.teacher, table="scores") as school,
    ):
        try:
            until(is_reading.is_set)
            with following(api, bearing("read", sub=it.cy), table="scores") as own:
                own.until("points", [3])
        finally:
            may_finish.set()
        school.until("points", [1, 2])


def test_a_groups_token_has_a_users_quota(api, it):
    with ExitStack() as streams:
        for _ in range(MAX_STREAMS // 4):
            streams.enter_context(following(api, it.teacher, table="scores"))
        with api.stream("GET", "/api/live?table=scores", headers=it.teacher) as response:
            assert response.status_code == 429
