"""The tasks that the service sends by itself name no user: not in the broker, and not in what Flower or a log gets."""

import base64
import json
import logging
from traceback import format_exception

import pytest
from celery import Celery

from tasks.broker import troubles
from tasks.celery_tasks import wakeups
from tasks.operations import sweep
from tasks.projection import lanes
from tasks.projection.background import TaskFailed
from tasks.refold import rebuild_jobs
from tasks.runtime.wakeups import MERGE_HEADER
from tests.events import merged, recalled, voided
from tests.readings import run_task
from tests.together import declared


def queued(site):
    """Each message in the broker, with its body decoded."""
    broker = site.service.broker
    messages = (json.loads(one) for key in broker.scan_iter(_type="list") for one in broker.lrange(key, 0, -1))
    return [one | {"body": base64.b64decode(one["body"]).decode()} for one in messages]


def test_no_message_in_the_broker_names_a_user(site, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    module = site.folder / "mirrored.py"
    module.write_text(f"from {declared.__name__} import REACTIONS\nmirror = REACTIONS['mirror']")
    site.load(declared.__name__, module)
    failing, void = recalled("MARK-parked"), recalled("MARK-user")
    monkeypatch.setattr(declared.outside, "failing", {("tally", failing["event_id"])})
    site.append([failing, void, recalled("MARK-guest"), voided(void), merged("MARK-guest", "MARK-user")])
    rebuild_jobs.request(site.service, ["trail"], "MARK-user")
    site.project()
    site.cli("erase", "MARK-user", "--yes", status=None)
    sweep.maintain(site.service)

    messages = queued(site)
    sent = {one["headers"]["task"].removeprefix("projections.") for one in messages}
    assert sent >= {"project", "retry_parked", "rebuild_chunks", "deliver"}
    assert all(name in str(messages) for name in ("deliver cache", "deliver reaction mirror"))
    assert "MARK" not in str(messages) + caplog.text
    assert all(one["headers"]["ignore_result"] for one in messages)


def test_the_text_of_an_unexpected_error_reaches_only_status(site, monkeypatch):
    user = "MARK"
    monkeypatch.setattr(lanes, "project", lambda *_: {}[user])
    site.append([recalled(user)])
    with pytest.raises(TaskFailed, match="KeyError") as raised:
        run_task(site.service, wakeups.project, projector="stats")
    shown = "".join(format_exception(raised.value)) + repr(raised.value)
    assert user not in shown and "in <lambda>" in shown
    assert "stats: cannot apply its events: KeyError: 'MARK'" in site.cli("status").stdout


def test_a_failure_of_beat_s_sweep_shows_only_until_a_runner_s_sweep_succeeds(site):
    (app := Celery(set_as_current=False)).service = lambda: site.service
    (from_beat := app.tasks[wakeups.sweep.name]).push_request({MERGE_HEADER: "periodic sweep stats"})
    site.sql("ALTER TABLE projection_engine.parked RENAME TO away")
    from_beat.run(projector="stats")
    assert [one.projector for one in troubles.current(site.service.broker)] == ["stats"]

    site.sql("ALTER TABLE projection_engine.away RENAME TO parked")
    run_task(site.service, wakeups.sweep, projector="stats")
    assert troubles.current(site.service.broker) == []
