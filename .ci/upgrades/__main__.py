"""Stores data with the release in the given folder, and opens it with this code. `.ci/upgrade` runs it.

Each kind of data has a *story*: a generator that stores it with the release, yields the tables that the upgrade must
leave as they are, and then checks with this code that the data is whole and still works.
"""

import os
import re
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import archive
import corrections
import entrances
import failures
import fence
import journal
import messages
import mirrors
import own_exports
import rollups
import tokens
from checking import Mismatch, eventually, expect
from read_models import Snapshot
from sample_events import event
from versions import Version, query

from tests.doubles.bigquery import BigQueryDouble
from tests.doubles.receiver import SECRET, Receiver
from tests.timing import PATIENT

RELEASE = Path(sys.argv[1])
IS_FIRST = RELEASE.name == "a8baeaa"
# Stories store in this order, and then check in it. What comes before the archive is archived.
STORIES = [journal, own_exports, failures]
if not IS_FIRST:
    STORIES += [corrections, rollups, entrances, archive, tokens, mirrors, messages]
# None of the caller's settings, which could name real servers, and no PYTHONPATH, which would mix the two versions.
INHERITED = re.compile(r"PATH|HOME|USER|LANG|TMPDIR|XDG_\w+|SSL_\w+|\w*CONDA\w*|\w+_PROXY", re.IGNORECASE)


def write_modules():
    """The release's examples, and the stories' own modules. Returns those for PROJECTOR_MODULES."""
    shutil.copytree(RELEASE / "source/examples", ".", dirs_exist_ok=True)
    failures.write_module(fixed=False)
    if messages in STORIES:
        messages.write_module()
    modules = [path.name for path in sorted(Path().glob("*.py")) if not path.name.startswith(("test_", "review_"))]
    return [*modules, "camera/camera_exports.py"]


def environment(modules, doubles):
    return {name: value for name, value in os.environ.items() if INHERITED.fullmatch(name)} | {
        "PROJECTOR_MODULES": ",".join(modules),
        "WORKER_COUNT": "2",
        **PATIENT.variables(),
        "METRICS_PORT": "0",
        "FLOWER_PORT": "0",
        "NO_GCE_CHECK": "true",
        "BQ_SYNC_ENABLED": "true",
        "BQ_SYNC_PROJECT_ID": "upgrade",
        "BQ_SYNC_API_ENDPOINT": doubles.bigquery.url,
        "BQ_SYNC_BATCH_SIZE": "10000",
        "BQ_SYNC_INTERVAL_SECONDS": "86400",  # Rows wait until a flush.
        "SEARCH_DB": str(Path("search.db").absolute()),
        **dict.fromkeys(["MILESTONES_URL", "REMINDERS_URL"], doubles.receiver.url),
        **dict.fromkeys(["MILESTONES_SECRET", "REMINDERS_SECRET"], SECRET),
    }


def migrate_beside(old, new):
    """A rolling deploy's first step. The last release keeps working; the first one folds nothing and loses nothing."""
    new.run("migrate")
    old.store(event("Shared", "during-the-deploy", "dee", ways=5), wait=not IS_FIRST)
    if IS_FIRST:
        eventually("the release's worker to stop", lambda: "folds_in_progress" in old.log.read_text(), True)
        answer = old.http.post("events", content=event("HandleClaimed", "unchecked", "dee", handle="dee"))
        expect("the success of an append that the release's inline rule cannot check", answer.is_success, False)
    expect("what the release folded after the migration", folded_during_the_deploy(), [] if IS_FIRST else [(12,)])


def folded_during_the_deploy():
    return query("SELECT total FROM shares WHERE user_id = 'dee'")


def upgrade(old, new, doubles):
    new.run("-m pytest -q --disable-plugin-autoload", program="python")
    stories = [module.story(old, new, doubles) for module in STORIES]
    with old.up():
        snapshot = Snapshot([table for story in stories for table in next(story)])
        migrate_beside(old, new)
        new.run("bq setup")
    failures.write_module(fixed=True)
    with new.up():
        snapshot.check("after the upgrade")
        eventually("the event that came during the deploy", folded_during_the_deploy, [(12,)])
        new.run("verify")
        for story in stories:
            next(story, None)
        rebuilt = Snapshot(snapshot.tables)
        new.run("rebuild")
        rebuilt.check("after a rebuild")
        new.run("verify")
    return len(snapshot)


def outlive(variables):
    """The release is still running when the format rises. It has a stack of its own, with the learning models alone."""
    plain = variables | {"PROJECTOR_MODULES": "", "BQ_SYNC_ENABLED": "false", "WORKER_COUNT": "1"}
    Path("fence").mkdir()
    with chdir("fence"):
        fence.check(Version(RELEASE / "venv", plain), Version(sys.prefix, plain), is_first=IS_FIRST)


def main():
    with tempfile.TemporaryDirectory() as folder, chdir(folder), BigQueryDouble() as bigquery, Receiver() as receiver:
        doubles = SimpleNamespace(bigquery=bigquery, receiver=receiver)
        variables = environment(write_modules(), doubles)
        try:
            rows = upgrade(Version(RELEASE / "venv", variables), Version(sys.prefix, variables), doubles)
            outlive(variables)
        except Mismatch as mismatch:
            sys.exit(f"upgrade from {RELEASE.name} failed: {mismatch}")
    print(
        f"upgrade from {RELEASE.name} passed: {rows} rows; {', '.join(story.__name__ for story in [*STORIES, fence])}"
    )


main()
