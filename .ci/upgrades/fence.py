"""A release that goes on running beside this code, once this code has stored what the release would misread.

Every write of its is refused. Then, for the first release, the fence is switched off to let it do its damage, which
`verify --repair` must undo.
"""

from checking import eventually, expect
from sample_events import recall, void
from versions import query

TOO_OLD = "this process is too old for this database"
ARCHIVED = "".join(recall(f"ann-{number}", "ann") for number in range(3))
MISREAD = {
    "archived events again": ARCHIVED,
    "an event of a merged guest": recall("later", "guest"),
    "a void": recall("mistake", "voider") + void("mistake", "voider"),
}
# The first release cannot fold without it, and the schema of 577a331 still had it.
_CRASH_MARKERS = """
    CREATE TABLE projection_engine.folds_in_progress
        (name text PRIMARY KEY, events int, careful bool, position bigint, started_at timestamptz DEFAULT now())
"""
_REBUILD = """
    INSERT INTO projection_engine.rebuilds (projector, from_position, batch_size, parallelism, state)
    VALUES ('progress', 0, 100, 1, 'running')
"""
_FAILURES = "SELECT id FROM projection_engine.dead_letters UNION ALL SELECT id FROM projection_engine.rejected"
_REFUSE = "SELECT pg_get_functiondef('projection_engine.refuse'::regproc)"
_NEVER_REFUSE = "CREATE OR REPLACE FUNCTION projection_engine.refuse(cause text) RETURNS void LANGUAGE sql AS ''"


def check(old, new, *, is_first):
    with old.up():
        old.store(ARCHIVED + "".join(recall(f"of-{user}", user) for user in ("guest", "member", "gone", "voider")))
        new.run("migrate")
        query(_CRASH_MARKERS)
        new.run("archive --days 0")
        new.run("merge guest member --yes")
        # In 577a331, the sweep that would find the rebuild is itself refused. This code's wake-ups do not reach it.
        if not is_first:
            old.run('-A workers call projections.project --kwargs {"projector":"progress"}', program="celery")
        _check_refusals(old, "projections.rebuild_chunks" if is_first else "projections.project")
        if is_first:
            _let_it_damage(old)
            new.run("verify", status=1)
            new.run("verify --repair")
            expect("the reviews after the repair", _reviews(), {"ann": 3, "member": 3, "voider": 1})
            new.run("verify")


def _check_refusals(old, task):
    before = _reviews()
    for what, lines in MISREAD.items():
        answer = old.http.post("events", content=lines)
        expect(f"the release's answer to {what}", (answer.status_code, TOO_OLD in answer.text), (503, True))
    for command in ("erase gone --yes", "migrate"):
        expect(f"the cause that the release's {command} gives", TOO_OLD in old.error_of(command), True)
    query(_REBUILD)
    eventually(f"the release's worker to be refused {task}", lambda: _refused(old, task), True)
    query("DELETE FROM projection_engine.rebuilds")
    expect("the reviews, dead letters and rejected messages", (_reviews(), query(_FAILURES)), (before, []))


def _refused(old, task):
    return any(task in line and TOO_OLD in line for line in old.log.read_text().splitlines())


def _let_it_damage(old):
    [(refuse,)] = query(_REFUSE)
    query(_NEVER_REFUSE)
    old.store("".join(MISREAD.values()))
    expect(
        "the reviews as the release counts them",
        _reviews(),
        {"ann": 6, "guest": 2, "member": 1, "gone": 1, "voider": 2},
    )
    expect("the release's erasure of archived events", "events 0" in old.run("erase gone --yes"), True)
    old.run("rebuild progress")
    expect("the reviews after the release's rebuild", _reviews(), {"ann": 3, "guest": 1, "voider": 1})
    query(refuse)


def _reviews():
    return dict(query("SELECT user_id, total_reviews FROM item_progress_view"))
