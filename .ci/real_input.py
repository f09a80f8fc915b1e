"""A real review log, in order and scrambled, with two starts of the day, by file and through Pub/Sub.

Each run has an empty data folder, and sends the edge cases too: lines that must be rejected, between good ones.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext
from itertools import chain, zip_longest
from pathlib import Path
from random import Random

from models.events.message import Message
from tasks.ingest import intake
from tasks.pubsub.admin import set_up
from tasks.pubsub.client import PubSub
from tests.doubles.pubsub import PubSubDouble
from tests.timing import PATIENT
from tests.waiting import until
from workers.local.stack.stack import PROJECTIONS, WEB, Stack
from workers.settings import Settings, is_setting

SHARED = Path(sys.argv[1]).resolve()
ACCEPTED = SHARED / "cases/accepted.jsonl"
BAD_LINES = (SHARED / "cases/rejected.jsonl").read_bytes().splitlines()
REASON_WORDS = dict(zip(BAD_LINES, (SHARED / "cases/rejected.reasons").read_text().splitlines(), strict=True))
CASES = [line for line in chain(*zip_longest(ACCEPTED.read_bytes().splitlines(), BAD_LINES)) if line]
PATIENCE_SECONDS = 300
ORDERS = 100
_OF_THE_LOG = """
    SELECT total_reviews, (SELECT count(*) FROM learning_stats_daily WHERE user_id = it.user_id), longest_streak
    FROM user_progress_view it WHERE user_id = 'from-csv'
"""

# Each statement returns the rows that it damaged; then how `verify` must name each of them.
_ONE_ITEM = "(user_id, item_id) = (SELECT user_id, item_id FROM item_progress_view ORDER BY 1 {0}, 2 {0} LIMIT 1)"
DAMAGE = {
    f"""UPDATE item_progress_view SET total_reviews = total_reviews + 1 WHERE {_ONE_ITEM.format("ASC")}
        RETURNING user_id, item_id, total_reviews, total_reviews - 1""": (
        "item_progress_view (user_id={}, item_id={}): total_reviews is {}, should be {}"
    ),
    f"DELETE FROM item_progress_view WHERE {_ONE_ITEM.format('DESC')} RETURNING user_id, item_id": (
        "item_progress_view (user_id={}, item_id={}): the row is missing"
    ),
    """INSERT INTO learning_session_view
       SELECT (jsonb_populate_record(it, '{"user_id": "nobody"}')).* FROM learning_session_view it
       WHERE user_id = 'usr_1' LIMIT 1 RETURNING user_id, session_id""": (
        "learning_session_view (user_id={}, session_id={}): no event explains this row"
    ),
    """CREATE TEMP TABLE lost AS SELECT user_id, date FROM learning_stats_daily WHERE user_id = 'usr_1';
       TRUNCATE learning_stats_daily; SELECT * FROM lost""": (
        "learning_stats_daily (user_id={}, date={}): the row is missing"
    ),
}


def require(condition, complaint):
    if not condition:
        sys.exit(f"real-input failed: {complaint}")


def run(stack, *command, status=0, **variables):
    options = {"env": stack.environment | variables, "cwd": stack.folder, "timeout": PATIENCE_SECONDS}
    done = subprocess.run(command, capture_output=True, text=True, **options)
    require(done.returncode == status, f"{command} exited with {done.returncode}\n{done.stdout}{done.stderr}")
    return done


def compare(stack, *files, status=0):
    """The reference's last line. It exits with 1 if anything differs."""
    done = run(stack, sys.executable, SHARED / "tools/check-read-models", *files, ACCEPTED, status=status)
    require(done.stdout, done.stderr)
    return done.stdout.splitlines()[-1]


def send_by_file(stack, log, cases):
    said = run(stack, *PROJECTIONS, "ingest", log, cases, "--wait", status=1).stderr.splitlines()
    for line, word in REASON_WORDS.items():
        start = f"{cases}: line {CASES.index(line) + 1}: "
        require(any(one.startswith(start) and word in one[len(start) :] for one in said), f"no {start}{word} in {said}")


def send_through_pubsub(stack, log, cases, double):
    run(stack, *PROJECTIONS, "publish", log, cases)
    until(lambda: not any(map(double.unacked, double.subscriptions)), PATIENCE_SECONDS)
    run(stack, *PROJECTIONS, "wait")


def check_rejected(stack):
    rows = stack.service.database.rows("SELECT data, reason FROM projection_engine.rejected")
    kept = {bytes(data): reason for data, reason in rows}
    require(kept.keys() == REASON_WORDS.keys(), f"wrongly kept or let in: {kept.keys() ^ REASON_WORDS.keys()}")
    for line, word in REASON_WORDS.items():
        require(word in kept[line], f"{line} was rejected as {kept[line]!r}, which lacks {word!r}")


def damage_and_mend(stack, log):
    run(stack, *PROJECTIONS, "verify")
    expected = []
    for sql, finding in DAMAGE.items():
        require(rows := stack.service.database.rows(sql), f"nothing was damaged by {sql}")
        expected += [finding.format(*row) for row in rows]
    found = run(stack, *PROJECTIONS, "verify", status=1).stdout.splitlines()
    require(not (unnamed := set(expected).difference(found)), f"verify did not say {unnamed}, but {found[:10]}")
    print(f"damaged: verify finds {found[-1]}; {compare(stack, log, status=1)}")
    run(stack, *PROJECTIONS, "rebuild")
    run(stack, *PROJECTIONS, "verify")
    print(f"rebuilt: {compare(stack, log)}")


@contextmanager
def running(day_starts_at, through_pubsub):
    with tempfile.TemporaryDirectory() as folder, PubSubDouble() if through_pubsub else nullcontext() as double:
        pubsub = {"pubsub_project_id": "real-input", "pubsub_emulator_host": double.host} if double else {}
        settings = Settings(projections_data_dir=folder, day_starts_at=day_starts_at, timing=PATIENT, **pubsub)
        if double:
            with PubSub(settings) as client:
                set_up(client)
        with Stack(settings, without=WEB) as stack:
            yield stack, double


def one_run(log, cases, day_starts_at, through_pubsub, then_damage):
    started = time.monotonic()
    with running(day_starts_at, through_pubsub) as (stack, double):
        if double:
            send_through_pubsub(stack, log, cases, double)
        else:
            send_by_file(stack, log, cases)
        check_rejected(stack)
        name = f"{log.stem}, DAY_STARTS_AT={day_starts_at}, {'through Pub/Sub' if double else 'by file'}"
        outcome = f"{compare(stack, log)}, {len(BAD_LINES)} rejected"
        print(f"{name}: {outcome} ({time.monotonic() - started:.0f} s)", flush=True)
        if then_damage:
            damage_and_mend(stack, log)


def other_forms(through_pubsub):
    """shapes.jsonl must give the rows of shapes.plain.jsonl, and the corrections and identities the checker's."""
    shapes, plain = SHARED / "cases/shapes.jsonl", SHARED / "cases/shapes.plain.jsonl"
    corrections = [SHARED / "cases/corrections.jsonl", SHARED / "cases/identities.jsonl"]
    with running(0, through_pubsub) as (stack, double):
        if double:
            run(stack, *PROJECTIONS, "publish", *corrections)
            send_through_pubsub(stack, shapes, ACCEPTED, double)
        else:
            run(stack, *PROJECTIONS, "ingest", shapes, *corrections, ACCEPTED, "--wait")
        require(not stack.service.database.rows("SELECT FROM projection_engine.rejected"), "a shape was rejected")
        entrance = "through Pub/Sub" if double else "by file"
        print(f"shapes, corrections and identities, {entrance}: {compare(stack, plain, *corrections)}", flush=True)
        if not double:
            identities_in_any_order(stack, plain, *corrections)
            the_log_as_it_is(stack)


def identities_in_any_order(stack, *earlier):
    """Each order has users of its own, and arrives an event at a time, so one service can take them all."""
    events = list(map(json.loads, (SHARED / "cases/identities.jsonl").read_text().splitlines()))
    orders = [events[::-1], *(Random(seed).sample(events, len(events)) for seed in range(ORDERS - 1))]
    renamed = [
        [one | {name: f"{one[name]}-{number}" for name in one if name.endswith("user_id")} for one in order]
        for number, order in enumerate(orders)
    ]
    rounds = [[json.dumps(one).encode() for one in step] for step in zip(*renamed, strict=True)]
    (log := stack.folder / "identities.jsonl").write_bytes(b"\n".join(chain(*rounds)))
    for lines in rounds:
        require(not intake.append(stack.service, map(Message, lines)).rejections, "an identity was rejected")
    run(stack, *PROJECTIONS, "wait")
    run(stack, *PROJECTIONS, "verify")
    print(f"identities in {ORDERS} orders: {compare(stack, *earlier, log)}", flush=True)


def the_log_as_it_is(stack):
    command = "ingest", SHARED / "data/review-log.csv", "--set", "user_id=from-csv", "--wait"
    run(stack, *PROJECTIONS, *command, PROJECTOR_MODULES=str(Path("examples/review_log.py").resolve()))
    found = stack.service.database.rows(_OF_THE_LOG)
    require(found == [(12_580, 50, 6)], f"the log in CSV gives these reviews, study days and longest streak: {found}")
    print("the log in CSV, through the example reader: 12,580 reviews, 50 study days, a streak of 6", flush=True)


def main():
    for name in [name for name in os.environ if is_setting(name)]:
        del os.environ[name]
    with tempfile.TemporaryDirectory() as scratch:
        cases, logs = Path(scratch, "cases.jsonl"), [Path(scratch, "in order.jsonl"), Path(scratch, "scrambled.jsonl")]
        cases.write_bytes(b"\n".join(CASES))
        to_events = [sys.executable, SHARED / "tools/review-log-to-events", SHARED / "data/review-log.csv"]
        for log, options in zip(logs, ([], ["--scramble", "1"]), strict=True):
            log.write_bytes(subprocess.check_output([*to_events, *options]))
        in_order, scrambled = logs
        # Any two of order, start of the day and entrance meet in all four ways.
        runs = [(in_order, 0, False), (in_order, 4, True), (scrambled, 0, True), (scrambled, 4, False)]
        for number, (log, day_starts_at, through_pubsub) in enumerate(runs):
            one_run(log, cases, day_starts_at, through_pubsub, then_damage=not number)
    for through_pubsub in (False, True):
        other_forms(through_pubsub)


if __name__ == "__main__":
    main()
