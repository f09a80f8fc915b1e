"""What the deployment's files must say. `.ci/deploy` checks their syntax with their own tools."""

import re
import shlex
import tomllib
from urllib.parse import urlsplit

import click
import pytest
import yaml

from tests.deploy.roles import Secret, alerts, cloud_run_roles, compose_roles, compose_services, container_of, manifests
from tests.site import ROOT
from workers.bootstrap import registry_of
from workers.cli import main
from workers.http import quotas
from workers.settings import Settings

QUEUES = registry_of(Settings(bq_sync_enabled=True, bq_sync_project_id="any")).queues
RUNBOOK = ROOT / "docs/how-to/runbook.md"
FOR_TOKENS = ("TOKEN_SECRETS", "TOKEN_AUDIENCE", "CORS_ORIGINS")
FOR_PUSH = ("PUBSUB_PUSH_AUDIENCE", "PUBSUB_PUSH_SERVICE_ACCOUNT")
both = pytest.mark.parametrize("roles", [compose_roles(), cloud_run_roles()], ids=["compose", "cloud run"])
SERVICES = {name: manifest for name, manifest in manifests().items() if manifest["kind"] == "Service"}


def test_compose_has_a_worker_service_for_each_queue():
    assert sorted(role.queues for role in compose_roles().values() if role.queues) == sorted([one] for one in QUEUES)


def test_cloud_run_serves_each_queue_once():
    assert sorted(queue for role in cloud_run_roles().values() for queue in role.queues) == sorted(QUEUES)


@both
def test_every_variable_is_a_setting(roles):
    assert {name.lower() for role in roles.values() for name in role.environment} <= set(Settings.model_fields)


@both
def test_all_roles_agree_on_what_they_share(roles):
    own = ("API_TOKEN", "BIND_HOST", *FOR_TOKENS, *FOR_PUSH, "MAX_STREAMS", "MAX_WAITS", "DATABASE_MAX_CONNECTIONS")
    shared = [{name: value for name, value in role.environment.items() if name not in own} for role in roles.values()]
    assert shared == [roles["migrate"].environment] * len(roles)


def test_both_servers_take_the_same_tokens_and_no_other_role_has_their_secrets():
    roles = cloud_run_roles()
    assert all(roles["api"].environment[name] == roles["streams"].environment[name] for name in FOR_TOKENS)
    assert {name for name, role in roles.items() if "TOKEN_SECRETS" in role.environment} == {"api", "streams"}


@pytest.mark.parametrize(("name", "kept_free"), [("api", 400), ("streams", 50)])
def test_streams_and_waits_cannot_take_all_of_an_instance_s_requests(name, kept_free):
    environment = cloud_run_roles()[name].environment
    streams = int(environment["MAX_STREAMS"])
    most = streams + quotas.STREAMS_OF_A_USER + streams // 10 + quotas.SPARE_LOGINS
    most += int(environment["MAX_WAITS"]) + quotas.WAITS_OF_A_USER if name == "api" else 0
    assert most + kept_free <= SERVICES[name]["spec"]["template"]["spec"]["containerConcurrency"] <= 1000


def test_the_release_steps_name_every_service_and_secret():
    manual = (ROOT / "docs/how-to/deployment.md").read_text()
    in_order = re.search("for role in (.*); do", manual)[1].split()
    assert sorted(in_order) == sorted(SERVICES) and in_order[:2] == ["beat", "worker-upkeep"]
    values = {value for role in cloud_run_roles().values() for value in role.environment.values()}
    granted = "".join(re.findall(r"secretAccessor` \| (.*)", manual))
    assert all(f"`{value.name}`" in granted for value in values if isinstance(value, Secret))


@pytest.mark.parametrize("name", manifests())
def test_a_manifest_keeps_to_two_cpus_and_a_gibibyte_and_has_its_secrets_by_reference(name):
    limits = container_of(manifests()[name])["resources"]["limits"]
    assert limits["cpu"] in ("1", "2") and limits["memory"] in ("512Mi", "1Gi")
    environment = cloud_run_roles()[name].environment
    given = {field.upper() for field, info in Settings.model_fields.items() if "SecretStr" in str(info.annotation)}
    given &= set(environment)
    assert {"DATABASE_URL", "REDIS_URL"} <= given
    assert all(isinstance(environment[variable], Secret) for variable in given)


@pytest.mark.parametrize("name", SERVICES)
def test_a_service_always_has_an_instance_and_its_cpu_and_is_not_public(name):
    annotations = SERVICES[name]["spec"]["template"]["metadata"]["annotations"]
    assert annotations["run.googleapis.com/cpu-throttling"] == "false"
    least, most = (int(annotations[f"autoscaling.knative.dev/{bound}Scale"]) for bound in ("min", "max"))
    assert 1 <= least <= most
    assert SERVICES[name]["metadata"]["annotations"]["run.googleapis.com/ingress"] == "internal"


@pytest.mark.parametrize("name", SERVICES)
def test_a_service_is_probed_where_it_listens_and_within_cloud_runs_limits(name):
    container = container_of(SERVICES[name])
    [port] = container["ports"]
    assert cloud_run_roles()[name].environment["BIND_HOST"] == "0.0.0.0"
    for probe in (container["startupProbe"], container["livenessProbe"]):
        assert probe["httpGet"]["port"] == port["containerPort"]
        assert probe["httpGet"]["path"] != "/health"  # Lag and outages would then restart it.
        assert probe["timeoutSeconds"] <= probe["periodSeconds"]
        assert probe["periodSeconds"] * probe["failureThreshold"] <= 240


def test_whatever_compose_keeps_running_has_a_health_check_and_opens_only_loopback():
    for name, service in compose_services().items():
        assert ("healthcheck" in service) == ("restart" in service) == (name not in ("migrate", "pubsub-setup")), name
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", ())), name


def test_the_addresses_in_compose_are_its_services():
    services = compose_services()
    settings = services["api"]["environment"]
    [job] = yaml.safe_load((ROOT / "deploy/prometheus/prometheus.yml").read_text())["scrape_configs"]
    [target] = job["static_configs"][0]["targets"]
    for url in (
        settings["DATABASE_URL"],
        settings["REDIS_URL"],
        f"//{settings['PUBSUB_EMULATOR_HOST']}",
        f"//{target}",
    ):
        address = urlsplit(url)
        assert str(address.port) in " ".join(services[address.hostname]["healthcheck"]["test"]), url
    login, server = urlsplit(settings["DATABASE_URL"]), services["postgres"]["environment"]
    assert (login.username, login.password) == (server["POSTGRES_USER"], server["POSTGRES_PASSWORD"])
    assert login.path == f"/{server['POSTGRES_USER']}"


def test_the_image_installs_the_lock_file_by_its_hashes_and_does_not_run_as_root():
    dockerfile = (ROOT / "Dockerfile").read_text()
    locked, own = re.findall(r"pip install ([^&\n]*)", dockerfile)
    assert "--require-hashes" in locked and locked.endswith("-r requirements/runtime.lock") and "--no-deps" in own
    assert int(re.findall(r"^USER (.*)", dockerfile.rpartition("\nFROM ")[2], re.MULTILINE)[-1]) > 0


def test_the_image_has_the_packages_for_tracing():
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["otel"]
    locked = re.findall(r"^([\w-]+)==", (ROOT / "requirements/runtime.lock").read_text(), re.MULTILINE)
    assert {requirement.partition(">")[0] for requirement in extra} <= set(locked)


def test_the_build_context_is_what_the_wheel_needs_and_nothing_else():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]
    needed = {*wheel["only-include"], *wheel["force-include"], project["project"]["readme"]}
    first, *patterns = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    let_in = {pattern[1:] for pattern in patterns if pattern.startswith("!")}
    assert (first, let_in) == ("*", needed | {"pyproject.toml", "requirements/runtime.lock"})


@pytest.mark.parametrize("name", alerts())
def test_an_alert_links_to_the_runbook_entry_that_names_it(name):
    entries = [entry.partition("\n") for entry in RUNBOOK.read_text().split("\n## ")]
    by_link = {f"docs/how-to/runbook.md#{heading.lower().replace(' ', '-')}": text for heading, _, text in entries}
    assert f"`{name}`" in by_link[alerts()[name]["annotations"]["runbook"]]


def test_every_alert_is_tested_both_quiet_and_firing():
    cases = yaml.safe_load((ROOT / "deploy/prometheus/rules.test.yml").read_text())["tests"]
    checked = {(one["alertname"], "exp_alerts" in one) for case in cases for one in case["alert_rule_test"]}
    assert checked == {(name, firing) for name in alerts() for firing in (False, True)}


def test_the_runbooks_commands_and_options_exist():
    lines = re.findall(r"(?:^|`|\$ )projections ([^`#|\n]+)", RUNBOOK.read_text(), re.MULTILINE)
    assert len(lines) > 30
    for line in lines:
        command, words = main, shlex.split(line)
        while isinstance(command, click.Group):
            command = command.get_command(click.Context(command), words.pop(0))
            assert command, line
        known = {option for parameter in command.params for option in parameter.opts}
        assert {word for word in words if word.startswith("--")} <= known, line


@pytest.mark.parametrize("name", SERVICES)
def test_each_release_makes_a_revision_and_keeps_the_invoker_setting(name):
    text = (ROOT / "deploy" / "cloud-run" / f"{name}.yaml").read_text()
    written = yaml.safe_load(text)
    assert "${DEPLOYED_AT}" in written["spec"]["template"]["metadata"]["labels"].values()
    invoker = written["metadata"]["annotations"].get("run.googleapis.com/invoker-iam-disabled")
    assert invoker == ("${INVOKER_IAM_DISABLED}" if name in ("api", "streams", "flower") else None)
    exported = " ".join(re.findall("^export .*", (ROOT / "docs/how-to/deployment.md").read_text(), re.MULTILINE))
    assert set(re.findall(r"\$\{(\w+)", text)) <= set(re.findall(r"(\w+)=", exported))
