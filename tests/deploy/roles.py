"""What docker-compose.yml and the Cloud Run manifests say to run, in one form for both."""

import json
import re
import shlex
from dataclasses import dataclass

import yaml

from tests.site import ROOT

MANIFESTS = sorted((ROOT / "deploy" / "cloud-run").glob("*.yaml"))
# What docs/how-to/deployment.md has the operator set.
CLOUD_RUN_VARIABLES = {
    "PROJECT_ID": "my-project",
    "IMAGE": "projections:1",
    "NETWORK": "default",
    "SUBNET": "default",
    "STUDY_TIMEZONE": "UTC",
    "DAY_STARTS_AT": "0",
    "BQ_SYNC_ENABLED": "false",
    "INVOKER_IAM_DISABLED": "false",
    "INGRESS": "internal",
    "TOKEN_AUDIENCE": "projections",
    "CORS_ORIGINS": "",
    "ERASE_INACTIVE_AFTER_DAYS": "",
    "PUBSUB_SUBSCRIPTION": "progress-projection",
    "PUBSUB_ENDPOINT": "",
    "PUBSUB_PUSH_AUDIENCE": "",
    "PUBSUB_PUSH_SERVICE_ACCOUNT": "",
    "DEPLOYED_AT": "1736845200",
}
COMPOSE_VARIABLES = {"API_TOKEN": "a-long-token", "POSTGRES_PASSWORD": "password"}


@dataclass(frozen=True)
class Secret:
    name: str


@dataclass(frozen=True)
class Role:
    """A job has no probes. A probe is a command, or a port and a path."""

    command: list[str]
    environment: dict[str, str | Secret]
    probes: list[list[str] | dict[str, str | int]]

    @property
    def queues(self):
        return self.command[self.command.index("-Q") + 1].split(",") if "-Q" in self.command else []


def _filled(path, variables):
    def value(found):
        name, default = found.groups()
        return variables[name] if default is None else variables.get(name, default)

    return yaml.load(re.sub(r"\$\{(\w+)(?::-([^}]*)|:\?[^}]*)?\}", value, path.read_text()), yaml.CSafeLoader)


def compose_services(**variables):
    return _filled(ROOT / "docker-compose.yml", COMPOSE_VARIABLES | variables)["services"]


def _as_written(value):
    """Compose fills in variables after it has read the YAML, so they stay text."""
    return "" if value is None else value if isinstance(value, str) else json.dumps(value)


def compose_roles(**variables):
    return {
        name: Role(
            shlex.split(service["command"]),
            {name: _as_written(value) for name, value in service["environment"].items()},
            [service["healthcheck"]["test"][1:]] if "healthcheck" in service else [],
        )
        for name, service in compose_services(**variables).items()
        if "build" in service
    }


def manifests(**variables):
    return {path.stem: _filled(path, CLOUD_RUN_VARIABLES | variables) for path in MANIFESTS}


def container_of(manifest):
    spec = manifest["spec"]["template"]["spec"]
    [container] = (spec["template"]["spec"] if manifest["kind"] == "Job" else spec)["containers"]
    return container


def cloud_run_roles(**variables):
    return {name: _role_of(container_of(manifest)) for name, manifest in manifests(**variables).items()}


def _role_of(container):
    environment = {
        one["name"]: one["value"] if "value" in one else Secret(one["valueFrom"]["secretKeyRef"]["name"])
        for one in container["env"]
    }
    probes = [container[kind]["httpGet"] for kind in ("startupProbe", "livenessProbe") if kind in container]
    return Role([*container["command"], *container["args"]], environment, probes)


def alerts():
    groups = yaml.load((ROOT / "deploy" / "prometheus" / "rules.yml").read_text(), yaml.CSafeLoader)["groups"]
    return {rule["alert"]: rule for group in groups for rule in group["rules"]}
