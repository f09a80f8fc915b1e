"""The `Topic` sender and erasure in BigQuery, as the routes report them, with a real worker and beat."""

import json

import grpc
import pytest

from tasks.pubsub.admin import set_up
from tests.doubles.bigquery_fixtures import switch_on
from tests.doubles.pubsub import PubSubDouble
from tests.doubles.pubsub_fixtures import Project
from tests.events import completed, recalled
from tests.site import until
from tests.tasks.reactions.test_senders import streak
from tests.workers.http.serving import answer, serving

pytestmark = pytest.mark.slow
UNSENT = "SELECT FROM projection_engine.bq_sync_queue WHERE sync_status <> 'completed'"
GREETINGS = """
from models import Message, Notify, Topic, UserStreak

greetings = Notify("greetings", UserStreak, lambda row: [Message("hello", {"to": row.user_id})], Topic("greetings"))
"""


@pytest.fixture(scope="module")
def pubsub():
    with PubSubDouble() as double, Project(double.host, double) as project:
        set_up(project)
        yield project


@pytest.fixture(scope="module")
def api(site, pubsub, bigquery):
    (module := site.folder / "greetings.py").write_text(GREETINGS)
    switch_on(site, bigquery, PROJECTOR_MODULES=module, BQ_SYNC_INTERVAL_SECONDS=0.5, **pubsub.env)
    site.worker(concurrency=1)
    site.beat()
    with serving(site) as api:
        yield api


def reaction(api):
    return answer(api.get("/api/reactions"))["items"][0]


def messages(api, user):
    return answer(api.get(f"/api/users/{user}/messages"))["items"]


def health(api, about):
    found = answer(api.get("/api/status"))
    return {part: own for part in ("reasons", "notes") if (own := [line for line in found[part] if about in line])}


def test_a_topic_s_failures_show_with_their_causes_and_its_message_goes_once_they_end(api, pubsub):
    def fails_with(cause):
        api.post("/api/reactions/greetings/resume")  # It ends the backoff.
        found, own = reaction(api), messages(api, "ann")
        return all(cause in str(text) for text in (found["cause"], [one["error"] for one in own])) and (found, own)

    def assert_failing(cause):
        found, [message] = until(lambda: fails_with(cause))
        assert (found["state"], found["waiting"], found["dead_letters"]) == ("failing", 1, 0)
        assert (message["state"], message["body"]) == ("failing", {"to": "ann"})
        assert cause in health(api, "greetings is failing")["reasons"][0]

    topic = pubsub.path_of("topics", "greetings")
    answer(api.post("/api/events", json=streak("ann", 1)))
    assert_failing(f"cannot publish to {topic}: it does not exist")
    pubsub.double.fail("Publish", grpc.StatusCode.PERMISSION_DENIED, times=10_000)
    assert_failing("grant this account roles/pubsub.publisher")
    pubsub.publisher.create_topic(name=topic)
    pubsub.subscriber.create_subscription(name=pubsub.path("app"), topic=topic)
    pubsub.double.stop()
    assert_failing("Pub/Sub is not available")

    pubsub.double.fail("Publish", None, times=0)
    pubsub.double.start()
    until(lambda: api.post("/api/reactions/greetings/resume") and messages(api, "ann")[0]["state"] == "sent")
    [sent] = pubsub.receive("app", 1)
    assert (json.loads(sent.data), sent.ordering_key, sent.attributes["name"]) == ({"to": "ann"}, "user:ann", "hello")
    found = reaction(api)
    assert (found["state"], found["cause"], found["waiting"], found["totals"]["sent"]) == ("running", None, 0, 1)
    assert health(api, "greetings") == {}


def test_an_erasure_is_pending_while_bigquery_has_the_rows(site, api, bigquery):
    def tables_with(user):
        return {table for table, rows in list(bigquery.rows.items()) if any(user in str(row) for row in list(rows))}

    def erase():
        site.sql("UPDATE projection_engine.bq_erasures SET due_at = now()")  # Inserts in flight get 40 s.
        return api.post("/api/users/leaver/erase")

    def assert_pending(cause):
        found = answer(until(lambda: cause in (response := erase()).text and response), 202)
        assert not found["outcome"]["ok"] and "done" not in {part["kind"] for part in found["outcome"]["parts"]}
        assert answer(api.get("/api/bq-sync/status"))["erasures"]["pending"] == 1
        assert health(api, "BigQuery still has the rows") and tables_with("leaver")

    events = [one for user in ("leaver", "stayer") for one in (recalled(user), completed(user))]
    answer(api.get("/api/wait", params={"position": answer(api.post("/api/events", json=events))["position"]}))
    until(lambda: answer(api.post("/api/bq-sync/flush")) and not site.sql(UNSENT))
    exported = tables_with("stayer")
    assert len(exported) > 1 and tables_with("leaver") == exported

    bigquery.buffered_users.add("leaver")
    assert_pending("streamed in the last half hour")
    bigquery.refuses_deletes[refusing := min(exported)] = "forbidden"
    bigquery.buffered_users.clear()
    assert_pending("the delete failed")
    until(lambda: erase() and tables_with("leaver") == {refusing})

    bigquery.refuses_deletes.clear()
    done = answer(until(lambda: (response := erase()).status_code != 202 and response))
    assert (done["outcome"]["ok"], tables_with("leaver"), tables_with("stayer")) == (True, set(), exported)
    assert answer(api.get("/api/bq-sync/status"))["erasures"] == {"pending": 0, "problem": None}
    assert health(api, "erasure") == {}
