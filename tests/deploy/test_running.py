"""Each deployment's own command lines, environments and probes, on real servers and the doubles of Google's."""

import json
import re
import shutil
from contextlib import ExitStack, contextmanager

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests import events
from tests.deploy import vm
from tests.deploy.containers import Container, get
from tests.deploy.roles import COMPOSE_VARIABLES, Secret, alerts, cloud_run_roles, compose_roles
from tests.doubles.bigquery import BigQueryDouble
from tests.doubles.pubsub import PubSubDouble
from tests.site import ROOT, until
from tests.workers.http.serving import SECRETS, answer, bearing, client, listening, refusal, serving

pytestmark = pytest.mark.slow

TOKEN = COMPOSE_VARIABLES["API_TOKEN"]
SERVERS = ("api", "streams")
TABLES = ("item_progress_view", "learning_session_view", "learning_stats_daily")


def secrets_of(site):
    return {
        Secret("projections-database-url"): site.variables["DATABASE_URL"],
        Secret("projections-redis-url"): site.variables["REDIS_URL"],
        Secret("projections-api-token"): TOKEN,
        Secret("projections-token-secrets"): SECRETS[0],
    }


def containers_of(roles, site, ours):
    return {name: Container(name, role, site.folder / "run", ours) for name, role in roles.items()}


@contextmanager
def running(containers):
    """Jobs run to their end first. Yields the others, once their probes pass."""
    services = {name: container for name, container in containers.items() if container.probes}
    with ExitStack() as cleanup:
        for name, container in containers.items():
            cleanup.callback(container.kill)
            if name not in services:
                container.run_to_its_end()
        for container in services.values():
            container.launch()
        for container in services.values():
            container.wait_until_ready()
        yield services


def check_an_event_goes_through(site, services):
    api, flower = services["api"].port, services["flower"].port
    (file := site.folder / "event.json").write_text(json.dumps(events.recalled("ann", session_id="s1")))
    site.cli("publish", file)
    until(lambda: all(map(site.rows, TABLES)))
    progress = get(api, "/api/users/ann/progress", headers={"Authorization": f"Bearer {TOKEN}"})
    assert progress.json()["total_items_learned"] == 1
    health = until(lambda: (found := get(api, "/health").json())["status"] == "healthy" and found)
    assert health["subscription_connected"] is True
    assert (get(api, "/api/status").status_code, get(flower, "/").status_code) == (401, 401)
    workers = [name for name, container in services.items() if container.role.queues]
    until(lambda: len(get(flower, "/api/workers?status=1", auth=("operator", TOKEN)).json()) == len(workers))


def check_the_logs_are_json(services):
    for container in services.values():
        assert all("message" in json.loads(line) for line in container.log.read_text().splitlines())


def check_each_probe_fails_with_its_process(services):
    for name, container in services.items():
        assert container.running, name
        container.kill()
        assert not any(container.probed()), name


def check_the_alerts_use_real_series(*texts):
    samples = [sample for text in texts for family in text_string_to_metric_families(text) for sample in family.samples]
    for name, rule in alerts().items():
        grouped_by = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", rule["expr"])))) - {"instance"}
        assert set(re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"])) <= grouped_by, name
        selectors = re.findall(r"\((\w+)(?:\{(.*?)\})?[\[)]", re.sub(r"by \(.*?\)", "", rule["expr"]))
        assert selectors, name
        for metric, matchers in selectors:
            wanted = set(re.findall(r'(\w+)="(.*?)"', matchers))
            found = [one.labels for one in samples if one.name == metric]
            assert any(wanted <= labels.items() and grouped_by <= labels.keys() for labels in found), (name, metric)


def test_the_compose_services_project_an_event_and_report_what_the_alerts_read(new_site):
    """Cloud Run's roles, but for its workers and servers, are the same processes, so these answer their probes too."""
    roles = compose_roles(BQ_SYNC_ENABLED="true", BQ_SYNC_PROJECT_ID="local")
    # The Compose file deploys no reaction and no derived table.
    (reacting := new_site()).load(ROOT / "examples/reminders.py", ROOT / "examples/badges.py")
    with serving(reacting) as api:
        of_sinks = "\n".join(re.findall(r".*_(?:reaction|derived)_.*", api.get("/metrics").text))
    with PubSubDouble() as pubsub, BigQueryDouble() as bigquery:
        project = roles["bridge"].environment["PUBSUB_PROJECT_ID"]
        site = new_site(migrated=False, PUBSUB_PROJECT_ID=project, PUBSUB_EMULATOR_HOST=pubsub.host)
        ours = {name: site.variables[name] for name in ("DATABASE_URL", "REDIS_URL", "PUBSUB_EMULATOR_HOST")}
        containers = containers_of(roles, site, ours)
        on_cloud_run = cloud_run_roles(PROJECT_ID=project, BQ_SYNC_ENABLED="true")
        for name, twin in containers_of(on_cloud_run, site, secrets_of(site)).items():
            twin.environment["PUBSUB_EMULATOR_HOST"] = pubsub.host
            if not twin.role.queues and name not in SERVERS:
                containers[name].stand_in_for(twin)
        for container in containers.values():
            container.environment |= {"BQ_SYNC_API_ENDPOINT": bigquery.url}
        with running(containers) as services:
            check_an_event_goes_through(site, services)
            until(lambda: site.rows("projection_engine.bq_sync_queue", table_name="journal"))
            check_the_alerts_use_real_series(get(services["api"].port, "/metrics").text, of_sinks)
            check_the_logs_are_json(services)
            check_each_probe_fails_with_its_process(services)


def test_cloud_run_s_workers_project_an_event_with_bigquery_off(site):
    workers = {name: role for name, role in cloud_run_roles().items() if role.queues}
    with running(containers_of(workers, site, secrets_of(site))) as services:
        site.append([events.recalled("ann", session_id="s1")])
        until(lambda: all(map(site.rows, TABLES)))
        check_the_logs_are_json(services)
        check_each_probe_fails_with_its_process(services)


def test_cloud_run_s_api_takes_a_device_s_event_and_only_the_other_server_streams_it(site):
    push = {"PUBSUB_PUSH_AUDIENCE": "https://api.example", "PUBSUB_PUSH_SERVICE_ACCOUNT": "push@example.com"}
    roles = cloud_run_roles(PUBSUB_SUBSCRIPTION="none", **push)
    with running(containers_of({name: roles[name] for name in SERVERS}, site, secrets_of(site))) as services:
        urls = {name: f"http://127.0.0.1:{services[name].port}" for name in SERVERS}
        device = bearing("read write", sub="ann", aud="projections")
        with client(urls["api"], TOKEN) as api, client(urls["streams"], TOKEN) as streams:
            assert "use the one that serves streams" in refusal(api.get("/api/live", headers=device), 404)
            with listening(streams, device) as frames, listening(api, source="journal") as operators:
                answer(api.post("/api/events", json=(sent := events.recalled("ann")), headers=device))
                assert next(frames)["data"]["event"] == next(operators)["data"]["event"] == sent
            assert "OIDC" in refusal(api.post("/pubsub/push", headers={"Authorization": ""}), 401)
            assert answer(api.get("/api/status"))["subscription_connected"] is None
        check_the_logs_are_json(services)
        check_each_probe_fails_with_its_process(services)


def test_the_systemd_units_run_in_an_app_s_database_as_the_how_to_says(postgres_server, site):
    """The bridge's command is the one that the local stack runs."""
    (folder := site.folder / "run").mkdir()
    shutil.copy(ROOT / "examples/leaderboard.py", folder)
    roles = vm.units()
    assert roles.pop("bridge").command == ["projections", "bridge"]
    with vm.existing_database(postgres_server) as database, ExitStack() as cleanup:
        ours = {"DATABASE_URL": database.url("projection_service"), "REDIS_URL": site.variables["REDIS_URL"]}
        units = containers_of(roles, site, ours | {"API_TOKEN": TOKEN, "TOKEN_SECRETS": SECRETS[0]})
        units.pop("migrate").run_to_its_end()
        for unit in units.values():
            cleanup.callback(unit.kill)
            unit.launch()
        database.run("app_owner", vm.LET_THE_APP_IN + vm.LET_THE_APP_RECORD)
        units["api"].wait_until_ready()
        with client(f"http://127.0.0.1:{units['api'].port}", TOKEN) as api:
            database.run("app_user", f"SELECT projection_engine.record('{json.dumps(events.recalled('ann'))}')")
            until(lambda: database.run("app_user", "SELECT user_id FROM read_models.weekly_leaderboard") == [("ann",)])
            until(lambda: api.get("/health").json()["status"] == "healthy")
        assert database.run("app_user", "SELECT total_reviews FROM read_models.user_progress_view") == [(1,)]
        check_the_logs_are_json(units)
        for unit in units.values():
            unit.ask_to_stop()
        until(lambda: not any(unit.running for unit in units.values()))
        assert {unit.status for unit in units.values()} <= {0, -15}
