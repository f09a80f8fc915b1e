"""One marker goes through every path that can fail, and is then looked for in all that the service says."""

import json
import logging
import re
from datetime import UTC, datetime, timedelta

import pytest
from celery import Celery

from models import Summary
from models.events.cells import ROW
from models.events.message import Message
from models.events.parsing import NO_CLOCK, Parser
from tasks.celery_tasks import commands
from tasks.db.errors import Problem
from tasks.monitoring.health import judge
from tasks.monitoring.health_inputs import Reader
from tasks.projection.live_runner import LiveRunner
from tests import careless
from tests.events import amended, event
from tests.site import PROJECTIONS, until
from tests.workers.http.serving import client, socket_to
from workers.local.stack.ports import free_port

EMAIL, OLD = "Zqxvä.O'Kqjw@wvzk.example", "jjqzx@wvzk.example"
_MARKER = re.compile("zqxv|kqjw|wvzk|jjqzx", re.IGNORECASE)
_NUMBER = re.compile("1931|77315")  # Only for reasons, since a log has other numbers.
PARSER = Parser([careless.Joined, careless.Renamed], [careless.of_lines])
_ERROR_COLUMNS = """
    SELECT table_name, column_name FROM information_schema.columns
    WHERE table_schema = 'projection_engine' AND column_name ~ 'error|traceback|reason|problem|details|^text$'
      AND table_name <> 'journal'
"""


def joined(user="ann", **fields):
    return event("Joined", datetime.now(UTC).isoformat(), user_id=user, **{"email": EMAIL} | fields)


def leaks(*texts):
    return [line for text in texts for line in str(text).splitlines() if _MARKER.search(line)]


INVALID = {
    "email is longer than 100": joined(email=EMAIL * 9),
    "email must be text, not (personal)": joined(email=7731512),
    'age must be a number, not "(personal)"': joined(age=EMAIL),
    'age must be a number, not "(personal)...': joined(age=EMAIL * 9),
    "age must be a whole number, not (personal)": joined(age=77315.25),
    'seen is "(personal)", which could be a date': joined(seen="19310506"),
    "seen names its zone as (personal)": joined(seen="2020-01-01 10:00 ZQXV"),
    "diet is wrong": joined(diet=EMAIL),
    'address.floor must be a number, not "(personal)"': joined(address={"street": "x", "floor": EMAIL}),
    "address is wrong": joined(address={"street": EMAIL, "floor": -1}),
    'phones["(personal)"] must be a number': joined(phones={EMAIL: "x"}),
    "email is sent twice": joined(email=None, EMAIL=EMAIL, eMail=OLD),
    "cannot take (personal) or datetime.date((personal))": joined(fail="post_init", born="1931-05-06"),
    "Joined raised LookupError": joined(fail="check", born="1931-05-06"),
    "Renamed.upcast raised ValueError": event("Renamed", user_id="ann", mail=EMAIL),
}
FORMS = {
    "plain": lambda sent: sent,
    "wrapped": lambda sent: {"type": sent["event_type"], "payload": json.dumps(sent)},
    "carried": lambda sent: {"message": {"data": json.dumps(sent)}},
    "amended": amended,
}


@pytest.mark.parametrize("form", FORMS)
def test_a_reason_for_rejection_names_the_field_and_the_cause_and_no_value(form):
    for cause, sent in INVALID.items():
        (rejection,) = PARSER.parse_all([Message(json.dumps(FORMS[form](sent)).encode())], NO_CLOCK).invalid
        assert cause in rejection.reason and not leaks(rejection.reason) and not _NUMBER.search(rejection.reason)


@pytest.mark.parametrize(
    ("data", "attributes", "cause"),
    [
        (json.dumps(joined(age="77315e3,5")), {ROW: ","}, 'age must be a number, not "(personal)"'),
        (json.dumps(joined(seen="77315")), {ROW: ","}, 'seen is "(personal)", a time that was saved as a number'),
        (json.dumps(amended(joined()) | {"event": json.dumps({"email": EMAIL})}), {}, "event must be an object"),
        (f"line;7;{EMAIL}", {"to": OLD}, "of_lines raised ValueError"),
        (json.dumps({"line": {"contact": EMAIL}}), {}, "of_lines raised ValueError"),
        (json.dumps(joined(fail=5)), {}, "fail must be text, not 5"),
    ],
)
def test_nor_does_that_of_a_csv_row_a_reader_or_json_in_a_string(data, attributes, cause):
    (rejection,) = PARSER.parse_all([Message(data.encode(), attributes)], NO_CLOCK).invalid
    assert cause in rejection.reason and not leaks(rejection.reason) and not _NUMBER.search(rejection.reason)


FAILURES = ("fold", "cannot hold", "other column", "check constraint", "trigger")
LATER_FAILURES = ("derived", "derived column", "messages", "send", "send again", "mirror")


def failing_events(site):
    site.load("tests.careless")
    site.sql("""
        ALTER TABLE contacts ADD CHECK (fail <> 'check constraint');
        CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'no % here', NEW.nickname; END $$;
        CREATE TRIGGER refuse BEFORE INSERT ON contacts FOR EACH ROW WHEN (NEW.fail = 'trigger')
            EXECUTE FUNCTION refuse()
    """)
    site.react()
    logins = [("first", ""), ("second", ""), ("third", "refuse"), ("fourth", "raise")]
    return [
        joined("fold", email=OLD),
        *(joined(fail, fail=fail) for fail in (*FAILURES, *LATER_FAILURES)),
        *(event("Registered", user_id=user, email=EMAIL, fail=fail) for user, fail in logins),
        joined(age=EMAIL),
    ]


def stored_errors(site):
    columns = site.sql(_ERROR_COLUMNS)
    found = (site.sql(f'SELECT "{column}"::text FROM projection_engine.{table}') for table, column in columns)
    return "\n".join(text for rows in found for (text,) in rows if text)


def in_redis(site):
    redis = site.service.broker
    read = {b"string": redis.get, b"hash": redis.hgetall, b"list": lambda key: redis.lrange(key, 0, -1)}
    return [(key, read.get(redis.type(key), str)(key)) for key in redis.keys("*")]


def test_no_failure_quotes_a_personal_value(site, caplog):
    caplog.set_level(logging.DEBUG)
    receipt = site.append(failing_events(site))
    site.project()
    site.derive()
    site.react()
    LiveRunner(site.service, careless.watching, 0).step()
    assert [one.reason for one in receipt.rejections[:3]] == [
        'logins refused it: duplicate key value violates unique constraint "logins_email_key". '
        "Key (email)=(personal) already exists.",
        "logins refused it: we do not serve (personal)",
        "logins could not check it: RuntimeError: we do not serve (personal)",
    ]
    assert site.rows("contacts", user_id="mirror")[0]["email"] == EMAIL
    errors = stored_errors(site)
    for cause in (
        "ExceptionGroup: Joined(",
        "raise KeyError(old)",
        "contacts.diet is a column of Diet, so it cannot hold",
        'invalid input syntax for type bigint: "(personal)"',
        "Failing row contains (personal)",
        "no (personal) here",
        "cannot greet (personal)",
        "nothing to tell (personal)",
        "RetryAfter: the receiver does not know (personal)",
        "OSError: the receiver does not know (personal)",
        "the index refuses (personal)",
    ):
        assert cause in errors
    assert "cannot change Contact(user_id='fold', fail='fold', email='(personal)'" in caplog.text

    site.sql(f"UPDATE contacts SET email = '{OLD}' WHERE user_id = 'send'; UPDATE by_email SET people = 9")
    site.sql("DELETE FROM projection_engine.parked")  # So that the checks meet the failures too.
    commands_run = [("verify",), ("plan",), ("status",), ("dlq", "list"), ("rejected", "list"), ("reactions",)]
    said = [site.cli(*one, *flag, status=None).output for one in commands_run for flag in ([], ["--json"])]
    assert "email is (personal), should be (personal)" in said[0] and "by_email (email=(personal))" in said[0]
    said.append(site.cli("verify", "--repair", status=None).output)
    app = Celery(set_as_current=False)
    app.service = lambda: site.service
    letter = site.json("dlq", "list", "--projector", "contacts")[0]["id"]
    for task, arguments in (
        (commands.dlq_show, [letter]),
        (commands.rejected_show, [site.json("rejected", "list")[0]["id"]]),
        (commands.replay, ["fold"]),
        (commands.verify, []),
    ):
        result = app.tasks[task.name].apply(arguments)
        said += [result.result, result.traceback]
    said += [judge(site.service, Reader(site.service).read(30)), receipt.notices, *in_redis(site)]
    assert not leaks(*said, *(one.reason for one in receipt.rejections), errors, stored_errors(site), caplog.text)
    assert "wvzk" in site.json("dlq", "show", letter)["data"]


def test_the_report_of_a_summary_fails_without_its_text(site):
    summary = Summary("sum", state=dict, window=timedelta(hours=1), report=lambda state, now: state[EMAIL])
    with pytest.raises(Problem, match="the report of sum failed: KeyError in") as raised:
        LiveRunner(site.service, summary, None).step()
    assert not leaks(raised.value)


@pytest.mark.slow
def test_nor_do_real_processes_in_their_most_detailed_logs_and_their_spans(site):
    events, port = failing_events(site), free_port()
    telling = {"LOG_LEVEL": "debug", "OTEL_TRACES_EXPORTER": "console", "OTEL_BSP_SCHEDULE_DELAY": 50}
    server = site.start("api", *PROJECTIONS, "serve", METRICS_PORT=port, **telling)
    worker = site.worker(**telling)
    until(lambda: "serving on" in server.log.read_text())
    with (
        client(f"http://127.0.0.1:{port}", None) as api,
        socket_to(api, "", None) as (_, live),
    ):
        next(live)
        answer = api.post("/api/events", json=events, headers={"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"})
        assert any(map(leaks, live))
        until(lambda: "the index refuses" in (found := stored_errors(site)) and "OSError: the receiver" in found)
        assert "wvzk" in api.get("/api/tables/contacts", params={"email": EMAIL}).text
        said = [answer.text, *(api.get(path).text for path in ("/health", "/metrics", "/api/status"))]
        said.append(site.cli("dlq", "retry", "--projector", "contacts", status=None).output)
    until(lambda: '"send welcome"' in worker.log.read_text() and "watching skips" in server.log.read_text())
    assert not leaks(*said, *in_redis(site), stored_errors(site), server.log.read_text(), worker.log.read_text())
