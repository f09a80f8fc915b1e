"""Tokens that the release made, and its record of actions."""

from checking import expect
from sample_events import recall


def story(old, new, doubles):
    reader = old.run("token --scope read --user ann").strip()
    writer = old.run("token --scope write --user wes").strip()
    actions = old.get("actions")["items"]
    expect("recorded actions", {"erase", "merge"} - {one["action"] for one in actions}, set())

    yield ()

    for what, token, method, path, body, status in [
        ("reading its user", reader, "GET", "users/ann/progress", None, 200),
        ("reading another user", reader, "GET", "users/bo/progress", None, 403),
        ("writing without that scope", reader, "POST", "events", recall("by-reader", "ann"), 403),
        ("operating without that scope", reader, "GET", "dead-letters", None, 403),
        ("writing for its user", writer, "POST", "events", recall("by-writer", "wes"), 200),
        ("writing for another user", writer, "POST", "events", recall("by-stranger", "bo"), 403),
    ]:
        response = new.http.request(method, path, content=body, headers={"Authorization": f"Bearer {token}"})
        expect(f"the status of the release's token for {what}", response.status_code, status)
    kept = [{name: one.get(name) for name in actions[0]} for one in new.get("actions")["items"]]
    expect("the record of actions", kept[-len(actions) :], actions)
