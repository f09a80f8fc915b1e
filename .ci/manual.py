"""Runs the shell blocks of the manual's pages as they are written, against a local stack in an empty folder.

Google's services are replaced by the tests' doubles. Lines that run `make` or activate the environment are left out.
"""

import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from tests.doubles.bigquery import BigQueryDouble
from tests.doubles.pubsub import PubSubDouble
from tests.timing import PATIENT
from workers.local.stack.programs import postgres_programs
from workers.settings import Settings

ROOT = Path(__file__).parent.parent
# Pages that are joined by + share a stack, which takes ten seconds of CPU to start.
PAGES = (
    "README.md+docs/how-to/pubsub.md",
    "docs/how-to/operating.md",
    "docs/how-to/local-stack.md+docs/reference/api.md",
    "docs/how-to/bigquery.md",
    "docs/how-to/corrections.md",
    "examples/camera/README.md",
)
# A command that the reader would leave running in another terminal runs in the background here.
OPENING = """
set -euo pipefail
trap 'kill $(jobs -p); wait' EXIT
ready() { until [ -e .projections/env ]; do kill -0 $!; sleep 0.1; done; }
curl() { command curl --fail-with-body --noproxy '*' "$@"; }
"""
# After the README's steps, the console's overview must show no warning. It shows health's findings and these lists.
AFTER_THE_README = """
```sh
(
    . .projections/env
    has() { curl -s -H "Authorization: Bearer $API_TOKEN" "$API_URL/api/$1" | tee body | grep -F "$2" || ! cat body; }
    has status '"status":"healthy","reasons":[],"notes":[]'
    for list in dead-letters rejected gaps notices; do has $list '"total":0,'; done
)
```
"""
CHECKS = {"README.md": AFTER_THE_README}


def script(page):
    text = "".join((ROOT / name).read_text() + CHECKS.get(name, "") for name in page.split("+"))
    text = "".join(re.findall(r"^```sh\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    text = re.sub(r"^((\S+=\S+ )*make |\. \.venv).*\n", "", text, flags=re.MULTILINE)
    if not re.search(r"^(\S+ )?projections up\b", text, re.MULTILINE):
        text = f"projections up\n{text}"
    text = re.sub(r"^((\S+ )?projections up)\b.*", r"\1 & ready", text, flags=re.MULTILINE)
    return OPENING + re.sub(r"^(projections bridge)\b.*", r"\1 &", text, flags=re.MULTILINE)


def follow(page, folder, environment):
    (folder / "examples").symlink_to(ROOT / "examples")
    (folder / "events.jsonl").symlink_to(ROOT / "examples/events.jsonl")
    with tempfile.TemporaryFile("w+") as output:
        options = {"cwd": folder, "env": environment, "stdout": output, "stderr": output, "process_group": 0}
        with subprocess.Popen(["bash", "-c", script(page)], stdin=subprocess.DEVNULL, **options) as shell:
            with suppress(subprocess.TimeoutExpired):
                shell.wait(300)
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
        if shell.returncode:
            output.seek(0)
            sys.exit(f"{output.read()[-4000:]}\na command of {page} failed")
    print(f"{page}: every command ran", flush=True)


def main():
    ours = ("bq_sync", "celery_", "google_", *Settings.model_fields)
    environment = {name: value for name, value in os.environ.items() if not name.lower().startswith(ours)}
    path = os.pathsep.join(map(str, (Path(sys.executable).parent, postgres_programs(), os.environ["PATH"])))
    environment |= {"PATH": path, "NO_GCE_CHECK": "true", "METRICS_PORT": "0", "FLOWER_PORT": "0"}
    environment |= PATIENT.variables()
    for page in sys.argv[1:] or PAGES:
        with PubSubDouble() as pubsub, BigQueryDouble() as bigquery, tempfile.TemporaryDirectory() as folder:
            google = {"PUBSUB_EMULATOR_HOST": pubsub.host, "BQ_SYNC_API_ENDPOINT": bigquery.url}
            if page.startswith("examples/camera"):  # Its page assumes that the sync has been set up.
                google |= {"BQ_SYNC_ENABLED": "true", "BQ_SYNC_PROJECT_ID": "my-project"}
            follow(page, Path(folder), environment | google)


main()
