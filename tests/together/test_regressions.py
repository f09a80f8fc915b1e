"""Short sequences that must always pass. One that the random test prints is pasted in here."""

import pytest

from tests.together.operations import *  # noqa: F403
from tests.together.running import run

# ruff: noqa: F405
_TIMER = Deploy("timers"), Append(1, "annika", "alarm"), CatchUp()
_CANCEL = Append(2, "annika", "alarm", value=0)
SEQUENCES = {
    "a backlog is history to a new reaction": [Append(1, "annika"), Deploy("milestones")],
    "old and imported events send nothing, and the news between them does": [
        Deploy("milestones"),
        Append(1, "annika", at=LONG_AGO, batched=True),
        Append(2, "annika", batched=True),
        Append(3, "annika", imported=True),
    ],
    "a replay does not swallow a merge that is not applied": [
        Deploy("milestones"),
        Append(1, "annika"),
        Append(2, "gustav"),
        CatchUp(),
        Merge(3, "gustav", "annika"),
        Replay(1),
    ],
    "a timer waits behind a dead letter": [*_TIMER, Park("alarm", _CANCEL), MoveTime(), CatchUp()],
    "a timer waits behind the archive": [*_TIMER, _CANCEL, Archive(), MoveTime(), Deliver()],
    "a message that failed keeps its id through a merge": [
        Deploy("milestones"),
        Append(1, "gustav"),
        Step("tally"),
        Deliver(lost=True),
        Merge(2, "gustav", "annika"),
    ],
    "an unmerge sends nothing again": [
        Deploy("milestones"),
        Merge(1, "gustav", "annika"),
        Append(2, "gustav"),
        CatchUp(),
        Unmerge("gustav"),
    ],
    "an unmerge parts an archived history, with its voids and discards": [
        Park("trail", Append(1, "gustav")),
        Merge(2, "gustav", "annika"),
        Append(3, "gustav"),
        Append(4, "annika"),
        Append(5, "gustav", item="dog"),
        Void(6, "annika", 3),
        Void(7, "gustav", 5),
        CatchUp(),
        Discard("trail", 1),
        Archive(),
        Unmerge("gustav"),
    ],
    "a merge into a placeholder joins nobody": [Append(1, "gustav"), Merge(2, "gustav", "undefined")],
    "a column is renamed, and gets its name back": [
        Append(1, "annika"),
        Release("amount"),
        CatchUp(),
        Release("balance"),
        Append(2, "gustav"),
        Merge(3, "gustav", "annika"),
        CatchUp(),
        Release("amount"),
    ],
    "a rollup and reactions miss nothing while their triggers are off": [
        Deploy("mirror"),
        Deploy("milestones"),
        Append(1, "annika"),
        Append(2, "bobby"),
        CatchUp(),
        SwitchOff("tallies"),
        Append(3, "gustav", item="dog"),
        Void(4, "annika", 1),
        Erase("bobby"),
    ],
    "rows in a group that is too long for an index are voided and erased": [
        Append(1, "annika", "start"),
        Append(2, "bobby", "start"),
        Append(3, "gustav", "start", item="dog"),
        CatchUp(),
        Void(4, "annika", 1),
        Erase("gustav"),
    ],
    "the merge that occurred first counts, though it arrives last": [
        Append(1, "gustav"),
        Merge(2, "gustav", "annika", at=20),
        Append(4, "annika"),
        CatchUp(),
        Archive(),
        Merge(3, "gustav", "bobby", at=10),
    ],
    "a void undoes a merge": [Append(1, "gustav"), Merge(2, "gustav", "annika"), CatchUp(), Void(3, "gustav", 2)],
    "a merge into an erased user erases the guest": [
        Append(1, "gustav"),
        CatchUp(),
        Erase("annika"),
        Merge(2, "gustav", "annika"),
    ],
    "an archived guest who was corrected and merged is erased": [
        Deploy("mirror"),
        Deploy("milestones"),
        Void(3, "gustav", 2),
        Append(1, "gustav", aggregate="stream-gustav", version=2),
        Append(2, "gustav"),
        Append(4, "bobby"),
        CatchUp(),
        Archive(),
        Merge(5, "gustav", "annika"),
        Erase("annika"),
    ],
    "a guest's discarded event stays discarded after the merge": [
        Park("tally", Append(1, "gustav")),
        Step("tally"),
        Discard("tally", 1),
        Merge(2, "gustav", "annika"),
    ],
    "a guest's dead letter is discarded before the merge is applied": [
        Park("trail", Append(1, "gustav")),
        Step("trail"),
        Merge(2, "gustav", "annika"),
        Discard("trail", 1),
    ],
    "an erasure keeps the gaps of a shared aggregate, and its dropped events open more": [
        Append(1, "annika", aggregate="shared"),
        Append(2, "bobby", aggregate="shared", version=3),
        Erase("annika"),
        CatchUp(),
        Append(3, "annika", aggregate="shared", version=5),
    ],
    "an erasure is pending while a mirror is paused": [
        Deploy("mirror"),
        Append(1, "annika"),
        CatchUp(),
        Pause("mirror"),
        Erase("annika"),
    ],
    "an erasure takes a replayed event's id out of the record": [
        Append(1, "annika"),
        Replay(1, by_event=True),
        Erase("annika"),
    ],
    "the engine's records are repaired around a void, a merge and the archive": [
        Append(1, "gustav", aggregate="shared", version=3),
        Append(2, "gustav"),
        Void(3, "gustav", 2),
        Merge(4, "gustav", "annika"),
        CatchUp(),
        Archive(),
        StoreAgain(1),
        *map(Tamper, ["gaps", "corrections", "aliases"]),
    ],
    "a rebuild of an erased user does not store their id again": [Erase("bobby"), Rebuild("tally", user="bobby")],
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_the_service_agrees_with_the_model(new_service, name):
    outcome = run(new_service, SEQUENCES[name])
    assert (outcome.differences, outcome.performed) == ([], SEQUENCES[name])
