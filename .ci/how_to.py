"""Runs the commands of the given pages in the working directory, with Python standing in for psql and curl."""

import json
import os
import re
import shlex
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import psycopg2

import models

PAGE = "".join(Path(name).read_text() for name in sys.argv[1:])
PATIENCE_SECONDS = 300
ENV_FILE = Path(".projections/env")
TAKEN = {"event_type": "HandleClaimed", "event_id": "taken", "occurred_at": "2025-01-14T09:00:00Z"}
TAKEN |= {"user_id": "bo", "handle": "NEKO"}
# None of the caller's settings, which could name real servers.
INHERITED = re.compile(r"HOME|USER|LANG|TMPDIR|XDG_\w+|SSL_\w+|\w*CONDA\w*|\w+_PROXY", re.IGNORECASE)
ENVIRONMENT = {name: value for name, value in os.environ.items() if INHERITED.fullmatch(name)} | {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "NO_GCE_CHECK": "true",
    "METRICS_PORT": "0",
    "FLOWER_PORT": "0",
}


def require(condition, complaint):
    if not condition:
        sys.exit(f"examples failed: {complaint}")


def on_page(pattern):
    found = re.findall(pattern, PAGE, re.MULTILINE)
    require(found, f"the page has nothing like {pattern}")
    return found


def run(command, status=0, events=()):
    lines = "".join(f"{json.dumps(event)}\n" for event in events)
    options = {"env": ENVIRONMENT, "timeout": PATIENCE_SECONDS, "capture_output": True, "text": True}
    done = subprocess.run(shlex.split(command), input=lines, **options)
    print(f"$ {command}\n{done.stdout}{done.stderr}", end="", flush=True)
    require(done.returncode == status, f"`{command}` exited with {done.returncode}")
    return done.stdout + done.stderr


def check_tables(variables):
    def query(sql):
        with closing(psycopg2.connect(variables["DATABASE_URL"])) as connection, connection.cursor() as cursor:
            cursor.execute(sql)
            return [" ".join(map(str, row)) for row in cursor]

    shown = [" ".join(line.replace("|", " ").split()) for line in on_page(r"^ 2025-.*")]
    for sql, expected in {
        on_page(r'^psql .* -c "(.*)"')[0]: shown,
        "SELECT user_id, handle FROM user_handles": ["ann neko"],
        "SELECT user_id, item_id, misses FROM trouble_items": ["ann cat 1"],
    }.items():
        require((rows := query(sql)) == expected, f"{sql} gave {rows}, not {expected}")


def check_stream(variables):
    [path] = on_page(r'^curl .*"\$API_URL(.*)"')
    [sent] = on_page(r"^echo '(.*)' \| projections ingest -$")
    request = Request(variables["API_URL"] + path, headers={"Authorization": f"Bearer {variables['API_TOKEN']}"})
    with build_opener(ProxyHandler({})).open(request, timeout=PATIENCE_SECONDS) as stream:
        run("projections ingest -", events=[json.loads(sent)])
        deadline = time.monotonic() + PATIENCE_SECONDS
        while (line := stream.readline()) != b"event: pulse\n":
            require(line and time.monotonic() < deadline, "the live projector sent no update")
        data = stream.readline().decode().strip()
    require([data] == on_page(r"^data: .*"), f"the live projector sent {data}")


def follow(stack):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not ENV_FILE.exists():
        require(stack.poll() is None and time.monotonic() < deadline, "`projections up` did not get ready")
        time.sleep(0.1)
    variables = dict(word.split("=", 1) for word in shlex.split(ENV_FILE.read_text()))
    for command in on_page(r"^projections .*"):
        run(command)
    check_tables(variables)
    check_stream(variables)
    taken = run("projections ingest -", 1, [TAKEN])
    require("handles refused it" in taken, "a handle that is taken was not refused")
    for command in ("lanes leaderboard 8", "rebuild leaderboard handles trouble", "verify"):
        run(f"projections {command}")


def main():
    require(Path(models.__file__).is_relative_to(sys.prefix), f"{models.__file__} is not the installed wheel's")
    [up] = on_page(r"^PROJECTOR_MODULES=.* projections up --reload$")
    with subprocess.Popen(["env", *shlex.split(up)], env=ENVIRONMENT) as stack:
        try:
            follow(stack)
        finally:
            stack.terminate()
    require(stack.returncode == 0, f"`projections up` exited with {stack.returncode}")
    print("examples passed")


main()
