import gzip
import json
import signal
import subprocess
from codecs import BOM_UTF8

import pytest

from tasks.journal import entries
from tests.events import created, recalled, scheduled
from tests.site import PATIENCE_SECONDS, until
from workers.local.stack.stack import PROJECTIONS

EVENTS = [created(), recalled(quality=5), recalled(quality=1), scheduled()]
LINES = "".join(json.dumps(event, ensure_ascii=False) + "\n" for event in EVENTS).encode()
LAYOUTS = {
    "plain.jsonl": LINES,
    "packed.jsonl.gz": gzip.compress(LINES),
    "windows.jsonl": BOM_UTF8 + LINES.replace(b"\n", b"\r\n\r\n").rstrip(),
    "array.json": json.dumps(EVENTS).encode(),
    "pretty.json": BOM_UTF8 + json.dumps(EVENTS, indent=2).replace("\n", "\r\n").encode(),
    "array.json.gz": gzip.compress(json.dumps(EVENTS).encode()),
}
_APPENDING = """
    SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'
"""


def saved(site, name, content):
    (path := site.folder / name).write_bytes(content)
    return path


def outcome(site):
    site.project()
    return site.sql(
        "SELECT title, total_reviews, successful_reviews, interval_days FROM item_progress_view, item_mapping"
    )


def test_every_layout_gives_the_same_events_and_twice_changes_nothing(site):
    paths = [saved(site, name, content) for name, content in LAYOUTS.items()]
    assert site.cli("ingest", paths[-1]).stdout == "4 accepted, 0 duplicate, 0 rejected\n"
    assert outcome(site) == [("猫", 2, 1, 6)]
    before = site.tables()
    assert site.cli("ingest", *paths, saved(site, "again", LINES)).stdout == "0 accepted, 28 duplicate, 0 rejected\n"
    site.project()
    assert site.tables() == before


@pytest.mark.slow
def test_with_wait_the_rows_from_standard_input_are_there_when_it_returns(site):
    site.worker()
    assert "4 accepted" in site.run("ingest", "-", "--wait", input=LINES.decode()).stdout
    assert site.value("SELECT total_reviews FROM item_progress_view") == 2


@pytest.mark.slow
def test_a_silent_pipe_holds_up_neither_its_last_events_nor_ctrl_c(site):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    options = {"env": site.environment(), "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen([*PROJECTIONS, "ingest", "-"], cwd=site.folder, **pipes, **options) as ingest:
        for head, line in enumerate(LINES.splitlines(keepends=True), 1):
            ingest.stdin.write(line)
            ingest.stdin.flush()
            until(lambda head=head: entries.head(site.service.database) == head)
        ingest.send_signal(signal.SIGINT)
        assert ingest.wait(PATIENCE_SECONDS) == 1
        assert ingest.stderr.read().strip() == b"Aborted!"


def test_a_bad_line_is_named_and_kept_once_and_the_good_ones_go_in(site):
    path = saved(site, "events.jsonl", b"{broken\n" + LINES + json.dumps(recalled(quality=9)).encode())
    result = site.cli("ingest", path, status=1)
    assert result.stdout == "4 accepted, 0 duplicate, 2 rejected\n"
    first, second = result.stderr.splitlines()
    assert first.startswith(f"{path}: line 1: ") and "JSON" in first
    assert second.startswith(f"{path}: line 6: ") and "recall_quality" in second
    assert site.cli("ingest", path, status=1).stdout == "0 accepted, 4 duplicate, 2 rejected\n"
    assert len(site.rows("projection_engine.rejected")) == 2
    assert outcome(site) == [("猫", 2, 1, 6)]


def test_a_file_that_cannot_be_read_fails_the_command_but_not_the_other_files(site):
    result = site.cli("ingest", site.folder / "absent", saved(site, "events.jsonl", LINES), status=1)
    assert result.stderr == f"{site.folder / 'absent'}: No such file or directory\n"
    assert result.stdout == "4 accepted, 0 duplicate, 0 rejected\n"


@pytest.mark.slow
def test_an_ingest_frozen_in_mid_copy_does_not_block_others_for_ever(site):
    site.configure(FROZEN_AFTER_SECONDS=1)
    path = saved(site, "frozen.jsonl", LINES)
    with site.connect().database.transaction(idle=90) as tx:
        tx.run("LOCK projection_engine.journal IN EXCLUSIVE MODE")
        frozen = site.start("ingest", *PROJECTIONS, "ingest", str(path))
        until(lambda: site.value(_APPENDING))
        frozen.signal_group(signal.SIGSTOP)
    assert site.append([recalled("bob")]).position == 1

    frozen.signal_group(signal.SIGCONT)
    until(lambda: not frozen.running)
    assert frozen.status == 1
    assert "run this again" in frozen.log.read_text()
    assert site.cli("ingest", path).stdout == "4 accepted, 0 duplicate, 0 rejected\n"
    assert entries.head(site.service.database) == 5


def test_csv_gives_the_events_that_json_does_and_a_bad_row_stays_rejected(site):
    events = [one for one in EVENTS if one["event_type"] == "ItemRecalled"]
    names = [name for name in events[0] if name != "event_type"]
    rows = [names, ["too few"], *([str(one[name]) for name in names] for one in events)]
    path = saved(site, "reviews.CSV.gz", gzip.compress("\n".join(map(";".join, rows)).encode()))
    options = path, "--set", "event_type=ItemRecalled"
    assert site.cli("ingest", *options, "--dry-run", status=1).stdout.count('"recall_quality"') == 2
    result = site.cli("ingest", *options, "--history", status=1)
    assert result.stdout == "2 accepted, 0 duplicate, 1 rejected\n"
    assert result.stderr.startswith(f"{path}: line 2: the header on line 1 has")
    assert site.sql("SELECT history FROM projection_engine.journal") == [(True,), (True,)]
    again = site.cli("ingest", path, saved(site, "all.jsonl", LINES), status=1)
    assert "--set event_type=VALUE" in again.stderr
    assert again.stdout == "2 accepted, 2 duplicate, 3 rejected\n"
    assert site.cli("ingest", *options, status=1).stdout == "0 accepted, 2 duplicate, 1 rejected\n"
    assert outcome(site) == [("猫", 2, 1, 6)]
    assert "NAME=VALUE" in site.cli("ingest", path, "--set", "event_type", status=2).stderr
