"""Driving one version of the service by what is public: commands, settings, HTTP routes and SQL on public tables."""

import json
import re
import shlex
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
import psycopg2
from checking import PATIENCE_SECONDS, eventually, expect

ENV_FILE = Path(".projections/env")
OUTCOMES = ("accepted", "duplicate", "erased", "rejected")


def stack_settings():
    return dict(word.split("=", 1) for word in shlex.split(ENV_FILE.read_text()))


def query(sql):
    with closing(psycopg2.connect(stack_settings()["DATABASE_URL"])) as link, link, link.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchall() if cursor.description else None


class Version:
    """The service as one virtual environment has it, run in the working directory.

    A command costs about a second of CPU and a request almost none, so most checks use requests.
    """

    def __init__(self, venv, environment):
        self.programs, self.environment = Path(venv, "bin"), environment
        self.log = Path("up.log")
        self.has_stopped = False

    def run(self, command, lines="", status=0, program="projections", **variables):
        return self._run(command, lines, status, program, variables).stdout

    def error_of(self, command):
        return self._run(command, "", 1, "projections", {}).stderr

    def _run(self, command, lines, status, program, variables):
        options = {"timeout": PATIENCE_SECONDS, "capture_output": True, "text": True, "input": lines}
        path = self.programs / program
        done = subprocess.run([path, *command.split()], env=self.environment | variables, **options)
        expect(f"the status of {path} {command}\n{done.stdout}{done.stderr}", done.returncode, status)
        return done

    def ingest(self, lines, status=0):
        """Append with the command, and return the counts that are not 0."""
        counts = re.findall(r"(\d+) (\w+)", self.run("ingest -", lines, status))
        return {outcome: int(count) for count, outcome in counts if count != "0"}

    def listed(self, what):
        return json.loads(self.run(f"{what} list --json"))

    def get(self, path, **parameters):
        return self._answer(self.http.get(path, params=parameters))

    def post(self, path, **body):
        return self._answer(self.http.post(path, json=body))

    def send(self, lines, *, wait=True):
        """Append over HTTP, wait for the read models, and return the counts that are not 0."""
        receipt = self._answer(self.http.post("events", content=lines))
        for user in {json.loads(line).get("user_id") for line in lines.splitlines() if wait} - {None}:
            # Waiting for everyone would fail while any user is parked.
            self.get("wait", position=receipt["position"], user_id=user, timeout=60)
        return {outcome: receipt[outcome] for outcome in OUTCOMES if receipt[outcome]}

    def store(self, lines, *, wait=True):
        expect(f"the outcome of\n{lines}", self.send(lines, wait=wait), {"accepted": len(lines.splitlines())})

    def _answer(self, response):
        request = response.request
        expect(f"the success of {request.method} {request.url}\n{response.text}", response.is_success, True)
        return response.json()

    @contextmanager
    def up(self):
        command = [self.programs / "projections", "up"]
        with self.log.open("w") as output:
            stack = subprocess.Popen(command, env=self.environment, stdout=output, stderr=output)
        try:
            eventually("`projections up` to start", lambda: stack.poll() is not None or ENV_FILE.exists(), True)
            expect("`projections up` exited", stack.poll(), None)
            settings = stack_settings()
            options = {"timeout": PATIENCE_SECONDS, "trust_env": False, "limits": httpx.Limits(keepalive_expiry=1)}
            headers = {"Authorization": f"Bearer {settings['API_TOKEN']}"}
            with httpx.Client(base_url=f"{settings['API_URL']}/api", headers=headers, **options) as self.http:
                yield
        except BaseException:
            print(f"The end of the log of {command[0]} up:\n{self.log.read_text()[-3000:]}", file=sys.stderr)
            raise
        finally:
            stack.terminate()
            stack.wait()
            self.has_stopped = True
        expect("the status of `projections up`", stack.returncode, 0)
