import json
import re
import signal
import socket
import stat

import httpx
import psutil
import pytest

from tasks.pubsub.admin import set_up
from tests.deploy.containers import status_of
from tests.doubles.pubsub_fixtures import pubsub  # noqa: F401
from tests.site import PATIENCE_SECONDS, until
from tests.workers.local.stack.foreground import Foreground, crowded
from workers.local.stack.processes import is_alive

pytestmark = pytest.mark.slow

PROJECTOR = """
from models import Projector, Row
from models.learning.events import ItemRecalled

{name} = Projector("{name}")

class Count(Row):
    table = "{name}_counts"
    user_id: str
    recalls: int = 0

@{name}.on
def recalled(event: ItemRecalled, row: Count) -> None:
    row.recalls += 1
"""


def recall(user):
    ids = {"event_id": f"evt_{user}", "user_id": user, "item_id": "itm", "progress_id": "prg"}
    return json.dumps({"event_type": "ItemRecalled", "occurred_at": "2025-01-01T00:00:00Z", "recall_quality": 4} | ids)


def reviews(up, user):
    return json.loads(up.run("show", user, "--json"))["progress"]["total_reviews"]


@pytest.fixture(scope="module")
def taken():
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        yield str(stranger.getsockname()[1])


@pytest.fixture(scope="module")
def up(tmp_path_factory, taken):
    folder = crowded(tmp_path_factory.mktemp("it's a project"))
    (folder / "mine").mkdir()
    (folder / "mine" / "dotted.py").write_text(PROJECTOR.format(name="dotted"))
    (folder / "mine" / "by_path.py").write_text(PROJECTOR.format(name="by_path"))
    variables = {"METRICS_PORT": taken, "FLOWER_PORT": taken, "PROJECTOR_MODULES": "mine.dotted,mine/by_path.py"}
    with Foreground(folder, "up", **variables) as running:
        yield running.says("Ready")


def test_other_commands_find_it_and_its_workers_run_the_user_s_projectors(up):
    assert "1 accepted" in up.run("ingest", "-", "--wait", input=recall("ann"))
    for table in ("dotted_counts", "by_path_counts"):
        assert json.loads(up.run("show", "ann", "--table", table, "--json"))[0]["recalls"] == 1


def test_the_env_file_is_private_and_leads_to_pages_on_free_ports(up, taken):
    env = up.env
    assert stat.S_IMODE(up.env_file.stat().st_mode) == 0o600
    assert httpx.get(f"{env['API_URL']}/livez", timeout=PATIENCE_SECONDS).status_code == 200
    login = "operator", env["API_TOKEN"]
    assert httpx.get(env["FLOWER_URL"], auth=login, timeout=PATIENCE_SECONDS).status_code == 200
    assert all(env[name] in up.output and not env[name].endswith(taken) for name in ("API_URL", "FLOWER_URL"))


def test_everything_listens_on_loopback_and_no_command_line_has_a_secret(up):
    sockets, lines = [], ""
    for process in up.family():
        if is_alive(process) and not process.cmdline()[0].startswith("postgres:"):  # Backends come and go.
            sockets += [one.laddr for one in process.net_connections() if one.status == psutil.CONN_LISTEN]
            lines += " ".join(process.cmdline())
    assert [address.ip for address in set(sockets)] == ["127.0.0.1"] * 4
    assert not any(secret in lines for secret in secrets_of(up.env))


def secrets_of(env):
    return [env["API_TOKEN"], *(httpx.URL(env[name]).password for name in ("DATABASE_URL", "REDIS_URL"))]


def test_a_second_stack_in_the_same_folder_is_refused_and_harms_nothing(up):
    env = up.env
    assert f"already running in {up.env_file.parent} (pid {up.process.pid})" in up.run("up", status=1)
    assert up.env == env


def test_children_that_die_come_back_and_the_log_stays_json_without_secrets(up):
    names = ("postgres/postgres", "redis/redis", "run/worker", "run/api")
    for name in names:
        _, (pid, _) = json.loads((up.env_file.parent / f"{name}.process").read_text())
        psutil.Process(pid).kill()
    until(lambda: up.output.count(" ready.") == 2)
    up.run("ingest", "-", "--wait", input=recall("bob"))
    assert reviews(up, "bob") == 1
    until(lambda: status_of(httpx.URL(up.env["API_URL"]).port) == 200)
    messages = [json.loads(line)["message"] for line in up.output.splitlines()]
    assert all(any(f"{name.split('/')[1]} was killed by signal 9" in one for one in messages) for name in names)
    assert not any(secret in up.output for secret in secrets_of(up.env))


def test_data_and_token_survive_kill_9_also_in_a_shell_that_read_the_env_file(tmp_path):
    with Foreground(tmp_path, "up") as first:
        first.says("Ready").run("ingest", "-", input=recall("ann"))
        env = first.env
        _, left = first.end(signal.SIGKILL)
        until(lambda: not any(map(is_alive, left)))
    with Foreground(tmp_path, "up", DATABASE_URL=env["DATABASE_URL"], REDIS_URL=env["REDIS_URL"]) as second:
        second.says("Ready").run("wait")
        assert reviews(second, "ann") == 1
        assert second.env["API_TOKEN"] == env["API_TOKEN"]
        assert second.end(signal.SIGTERM) == (0, [])
        assert not second.env_file.exists()
        assert {json.loads(line)["severity"] for line in second.output.splitlines()} <= {"INFO", "WARNING"}


def test_on_a_terminal_with_given_servers_and_pubsub(site, pubsub, tmp_path):  # noqa: F811
    set_up(pubsub)
    urls = {name: site.variables[name] for name in ("DATABASE_URL", "REDIS_URL")}
    with Foreground(tmp_path, "up", terminal=True, **urls, **pubsub.env) as up:
        up.says("Ready: api, beat, bridge, flower, worker").says("Ctrl-C")
        assert re.search(f"Password +{up.env['API_TOKEN']}", up.output)
        assert urls.items() <= up.env.items()
        up.run("publish", "-", input=recall("ann"))
        until(lambda: site.rows("item_progress_view", user_id="ann"))
        assert up.end(signal.SIGINT) == (0, [])
        assert "Traceback" not in up.output


def test_ctrl_c_while_it_starts_leaves_nothing_behind(tmp_path):
    with Foreground(tmp_path, "up") as up:
        until((up.env_file.parent / "postgres" / "postgres.process").exists)
        assert up.end(signal.SIGINT) == (0, [])
        assert "Traceback" not in up.output
