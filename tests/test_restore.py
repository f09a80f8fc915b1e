"""The runbook's restore. Its commands are read from the page, and run in order."""

import json
import re
import shlex
import subprocess
from contextlib import chdir
from datetime import UTC, datetime

import pytest

from tasks.operations import sweep
from tasks.pubsub.publishing import send
from tests import alarms
from tests.alarms import alarm, outside
from tests.doubles.pubsub_fixtures import pubsub  # noqa: F401
from tests.events import merged, voided
from tests.site import ROOT, until
from workers.local.stack.stack import PROJECTIONS

pytestmark = pytest.mark.slow

MIRROR = """
from models import Mirror
from tests.alarms import Alarm, _copy, alarms

search = Mirror("search", Alarm, _copy)
"""


def steps():
    """By number, each step's blocks of commands."""
    section = re.search(r"## Restoring a backup\n(.*?)\n## ", (ROOT / "docs/how-to/runbook.md").read_text(), re.DOTALL)[
        1
    ]
    found = re.findall(r"^(\d)\. (.*?)(?=^\d\. |\Z)", section, re.DOTALL | re.MULTILINE)
    return {int(number): re.findall(r"```sh\n(.*?)\n *```", text, re.DOTALL) for number, text in found}


class Operator:
    def __init__(self, folder, programs):
        self.folder, self.programs, self.times = folder, programs, {}

    def run(self, site, block, status=0):
        with chdir(self.folder):
            for line in block.splitlines():
                values = self.times | {"$DATABASE_URL": site.variables["DATABASE_URL"]}
                program, *words = (values.get(word, word) for word in shlex.split(line, comments=True))
                if program != "projections":
                    subprocess.run([self.programs / program, *words], check=True)
                elif ">" in words:
                    (self.folder / words[-1]).write_text(site.cli(*words[:-2]).stdout)
                else:
                    site.cli(*words, status=status)


def mirrored():
    rows = {change.key: change.row for batch in outside.batches for change in batch}
    return {key for key, row in rows.items() if row}


def table(site):
    return set(site.sql("SELECT user_id, name FROM alarms"))


def work(site):
    site.project()
    site.react()
    sweep.maintain(site.service)


@pytest.mark.parametrize("readable", [True, False], ids=["with the old database", "without it"])
def test_the_runbook_s_restore_loses_only_what_it_says(site, new_site, pubsub, postgres_server, readable):  # noqa: F811
    def drained():
        until(lambda: not pubsub.double.unacked(pubsub.subscriptions[0]))

    def publish(*events):
        send(pubsub, pubsub.topic, [{"data": json.dumps(one).encode()} for one in events])
        drained()
        work(site)

    alarms.reset()
    (module := site.folder / f"{site.folder.name}_search.py").write_text(MIRROR)
    site.load(module, **pubsub.env)
    site.cli("pubsub", "setup")
    operator, step = Operator(site.folder, postgres_server.programs), steps()
    bridge = site.start("bridge", *PROJECTIONS, "bridge")
    mistake = alarm("usr_1", "mistake", event_id="evt_17")
    site.append([mistake, taken_back := alarm("usr_1", "taken back"), merged("guest_3", "usr_5")])
    site.append(alarm(user, f"of {user}") for user in ("guest_2", "guest_3", "guest_5", "guest_6", "usr_5"))
    work(site)
    operator.times["2026-05-04T11:00:00Z"] = datetime.now(UTC).isoformat()
    operator.run(site, 'pg_dump -Fc -f backup.dump "$DATABASE_URL"')

    publish(alarm("usr_1", "published"), alarm("usr_5", "late"), voided(taken_back), merged("guest_5", "usr_5"))
    site.append([alarm("usr_1", "posted")])
    operator.run(site, step[5][1])
    operator.run(site, step[6][0], status=1)
    work(site)
    operator.times["2026-05-04T15:00:00Z"] = site.json("readmit", "usr_5")["since"]
    publish(alarm("usr_5", "new"), merged("guest_6", "usr_5") | {"occurred_at": datetime.now(UTC).isoformat()})
    expected = {("usr_1", "published"), ("usr_2", "of guest_2"), ("guest_3", "of guest_3"), ("usr_5", "new")}
    expected.add(("usr_5", "of guest_6"))
    assert table(site) == mirrored() == expected | {("usr_1", "posted")}

    assert list(step) == list(range(1, 10)), "this test must follow the runbook's steps"
    bridge.stop()
    if readable:
        operator.run(site, step[1][0])
    restored = new_site(migrated=False, PROJECTOR_MODULES=module, **pubsub.env)
    operator.run(restored, step[2][0])
    operator.run(restored, step[3][0])
    restored.start("bridge", *PROJECTIONS, "bridge")
    drained()
    operator.run(restored, step[5][0 if readable else 1])
    operator.run(restored, step[5][2])
    operator.run(restored, step[6][0], status=1)
    outside.batches.clear()
    operator.run(restored, step[7][0])
    work(restored)
    operator.run(restored, step[8][0])
    assert not {"usr_5", "guest_5"} & {change.key[0] for batch in outside.batches for change in batch if change.row}
    operator.run(restored, step[9][0])
    operator.run(restored, step[3][0])
    drained()
    if readable:
        operator.run(restored, step[5][0])
    operator.run(restored, step[9][1])
    work(restored)

    assert table(restored) == mirrored() == expected | ({("usr_1", "posted")} if readable else set())
    assert "guest_5" not in restored.cli("events", "export").stdout
    restored.cli("verify")
