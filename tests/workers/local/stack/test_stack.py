import json
import logging
import socket
import sys

import pytest
from pydantic import SecretStr

from tasks.db.errors import Problem
from tests.workers.local.stack.foreground import read_env
from workers.local.stack.child import Child
from workers.local.stack.commands import commands
from workers.local.stack.stack import WEB, Stack
from workers.local.stack.web import WebServer
from workers.settings import Settings

LISTEN = (
    "import os, socket, time; s = socket.create_server(('127.0.0.1', int(os.environ['METRICS_PORT']))); time.sleep(99)"
)
NOTHING = (*WEB, "worker", "beat")


@pytest.mark.slow
def test_it_runs_the_chosen_processes_and_waits_for_their_queues(site):
    with Stack(site.service.settings, without=(*WEB, "beat"), drain_seconds=0) as stack:
        assert list(stack.children) == ["worker"]
        assert stack.service.heartbeats.served(queues := stack.service.registry.queues) == set(queues)
        assert "API_URL" not in read_env(stack.env_file)
    assert not stack.children["worker"].running


def test_a_given_token_is_shared_and_not_kept(site):
    settings = site.service.settings.model_copy(update={"api_token": SecretStr("a,b: c\r\n")})
    with Stack(settings, without=NOTHING) as stack:
        assert read_env(stack.env_file)["API_TOKEN"] == "a,b: c"
    assert not any("a,b" in path.read_text() for path in stack.folder.iterdir())


def test_a_server_that_cannot_start_ends_the_stack_with_its_last_words(site):
    extra = {"api": [sys.executable, "-c", "raise SystemExit('no luck')"], "idle": ["sleep", "99"]}
    stack = Stack(site.service.settings.model_copy(update={"metrics_port": 0}), without=NOTHING, extra=extra)
    with pytest.raises(Problem, match=r"(?s)api exited with status 1.*no luck"), stack:
        pass
    assert not stack.children["idle"].running
    assert not stack.env_file.exists()


def test_a_server_that_loses_its_port_to_another_moves(tmp_path):
    server = WebServer("api", tmp_path, [sys.executable, "-c", LISTEN], {}, ("127.0.0.1", 0), quiet=True)
    with socket.create_server(("127.0.0.1", lost := server.port)):
        server.start()
    try:
        assert server.port != lost
        socket.create_connection(("127.0.0.1", server.port)).close()
    finally:
        server.kill()


@pytest.mark.parametrize(
    ("given", "bridged"),
    [({}, False), ({"pubsub_project_id": "p"}, True), ({"pubsub_subscription": "projects/p/subscriptions/s"}, True)],
)
def test_the_bridge_runs_when_pubsub_is_configured(given, bridged):
    assert ("bridge" in commands(Settings(**given))) == bridged


@pytest.mark.parametrize(("name", "cause"), [("env", "no stack wrote"), ("", "cannot use")])
def test_a_data_folder_that_is_something_else_is_refused_and_left_alone(tmp_path, name, cause):
    mine = tmp_path / "data" / name
    mine.parent.mkdir(exist_ok=True)
    mine.write_text("mine")
    with pytest.raises(Problem, match=cause), Stack(Settings(projections_data_dir=tmp_path / "data")):
        pass
    assert mine.read_text() == "mine"


def test_off_a_terminal_a_child_s_json_passes_and_its_other_lines_are_logged(tmp_path, capsys, caplog):
    child = Child("talker", tmp_path, ["sh", "-c", """echo '{"a": 1}'; echo; echo 'Error: no' >&2"""], quiet=False)
    child.launch()
    child._process.wait()
    child.kill()
    assert json.loads(capsys.readouterr().err) == {"a": 1}
    assert caplog.record_tuples == [("talker", logging.ERROR, "Error: no")]
