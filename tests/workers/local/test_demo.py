import os
import re
import select
import shutil
import signal
import socket
from contextlib import closing
from datetime import date

import httpx
import msgspec
import psycopg2
import pytest

from tasks.db.errors import Problem
from tests.site import PATIENCE_SECONDS, until
from tests.workers.http.serving import client
from tests.workers.local.stack.foreground import Foreground, crowded, read_env
from workers.local.demo import prove
from workers.local.emulator import find_emulator
from workers.local.simulation import simulate

PROVED = "0 differences"


@pytest.fixture
def temporary(tmp_path):
    (tmp_path / "tmp").mkdir()
    return tmp_path / "tmp"


@pytest.mark.slow
def test_the_demo_proves_its_outcome_and_touches_nothing_of_the_user_s(tmp_path, temporary):
    with socket.create_server(("127.0.0.1", 0)) as theirs:
        address = f"127.0.0.1:{theirs.getsockname()[1]}"
        variables = {
            "DATABASE_URL": f"postgresql://{address}/theirs",
            "redis_url": f"redis://{address}",
            "CELERY_BROKER_WRITE_URL": f"redis://{address}",
            "PUBSUB_EMULATOR_HOST": address,
            "PUBSUB_PROJECT_ID": "theirs",
            "BQ_SYNC_ENABLED": "true",
            "BQ_SYNC_API_ENDPOINT": f"http://{address}",
            "PGSSLMODE": "require",
            "API_TOKEN": "their-token",
        }
        with Foreground(crowded(tmp_path), "demo", TMPDIR=str(temporary), **variables) as demo:
            assert demo.process.wait() == 0, demo.output
        assert not select.select([theirs], [], [], 0)[0]
    assert ("through Google's Pub/Sub emulator" if find_emulator() else "straight to the journal") in demo.output
    sent, repeats = re.search(r"([\d,]+) events were projected.* (\d+) were repeats", demo.output).groups()
    assert f"journal head {int(sent.replace(',', '')) - int(repeats)}\n" in demo.output
    assert re.search(r"usr_1 +Asia/Tokyo +[1-9]", demo.output)
    assert PROVED in demo.output and "; see `projections" not in demo.output
    assert "their-token" not in demo.output
    assert not list(temporary.iterdir())
    assert not (tmp_path / ".projections").exists()


@pytest.mark.slow
def test_the_live_demo_goes_on_until_ctrl_c_and_needs_no_emulator(tmp_path, temporary):
    path = [folder for folder in os.get_exec_path() if not shutil.which("gcloud", path=folder)]
    with Foreground(tmp_path, "demo", "--live", TMPDIR=str(temporary), PATH=os.pathsep.join(path)) as demo:
        demo.says("straight to the journal").says(PROVED).says("PROJECTIONS_DATA_DIR")
        [folder] = temporary.glob("projections-demo-*")
        env = read_env(folder / "env")
        assert env["API_URL"] in demo.output
        assert env["API_TOKEN"] not in demo.output
        assert httpx.get(f"{env['API_URL']}/livez", timeout=PATIENCE_SECONDS).is_success
        assert httpx.get(env["API_URL"], timeout=PATIENCE_SECONDS).is_success
        with closing(psycopg2.connect(env["DATABASE_URL"])) as connection, connection.cursor() as cursor:
            newcomers = "SELECT FROM user_progress_view WHERE user_id NOT BETWEEN 'usr_1' AND 'usr_6'"
            until(
                lambda: cursor.execute(f"{newcomers} AND last_activity > now() - interval '1 min'") or cursor.rowcount
            )
        with client(env["API_URL"], env["API_TOKEN"]) as api:
            assert [api.get(f"/api/{name}").json()["total"] for name in ("rejected", "gaps", "notices")] == [0, 0, 0]
        assert demo.end(signal.SIGINT) == (0, [])
    assert not list(temporary.iterdir())


def test_the_proof_fails_if_an_event_is_lost_or_a_row_is_wrong(site):
    events = list(simulate(1, 3, 1, date(2025, 1, 3)))
    site.append(map(msgspec.json.encode, events))
    site.project()
    assert prove(site.service, events).keys
    with pytest.raises(Problem, match="events are not the"):
        prove(site.service, [*events, {"event_id": "lost"}])
    site.sql("UPDATE learning_stats_daily SET new_items = new_items + 1")
    with pytest.raises(Problem, match="the first in stats"):
        prove(site.service, events)
