"""Roles run as local processes. Only their addresses change: each gets a loopback port, and the servers are ours."""

import os
import subprocess
import sys
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

import httpx

from tests.deploy.roles import Secret
from tests.site import PATIENCE_SECONDS, until
from tests.timing import PATIENT
from workers.local.stack.child import Child
from workers.local.stack.ports import LOOPBACK, free_port
from workers.settings import Settings


def get(port, path, **options):
    """Over plain HTTP, so there are no certificates to load."""
    with httpx.Client(trust_env=False, verify=False, timeout=PATIENCE_SECONDS) as client:
        return client.get(f"http://{LOOPBACK}:{port}{path}", **options)


def status_of(port, path="/livez"):
    """None if nothing answers."""
    with suppress(OSError), closing(HTTPConnection(LOOPBACK, port, timeout=PATIENCE_SECONDS)) as server:
        server.request("GET", path)
        return server.getresponse().status


class Container(Child):
    """It inherits no setting, so the role must bring all that it needs. `ours` replaces addresses and secrets."""

    def __init__(self, name, role, folder, ours):
        self.role = role
        self.probes = list(role.probes)
        environment = {
            variable: ours[value if isinstance(value, Secret) else variable]
            if {value, variable} & ours.keys()
            else value
            for variable, value in role.environment.items()
        }
        self._setting = setting = "flower_port" if "flower" in role.command else "metrics_port"
        self._declared_port = int(environment.get(setting.upper(), Settings.model_fields[setting].default))
        self.port = free_port()
        environment |= {"BIND_HOST": LOOPBACK, setting.upper(): str(self.port), "NO_GCE_CHECK": "true"}
        environment |= PATIENT.variables() | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"}
        super().__init__(name, folder, role.command, environment)

    def stand_in_for(self, twin):
        """Take on the probes of a role that would be the same process."""
        assert (twin.command, twin._declared_port) == (self.command, self._declared_port)
        differing = (twin.environment | {self._setting.upper(): str(self.port)}).items() ^ self.environment.items()
        assert differing == {("PUBSUB_SUBSCRIPTION", "progress-projection"), ("PUBSUB_ENDPOINT", "")}  # The defaults.
        self.probes += twin.probes

    def run_to_its_end(self):
        self.launch()
        until(lambda: not self.running)
        assert self.status == 0, self.exit_report()

    def probed(self):
        """The outcome of each of its probes."""
        return [self._passes(probe) for probe in self.probes]

    def _passes(self, probe):
        if isinstance(probe, dict):
            return probe["port"] == self._declared_port and status_of(self.port, probe["path"]) == 200
        assert str(self._declared_port) in probe
        command = [str(self.port) if word == str(self._declared_port) else word for word in probe]
        return (
            subprocess.run(command, env=self.environment, capture_output=True, timeout=PATIENCE_SECONDS).returncode == 0
        )

    def wait_until_ready(self):
        until(lambda: not self.running or (self._has_started() and all(self.probed())))
        assert self.running, self.exit_report()

    def _has_started(self):
        """Cheaper to ask again and again than a probe that is a process."""
        return status_of(self.port) not in (None, 503)
