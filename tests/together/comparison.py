"""Comparing the service with the model. Each function gives its differences in words."""

import json
from collections import Counter
from dataclasses import replace
from datetime import datetime

from tasks.ingest import resent
from tasks.queries import gaps as listed_gaps
from tests.together.declared import outside
from tests.together.journal import Journal, is_correction
from tests.together.messages import Call
from tests.together.model import PROJECTORS
from tests.together.tables import BUILT, CHAIN, CREATED, RECALLED, ROLLUPS, TABLES

_OF_AN_EVENT = ("user_id", "event_id", "event_type", "item_id", "recall_quality", "title")
# BigQuery's table, and the columns of PostgreSQL's that are compared in it.
_EXPORTS = {
    "tallies": ("tallies", ("user_id", "item_id"), ("recalls", "points")),
    "item_progress": ("item_progress_view", ("user_id", "item_id"), ("total_reviews", "repetition_number")),
    "item_tallies": ("item_tallies", ("item_id",), ("learners", "points")),
    "item_mapping": ("item_mapping", ("item_id",), ("title",)),
}


def _differences(what, found, expected):
    """Only the columns that the model has are compared."""
    for key in sorted(found.keys() | expected.keys(), key=str):
        if key not in found:
            yield f"{what} lacks {key}: {expected[key]}"
        elif key not in expected:
            yield f"{what} should not have {key}"
        else:
            wrong = (name for name, value in expected[key].items() if found[key][name] != value)
            yield from (f"{what} {key}: {name} is {found[key][name]}, not {expected[key][name]}" for name in wrong)


def stored(live, table, key):
    return {tuple(row[name] for name in key): row for row in live.site.rows(table)}


def attempts(model):
    """Check what the receivers got since the last call, and record it in the model."""
    for reaction, delivery, answered in outside.attempts:
        notify, sent = model.notifies[reaction], Call(delivery.ordering_key[5:], delivery.name, delivery.body)
        if fault := notify.fault_in(sent, delivery.id, model.journal, model.hour):
            yield f"{reaction} sent {sent.name} ({sent.body}) to {sent.user}, but {fault}"
        notify.note_sent(sent, delivery.id, answered, model.journal)
    outside.attempts.clear()


def _keys_of_gaps(live, model):
    """A gap that has a key has that of an event which follows it."""
    resent.among_all(live.site.service)  # So that erasures and redactions meet what that stores.
    for gap in listed_gaps.oldest(live.site.service, 0, 1000):
        version = gap["aggregate_id"], gap["missing_to"] + 1
        following = (
            one for one in model.journal.kept() if (one.get("aggregate_id"), one.get("aggregate_version")) == version
        )
        if (key := gap["ordering_key"]) and key.partition(":")[2] not in map(model.journal.key_of, following):
            yield f"the gap before {version} names {key}"


def caught_up(live, model):
    """Once the workers have nothing left to do."""
    letters = live.letters()
    parked = {name: {one["ordering_key"][5:] for one in letters if one["projector"] == name} for name in PROJECTORS}
    yield from _parked(model, parked)
    expected = {}
    for name, table in TABLES.items():
        # What an operator or a failure holds back may be in any earlier state, but all that follows from it is checked.
        found = stored(live, name, table.key)
        held = {key for key in found if table.projector in model.paused or key[0] in parked[table.projector]}
        rows = {} if table.projector in model.paused else model.rows(name)
        expected[name] = {key: row for key, row in rows.items() if key[0] not in parked[table.projector]}
        expected[name] |= {key: found[key] for key in held}
        yield from _differences(name, found, expected[name])
    for name, rollup in ROLLUPS.items():
        expected[name] = rollup.of(expected[rollup.source])
        yield from _differences(name, stored(live, name, rollup.key), expected[name])
    yield from _chain(live, model, expected)
    if column := model.wallet_column:
        scores = TABLES["scores"].of(model.events("wallet"))
        wallets = {key: {column: row["points"]} for key, row in scores.items()}
        found = stored(live, "wallets", ["user_id"])
        if any(one["projector"] == "wallet" for one in letters):
            found, wallets = (
                {key: row for key, row in rows.items() if key != (model.corrupt,)} for rows in (found, wallets)
            )
        yield from _differences("wallets", found, wallets)
    gaps = stored(live, "event_gaps_view", ["aggregate_id", "missing_from"])
    doubtful = model.journal.doubtful_aggregates(model.all_sent) - {aggregate for aggregate, _ in gaps}
    expected_gaps = {key: gap for key, gap in model.journal.gaps().items() if key[0] not in doubtful}
    yield from _differences("event_gaps_view", gaps, expected_gaps)
    yield from _keys_of_gaps(live, model)
    if "mirror" in model.deployed - model.paused:
        yield from _differences("the mirror", outside.copy, _only(expected["tallies"], ["recalls", "points"]))
    if "reviews" in model.deployed:
        yield from _on_shared_rows(live, model, expected)
    yield from _unsent(model, parked, live.failed_rows())
    yield from _bigquery(live, model, expected)
    for one in live.verify():
        if model.corrupt and "of the archive is damaged" in one.get("error", ""):
            continue
        if is_refused(one, model) or (one["projector"] == "labels" and (model.filling or model.unfed)):
            continue
        if one["kind"] != "parked" or not any(_is_about(letter, one) for letter in letters):
            yield f"verify reports {one}"


def is_refused(difference, model):
    """`verify` reports a row that the function fails on, and one whose letter is yet to be retried."""
    if difference["projector"] != "labels":
        return False
    if difference["kind"] == "failed":
        return any(f'["{user}","{item}"]' in difference["error"] for user, item in model.refused)
    return tuple(difference["key"].values()) in model.once_refused


def _chain(live, model, tables):
    """As with a projector, what a pause or a dead letter holds back is taken as it is found."""
    failed = live.failed_rows().keys()
    if "labels" not in model.paused:
        yield from (f"labels has a letter for {key}" for key in failed - (model.once_refused & {*tables["tallies"]}))
    for name, table in BUILT.items():
        found = stored(live, name, table.key)
        rows = found if name in model.paused else table.of(tables if name in CHAIN else tables[table.source])
        if name == "labels" and name not in model.paused:
            rows = {key: row | {"version": model.version} for key, row in rows.items() if key not in failed}
            rows = _without_discarded(model, rows, found) | {key: found[key] for key in failed & found.keys()}
        tables[name] = rows
        yield from _differences(name, found, rows)


def _without_discarded(model, labels, found):
    """Once the function no longer fails on such a row, it comes back with the next change."""
    gone = {key for key, fails in model.left_out.items() if fails or key not in found}
    return {key: row for key, row in labels.items() if key not in gone}


def after_a_wait(live, model, user):
    """The whole chain, from the projectors' rows. A user's standings also follow other users' events."""
    tables = {name: stored(live, name, TABLES[name].key) for name in ("tallies", "item_mapping")}
    for name, table in BUILT.items():
        found, rows = stored(live, name, table.key), table.of(tables if name in CHAIN else tables[table.source])
        tables[name] = _without_discarded(model, rows, found) if name == "labels" else rows
        if not user:
            yield from _differences(name, found, tables[name])
        elif name in ("labels", "title_recalls", "medals"):
            own = ({key: row for key, row in some.items() if key[0] == user} for some in (found, tables[name]))
            yield from _differences(name, *own)


def _on_shared_rows(live, model, expected):
    """Which learner's event reaches a goal depends on the order of the lanes, so a goal may be sent or passed."""
    copy = {key: {"learners": row.learners, "cheapest": row.cheapest} for key, row in outside.bests.items() if row}
    yield from _differences("the mirror of a rollup", copy, expected["best_counts"])
    for (item, number), times in Counter(outside.goals).items():
        recalls = {json.dumps(one) for one in model.all_sent if RECALLED in str(one) and repr(item) in str(one)}
        if times > 1 or number > len(recalls):
            yield f"goal {number} of {item} was sent {times} times, after {len(recalls)} recalls"
    if not (model.waiting("progress") or model.may_be_parked("progress")):
        done = {one["name"] for one in live.site.rows("projection_engine.settled", reaction="goals")}
        for (item,), row in expected["shared_reviews"].items():
            missing = (number for number in range(1, row["recalls"] + 1) if f"{item}-{number}" not in done)
            yield from (f"goal {number} of {item} was neither sent nor passed" for number in missing)


def _is_about(letter, difference):
    return all(letter[name] == difference[name] for name in ("projector", "ordering_key"))


def _only(rows, columns):
    return {key: {name: row[name] for name in columns} for key, row in rows.items()}


def _parked(model, parked):
    for name in set(PROJECTORS) - model.paused:
        yield from (f"{name} has not parked {user}" for user in model.holders(name, model.failing) - parked[name])
        yield from (f"{name} has not released {user}" for user in parked[name] - model.may_be_parked(name))


def _unsent(model, parked, failed):
    for name, notify in model.notifies.items():
        if name in model.deployed and model.paused.isdisjoint({name, notify.projector, *notify.through}):
            stale = {f"{user} {item}" for user, item in failed if notify.through}
            for call in notify.owed(model.journal, model.events(notify.projector), model.hour):
                if call.user not in parked[notify.projector] and f"{call.user} {call.name.split('-')[0]}" not in stale:
                    yield f"{name} has not sent {call.name} to {call.user}"


def _bigquery(live, model, expected):
    for table, (source, key, columns) in _EXPORTS.items():
        found = live.bigquery.latest(table, *key)
        yield from _differences(f"BigQuery's {table}", found, _only(expected[source], columns))
    rows = (row for row in live.bigquery.view("events_latest") if not is_correction(row))
    found = [json.loads(row["data"]) | {"event_type": row["event_type"], "user_id": row.get("user_id")} for row in rows]
    events = [one | {"user_id": None} if one["event_type"] == CREATED else one for one in model.journal.effective()]
    unreadable = model.journal.ids_of(model.corrupt) if model.corrupt else ()
    found, events = ([one for one in some if one["user_id"] not in unreadable] for some in (found, events))
    yield from _events("BigQuery's events_latest", found, events)


def _events(what, found, expected):
    def counted(events):
        return Counter((*map(one.get, _OF_AN_EVENT), datetime.fromisoformat(one["occurred_at"])) for one in events)

    yield from (f"{what} lacks {one}" for one in counted(expected) - counted(found))
    yield from (f"{what} should not have {one}" for one in counted(found) - counted(expected))


def export(live, model, event_type):
    """The lines go into an empty journal of the model's, where the events of that type must count as they do here."""
    copy, journal = Journal(), model.journal
    for line in map(json.loads, live.site.cli("events", "export", "--type", event_type).stdout.splitlines()):
        event = line.get("data", line) | {"source": line.get("attributes", {}).get("ce-source")}
        event |= {"device": True} if "projections_device" in line.get("attributes", {}) else {}
        event.pop("projections_history", None)  # It is no part of the content, by which two events are the same.
        kind, _, key = event.pop("ordering_key", "").partition(":")
        if event.get("restores"):  # Only the event in it names the key.
            kind, key = "user", event["event"]["user_id"]
        copy.receive(event | ({f"{kind}_id": key} if kind else {}))
    chosen = [one for one in journal.kept() if is_correction(one) or journal.type_of(one) == event_type]
    yield from _events(f"an export of {event_type}", copy.effective(), replace(journal, events=chosen).effective())
