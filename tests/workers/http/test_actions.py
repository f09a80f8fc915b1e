"""The record of what operators changed."""

import json

from tasks.celery_tasks import commands
from tests.events import recalled
from tests.readings import run_task
from tests.workers.http.serving import answer, bearing, refusal


def test_changes_by_route_command_and_task_are_recorded_and_an_erased_id_leaves_the_record(site, api):
    site.append([recalled("cy-9"), recalled("guest-9")])
    kim = bearing("operate erase", name="kim")
    answer(api.post("/api/events/void", json={"user_id": "cy-9", "reason": "cy-9 asked"}, headers=kim))
    answer(api.post("/api/users/guest-9/merge", json={"into_user_id": "cy-9"}, headers=kim))
    answer(api.get("/api/users/cy-9/export", headers=bearing("read", sub="cy-9")))
    site.cli("pause", "stats")
    run_task(site.service, commands.resume, projector="stats")
    refusal(api.post("/api/projectors/nothing/pause"), 404)
    assert "cy-9 asked" in site.cli("actions").output
    answer(api.post("/api/users/cy-9/erase", headers=kim))
    answer(api.post("/api/rebuilds", json={"user_id": "cy-9"}), 202)
    listed = answer(api.get("/api/actions"))["items"][::-1]
    assert [(one["via"], one["action"], one["outcome"]) for one in listed] == [
        (via, action, "done")
        for via, action in zip(
            ("route", "route", "route", "command", "task", "route", "route"),
            ("void", "merge", "export", "pause", "resume", "erase", "rebuild"),
            strict=True,
        )
    ]
    assert (listed[0]["who"], listed[0]["details"]["reason"]) == ("token kim", "(erased) asked")
    for user in ("kim", "stats", "TOKEN"):
        answer(api.post(f"/api/users/{user}/erase", headers=bearing("erase", sub=user)))
    assert answer(api.get("/api/actions"))["items"][::-1][: len(listed)] == listed
    assert "cy-9" not in json.dumps(listed) and "guest-9" not in json.dumps(listed)


def test_erasing_a_short_id_takes_out_its_events_ids_and_leaves_other_people_s_entries(site):
    own, other = recalled("3", event_id="first-of-theirs"), recalled("bo", "3", event_id="evt_9-3-771")
    site.append([own, other, recalled("bo", "3")])
    site.cli("events", "void", other["event_id"], "--reason", "ticket 3", "--yes")
    site.cli("events", "void", "--user", "bo", "--item", "3", "--reason", "mixed up with user 3", "--yes")
    site.cli("events", "restore", other["event_id"], "--yes")
    site.cli("events", "void", own["event_id"], other["event_id"], "--reason", "3 sent first-of-theirs", "--yes")

    site.cli("erase", "3", "--yes")

    details = [one["details"] for one in site.json("actions")][4::-1]
    assert [{name: one[name] for name in one.keys() - {"to_position"}} for one in details] == [
        {"event_ids": ["evt_9-3-771"], "reason": "ticket 3"},
        {"ordering_key": "user:bo", "item_id": "3", "reason": "mixed up with user (erased)"},
        {"event_ids": ["evt_9-3-771"]},
        {"event_ids": ["(erased)", "evt_9-3-771"], "reason": "(erased) sent (erased)"},
        {"key": "(erased)"},
    ]
