"""Every kind of token reads every route and stream, on a site with marker text in every kind of record.

Alice may see the markers that start with OWN, a reader of all users also OTHER, and only an operator SECRET.
Her class sees the rows of hers that are not personal, and none of Carla's, whose leaving is not applied yet.
"""

import re
from contextlib import contextmanager
from itertools import product
from unittest import mock

import pytest

from tasks.broker import troubles
from tasks.projection import lanes
from tests.events import amended, event, merged, recalled, voided
from tests.workers.http import marked
from tests.workers.http.serving import answer, bearing, client, frames_of, serving, socket_to
from tests.workers.http.two_users import newcomer
from workers.http.app import generic_schema

ALICE, BRUNO = "alice", "OTHER_user"
OWN = {"OWN_text", "OWN_amended", "OWN_reason", "OWN_event", "OWN_email"}
HER_ROWS = {"OWN_text", "OWN_amended"}
OTHER = {BRUNO, "OTHER_text", "OTHER_amended", "OTHER_reason", "OTHER_field", "OTHER_attribute", "OTHER_merge"}
OTHER |= {"OTHER_left"}
SECRET = {f"SECRET_{one}" for one in ("fold", "view", "sender", "timer", "planned", "body", "conflict", "rejected")}
SECRET |= {"SECRET_trouble", "SECRET_rule"}
TOKENS = {
    "none": ({}, set()),
    "no scope": (bearing(""), set()),
    "user": (bearing("read write erase", sub=ALICE), OWN),
    "user's guest": (bearing("read write erase", sub="guest"), OWN),
    "her class": (bearing("read write erase", groups=["class:c1"]), HER_ROWS),
    "her classmate": (bearing("read write erase", groups=["classmates:c1"], sub="dora"), set()),
    "her class's teacher": (bearing("read write erase", groups=["class:c1"], sub="dora"), HER_ROWS),
    "user and class": (bearing("read write erase", groups=["class:c1"], sub=ALICE), OWN),
    "another class": (bearing("read write erase", groups=["class:c3"]), set()),
    "no groups": (bearing("read write erase", groups=[]), set()),
    "erase": (bearing("erase"), {BRUNO}),
    "read": (bearing("read"), OWN | OTHER),
    "read and operate": (bearing("read operate"), OWN | OTHER | SECRET),
}


def said(user, text, **fields):
    return event("Said", user_id=user, text=text, **fields)


@pytest.fixture(scope="module")
def api(site):
    site.load(marked.__name__, HISTORY_AFTER_DAYS=36_500, TIMING__ERASURE_WAIT=0.01, TIMING__MEMBERSHIP_WAIT=0)
    site.react()
    with serving(site) as api:
        own, merge = said(ALICE, "OWN_text"), merged(ALICE, BRUNO) | {"reason": "OTHER_merge"}
        first, second, third = said(ALICE, "first"), said(ALICE, "second"), said(ALICE, "third")
        site.append([own, first, second, third, recalled(ALICE), said(BRUNO, "OTHER_text"), merged("guest", ALICE)])
        site.append(
            [merge, voided(merge, reason="OTHER_merge"), amended(first | {"user_id": BRUNO}, text="OTHER_amended")]
        )
        notes = {
            "data": amended(second, text="OWN_amended") | {"by": "OTHER_field"},
            "attributes": {"a": "OTHER_attribute"},
        }
        site.append([notes, own | {"text": "SECRET_conflict"}, said(ALICE, ["SECRET_rejected"])])
        answer(api.post("/api/events", json=voided(third, reason="OWN_reason"), headers=TOKENS["user"][0]))
        site.cli("events", "void", first["event_id"], "--user", ALICE, "--reason", "OTHER_reason", "--yes")
        seat = event("Seated", user_id=ALICE, class_id="c1", note="OWN_event", email="OWN_email")
        others = [event("Seated", user_id=user, class_id=to) for user, to in ((BRUNO, "c2"), ("carla", "c1"))]
        site.append([event("Checked", user_id=ALICE), seat, *others, said("carla", "OTHER_left")])
        site.project()
        site.react()
        site.append([said(ALICE, "fail"), said("dora", "fail")])
        site.project()
        site.append([recalled(ALICE), event("Seated", user_id="carla", class_id="c2")])
        troubles.record(site.service.broker, "x", troubles.Trouble("project", "stats", "SECRET_trouble"), 900)
        yield api


def paths(site):
    """For each route that reads, requests that reach every record."""
    users, events = (ALICE, "guest", BRUNO), site.sql("SELECT position, event_id FROM projection_engine.journal")
    head = len(events)
    ids = {name: site.sql(f"SELECT id FROM projection_engine.{name}") for name in ("dead_letters", "rejected")}
    return {
        "/api/events/{id}": [f"{one}?position={at}" for at, one in events],
        "/api/changes/{position}": [at for at, _ in events],
        "/api/tables/{name}": ["words", "numbers", "seats", "greetings", f"words?min_position={head}&timeout=0"],
        "/api/wait": [f"?position={head}&timeout=0"],
        "/api/dead-letters/{id}": [one for (one,) in ids["dead_letters"]],
        "/api/rejected/{id}": [one for (one,) in ids["rejected"]],
        "/api/verify/{id}": [],  # It gives the result of a command, and needs the same scope.
        "/api/users/{id}/state": [f"{user}/state?at={head}" for user in users],
        "/api/users/{id}": list(users),
    }


@pytest.fixture(scope="module")
def urls(site, api):
    known, found = paths(site), []
    for template, methods in generic_schema()["paths"].items():
        if "get" in methods and template != "/api/live":
            start, parameter, end = re.fullmatch(r"([^{]*)(\{\w+\})?(.*)", template).groups("")
            values = known.get(template) or (known[start + parameter] if parameter else [""])
            found += [f"{start}{value}{'' if template in known else end}" for value in values]
    return found


@contextmanager
def following(stranger, headers, query, websocket):
    if websocket:
        with socket_to(stranger, query, headers.get("Authorization", "")[7:]) as (_, frames):
            yield frames
    else:
        with stranger.stream("GET", f"/api/live?{query}", headers=headers) as response:
            yield frames_of(response) if response.is_success else iter([{"event": "refused", "data": response.read()}])


def read_streams(stranger, headers):
    ends = {"source=journal&after=0": "'fail'", "source=echo&after=0": "'fail'"}
    ends |= {f"table={name}&user_id={ALICE}": "" for name in ("words", "numbers")}
    ends |= dict.fromkeys(["table=words", "table=seats", "table=words&user_id=carla"], "")
    for query, end in ends.items():
        for websocket in (False, True):
            with following(stranger, headers, query, websocket) as frames:
                for frame in frames:
                    yield str(frame)
                    if frame["event"] == "refused" or end in str(frame):
                        break


def markers(texts):
    return {found for text in texts for found in re.findall(r"(?:OWN|OTHER|SECRET)_[a-z]+", text)}


_SLOW = ("user and class", "another class")


@pytest.mark.parametrize("token", [pytest.param(one, marks=[pytest.mark.slow] * (one in _SLOW)) for one in TOKENS])
def test_a_token_sees_exactly_the_markers_that_are_for_it(api, urls, token):
    headers, expected = TOKENS[token]
    with client(api.base_url, token=None) as stranger:
        answers = [stranger.get(url, headers=headers).text for url in urls]
        for name, user in product(("words", "numbers", "seats"), (ALICE, BRUNO, None)):
            body = {"tables": [name], "user_id": user}
            answers.append(stranger.post("/api/sync", json=body, headers=headers).text)
        assert markers([*answers, *read_streams(stranger, headers)]) == expected


def test_a_user_still_sees_a_merge_that_is_in_effect(api):
    with following(api, TOKENS["user's guest"][0], "source=journal&after=0", False) as frames:
        assert next(one for one in frames if "'user_id': 'guest'" in str(one))["data"]["event"]["into_user_id"] == ALICE


def test_the_error_of_a_fold_that_has_broken_since_is_for_operators(api, monkeypatch):
    monkeypatch.setattr("tasks.queries.history.Stepper.step", mock.Mock(side_effect=ValueError("SECRET_step")))
    monkeypatch.setattr("tasks.queries.history.fold_all", mock.Mock(side_effect=ValueError("SECRET_state")))
    for token, expected in (("user", set()), ("read", set()), ("read and operate", {"SECRET_step", "SECRET_state"})):
        asked = ("users/alice/history", "users/alice/state?at=2030-01-01", "changes/1")
        found = markers(api.get(f"/api/{path}", headers=TOKENS[token][0]).text for path in asked)
        assert found - OWN - OTHER == expected


def test_the_answers_to_a_write_and_an_erasure_quote_no_error_to_a_user(site, api):
    for scope, limited, expected in (
        ("write erase", True, set()),
        ("write erase operate", False, {"SECRET_rule", "SECRET_sender"}),
    ):
        site.append([said(user := newcomer(), "word")])
        lanes.project(site.service, marked.words, 0)
        headers = bearing(scope, **{"sub": user} if limited else {})
        receipt = api.post("/api/events", json=event("Checked", user_id=user), headers=headers)
        api.post(f"/api/users/{user}/erase", headers=headers)
        site.react()
        site.sql("UPDATE projection_engine.planned SET attempts = 1 WHERE reaction = 'copy'")
        erasure = api.post(f"/api/users/{user}/erase", headers=headers)
        assert "could not check it" in receipt.text and "it is failing" in answer(erasure, 202)["pending"][0]
        assert markers([receipt.text, erasure.text]) == expected


def test_a_missing_column_is_named_only_to_an_operator(site, api):
    site.sql("ALTER TABLE words RENAME text TO gone")
    try:
        user, operator = (api.get("/api/tables/words", headers=TOKENS[one][0]) for one in ("user", "read and operate"))
    finally:
        site.sql("ALTER TABLE words RENAME gone TO text")
    assert "not up to date" in user.text and "does not exist" not in user.text and "does not exist" in operator.text
