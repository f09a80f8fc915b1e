"""Drawing a random sequence of operations from a seed. The pools are small, so that features meet."""

import random
from dataclasses import replace
from itertools import count

from tests.together.deriving import (
    CHAIN_TAMPERING,
    LeaveOut,
    NewVersion,
    Recompute,
    Refuse,
    Round,
    TamperWithRows,
    Wait,
)
from tests.together.dismissing import with_dismissals
from tests.together.erasing import with_mass_erasures
from tests.together.journal import PLACEHOLDER
from tests.together.model import REACTIONS
from tests.together.operations import (
    ITEMS,
    KINDS,
    LONG_AGO,
    MOST_LANES,
    TAMPERING,
    Amend,
    Append,
    Archive,
    CatchUp,
    Deliver,
    Deploy,
    Discard,
    Duplicate,
    Erase,
    Export,
    Flush,
    Hindered,
    Lanes,
    Mend,
    Merge,
    MoveTime,
    Park,
    Pause,
    Readmit,
    Rebuild,
    Reject,
    Release,
    Replay,
    Reread,
    Resume,
    Retry,
    Share,
    Step,
    StoreAgain,
    SwitchOff,
    Tamper,
    Unmerge,
    Void,
)
from tests.together.recording import partly_recorded
from tests.together.redacting import with_redactions
from tests.together.tables import CHAIN, TABLES
from tests.together.tampering import REFERABLE, Corrupt, Refer, Restore
from tests.together.undoing import with_undoing

USERS = ("annika", "bobby", "gustav", "kimiko", "lizzy")  # None is part of another word that the service stores.
LENGTH = 90
_OWN = ("tally", "trail", "deck", "alarm")
_DRAWS = {}


def drawn(weight):
    """Register a function that gives a few operations. Each seed also has its own bias, for or against it."""
    return lambda function: _DRAWS.setdefault(function, weight)


class Dice(random.Random):
    """With what later operations refer to."""

    def __init__(self, seed):
        super().__init__(seed)
        self.numbers, self.hour = count(1), 0
        self.appends, self.delayed, self.merges, self.parks, self.paused = [], [], [], [], []
        self.erased = []
        self.users = self.sample(USERS, 3)

    def chance(self, probability):
        return self.random() < probability

    def some(self, *operations):
        """Each by the toss of a coin. They set the scene for an operation that would seldom have an effect."""
        return [one for one in operations if self.chance(0.5)]

    def user(self):
        return self.choice(self.users)

    def envelope(self):
        """Few times, so that some tie."""
        return {"at": 10 * self.randrange(8) + LONG_AGO * self.chance(0.08), "batched": self.chance(0.3)}

    def event(self, kind=None):
        kind = kind or self.choice([*KINDS, *["recall"] * 7, *["alarm"] * 4])
        user, value = self.user(), self.choice([0, *range(self.hour, self.hour + 4)])
        event = Append(next(self.numbers), user, kind, self.choice(ITEMS), value, **self.envelope())
        if self.chance(0.3):
            event = replace(
                event,
                aggregate="shared" if self.chance(0.25) or kind == "create" else f"stream-{user}",
                version=self.randint(1, 5),
            )
        return replace(
            event, zone=self.choice(["", "", "Asia/Tokyo"]), prefixed=self.chance(0.15), imported=self.chance(0.08)
        )

    def target(self):
        """Usually a recent event; sometimes one that has yet to arrive."""
        if self.appends and self.chance(0.8):
            return self.choice(self.appends[-8:] if self.chance(0.5) else self.appends)
        self.delayed.append(self.event())
        return self.delayed[-1]

    def user_for(self, target):
        return target.user if self.chance(0.8) else self.user()


@drawn(32)
def append(dice):
    dice.appends.append(dice.delayed.pop(0) if dice.delayed and dice.chance(0.4) else dice.event())
    yield dice.appends[-1]


@drawn(2)
def mixed_batch(dice):
    """History and news of one user, in one append."""
    user = dice.user()
    for last in (False, False, True):
        dice.appends.append(replace(dice.event("recall"), user=user, imported=dice.chance(0.5), batched=not last))
        yield dice.appends[-1]


@drawn(3)
def late_reviews(dice):
    """One user's events, each applied before the next arrives, so that a card is refolded alone."""
    user = dice.user()
    for kind in (dice.choice(["recall", "start", "complete"]), "recall", "recall"):
        dice.appends.append(replace(dice.event(kind), user=user, batched=False))
        yield from (dice.appends[-1], Step("deck"))


@drawn(4)
def duplicate(dice):
    number = dice.randint(1, next(dice.numbers))
    user, source = dice.user() if dice.chance(0.4) else "", dice.choice(["", "", "", "/phone", "/tablet"])
    yield Duplicate(number, user, dice.chance(0.4), dice.chance(0.3), source)


@drawn(5)
def void(dice):
    target = dice.choice(dice.merges) if dice.merges and dice.chance(0.15) else dice.target()
    by_item = getattr(target, "kind", None) == "create" and dice.chance(0.7)
    yield Void(next(dice.numbers), target.item if by_item else dice.user_for(target), target.number, **dice.envelope())


@drawn(4)
def amend(dice):
    target = dice.target()
    event = dice.event(target.kind if dice.chance(0.7) else None)
    user = dice.user_for(target)
    event = replace(event, number=target.number, user=user, aggregate="shared", prefixed=False, batched=False)
    yield Amend(next(dice.numbers), event, **dice.envelope())


@drawn(5)
def from_a_device(dice):
    """An event, perhaps in another user's aggregate; or a correction, often of an event that has another."""
    event = replace(dice.event("recall"), prefixed=False, imported=False)
    target = dice.choice(dice.merges) if dice.merges and dice.chance(0.15) else dice.target()
    if dice.chance(0.4):
        dice.appends.append(replace(event, aggregate=f"stream-{dice.user()}", version=dice.randint(1, 7), device=True))
        yield dice.appends[-1]
    elif getattr(target, "kind", None) != "create" and not getattr(target, "prefixed", False):
        for device in dice.sample([True, True, False], dice.randint(1, 3)):
            void = Void(number := next(dice.numbers), target.user, target.number, **dice.envelope(), device=device)
            by = replace(event, number=target.number, user=target.user, batched=False)
            yield dice.choice([void, Amend(number, by, **dice.envelope(), device=device)])


@drawn(3.5)
def merge(dice):
    yield from dice.choice([[], [Step("tally"), Deliver()]])
    dice.merges.append(
        Merge(next(dice.numbers), *dice.sample(dice.users, 2), **dice.envelope(), imported=dice.chance(0.08))
    )
    yield replace(dice.merges[-1], into=PLACEHOLDER) if dice.chance(0.05) else dice.merges[-1]


@drawn(1.5)
def unmerge(dice):
    if dice.merges:
        yield from dice.some(Step("tally"), Archive())
        yield Unmerge(dice.choice(dice.merges).user)


@drawn(2)
def erase(dice):
    """Someone new joins, if anyone is left, so that most later events still count."""
    yield from dice.some(Step("tally"), Step("stats"), Flush(), Archive())
    yield Erase(user := dice.target().user)
    dice.erased.append(user)
    yield from [Readmit(user)] * dice.chance(0.25)
    dice.users += [one for one in USERS if one not in dice.users][:1] * 2


@drawn(1.5)
def readmit(dice):
    if dice.erased:
        yield Readmit(dice.choice(dice.erased))


@drawn(1.5)
def reject(dice):
    yield Reject(dice.user(), dice.chance(0.5))


@drawn(3)
def park(dice):
    projector = dice.choice([*_OWN, "score"])
    dice.appends.append(replace(dice.event("alarm" if projector == "alarm" else "recall"), batched=False))
    dice.parks.append(Park(projector, dice.appends[-1]))
    yield dice.parks[-1]
    yield from dice.some(Step(projector))
    if dice.chance(0.4):
        yield from dice.choice([[Mend(), Retry()], [Step(projector), Discard(projector, dice.appends[-1].number)]])


@drawn(1.5)
def hindered(dice):
    appends = [replace(dice.event(kind), batched=False, imported=False) for kind in (None, "start", None, None)]
    dice.appends += appends
    yield Hindered(tuple(appends), locked=dice.chance(0.3))


@drawn(2)
def mend(dice):
    yield from dice.choice([[Mend()], [Retry()], [Mend(), Retry()]])


@drawn(2)
def discard(dice):
    if dice.parks:
        parked = dice.choice(dice.parks[-2:])
        yield Discard(parked.projector, parked.append.number)


@drawn(2.5)
def replay(dice):
    yield from dice.some(Step("trail"))
    yield Replay(dice.target().number, by_event=dice.chance(0.15))


@drawn(2)
def rebuild(dice):
    projector = dice.choice([*_OWN, "trail", "trail", "score", "progress"])
    yield from dice.some(Step(projector))
    yield Rebuild(projector, dice.user() if dice.chance(0.3) else None)


@drawn(2)
def archive(dice):
    yield Archive()


@drawn(2)
def damage_and_repair(dice):
    if dice.chance(0.6):
        yield Tamper(dice.choice([*TAMPERING]))
    else:  # The event is an ordinary recall, since no other can be stored twice.
        dice.appends.append(event := replace(dice.event("recall"), prefixed=False))
        yield from [event, *dice.some(Archive()), StoreAgain(event.number)]


@drawn(1.5)
def reread(dice):
    """Often with an event that it moves to another key, and a correction of that."""
    dice.appends.append(moving := replace(dice.event("create"), prefixed=True))
    voids = (Void(next(dice.numbers), key, moving.number) for key in (moving.user, moving.item))
    yield from dice.some(moving, *voids, Flush())
    yield Reread()


@drawn(1.5)
def export(dice):
    yield Export(dice.choice(["recall", "recall", "create", "alarm"]))


@drawn(4)
def pause_or_resume(dice):
    if dice.paused and dice.chance(0.6):
        yield Resume(dice.paused.pop(0))
    else:
        dice.paused.append(dice.choice([*_OWN, *REACTIONS, *CHAIN, "score", "stats"]))
        yield Pause(dice.paused[-1])


@drawn(2)
def lanes(dice):
    yield Lanes(dice.choice([*_OWN, "progress"]), dice.randint(1, MOST_LANES))


@drawn(2)
def deploy(dice):
    dice.appends.append(replace(dice.event("recall"), prefixed=False))
    yield from [dice.appends[-1], *[CatchUp()] * dice.chance(0.3)]
    yield from map(Deploy, dice.sample(REACTIONS, 2))


@drawn(1)
def release(dice):
    for column in dice.sample(["amount", "balance", "credit"], 2):
        dice.appends.append(dice.event("recall"))
        yield from [Release(column), dice.appends[-1], *dice.some(CatchUp())]


@drawn(1)
def switch_off(dice):
    yield SwitchOff(dice.choice(["tallies", "tallies", "scores", "learning_session_view"]))


@drawn(2)
def move_time(dice):
    dice.hour += (hours := dice.randint(1, 2))
    yield MoveTime(hours)


@drawn(3)
def timer(dice):
    """It is set, perhaps moved or cancelled, and then its time comes."""
    first = replace(dice.event("alarm"), value=dice.hour + 1, prefixed=False)
    second = replace(first, number=next(dice.numbers), value=dice.choice([0, dice.hour + 2]))
    dice.appends.append(first)
    dice.hour += 1
    yield from [first, Step("alarm"), *dice.some(second), MoveTime(), Deliver()]


@drawn(1.5)
def refer(dice):
    """A void or a merge then needs one of the rows to go."""
    table, event = dice.choice(REFERABLE), replace(dice.event("recall"), prefixed=False)
    dice.appends.append(event)
    yield from [event, Step(TABLES[table].projector), Refer(table, event.user)]
    into = dice.choice([user for user in dice.users if user != event.user])
    yield dice.choice([Void(number := next(dice.numbers), event.user, event.number), Merge(number, event.user, into)])
    yield from dice.some(CatchUp())


@drawn(1)
def corrupt(dice):
    target = dice.target()
    yield Corrupt(target.user)
    yield from dice.some(Duplicate(target.number), Void(next(dice.numbers), target.user, target.number), CatchUp())


@drawn(2.5)
def restore(dice):
    yield from [Restore(), *dice.some(Retry())]


@drawn(7)
def step(dice):
    yield Step(dice.choice([*_OWN, *_OWN, "score", "progress", "stats"]), dice.choice([None, *range(MOST_LANES)]))


@drawn(6)
def share(dice):
    names = dice.sample([*_OWN, "score", "progress", "stats", "analytics"], 5)
    yield Share(tuple(names), dice.choice([None, None, *range(MOST_LANES)]))


def _rounds(dice):
    """Some of the chain's tables get a little further."""
    return [Round(table, dice.choice([1, 1, 2, 8])) for table in CHAIN if dice.chance(0.5)]


def _recall(dice, **fields):
    dice.appends.append(replace(dice.event("recall"), prefixed=False, **fields))
    return dice.appends[-1]


@drawn(4)
def rounds(dice):
    yield from [*dice.some(Step("tally")), *_rounds(dice), *dice.some(Deliver())]


@drawn(3)
def retitle(dice):
    """An item that several users have, perhaps twice, with its dependants half recomputed in between."""
    item = dice.choice(ITEMS)
    yield from [*(_recall(dice, item=item) for _ in range(2)), Step("tally"), *dice.some(Round("labels", 8))]
    for _ in range(dice.randint(1, 2)):
        dice.appends.append(replace(dice.event("create"), item=item, prefixed=False))
        yield from [dice.appends[-1], Round("labels"), *dice.some(Wait(dice.user()))]


@drawn(2)
def wait(dice):
    yield Wait(dice.user() if dice.chance(0.6) else None)


@drawn(2)
def refuse(dice):
    event = _recall(dice)
    yield from [Refuse(event.user, event.item), event, Step("tally"), Round("labels", 50)]
    yield from dice.choice([[], [Mend(), Retry()], [LeaveOut(event.user, event.item)]])


@drawn(1)
def new_version(dice):
    yield from [NewVersion(dice.randint(1, 3), dice.chance(0.5)), *_rounds(dice)]


@drawn(2.5)
def mend_the_chain(dice):
    yield from dice.some(Wait())
    recompute = Recompute(dice.choice([*CHAIN, "standings"]), dice.user() if dice.chance(0.3) else None)
    yield dice.choice([recompute, TamperWithRows(dice.choice([*CHAIN_TAMPERING]))])


@drawn(4)
def deliver(dice):
    yield from dice.some(Step("tally"))
    yield Deliver(lost=dice.chance(0.25))


@drawn(2)
def flush(dice):
    yield Flush()


@drawn(4)
def catch_up(dice):
    yield CatchUp()


def sequence(seed):
    dice = Dice(seed)
    weights = [weight * dice.choice([0.5, 1, 1, 2]) for weight in _DRAWS.values()]
    operations = [Deploy(reaction) for reaction in REACTIONS if dice.chance(0.7)]
    while len(operations) < LENGTH:
        operations += dice.choices(list(_DRAWS), weights)[0](dice)
    operations = with_undoing(with_mass_erasures(operations, seed), seed)
    operations = with_dismissals(partly_recorded(with_redactions(operations, seed), seed))
    return list(map(_partly_as_row, operations))


def _partly_as_row(operation):
    """The model does not know that the cells of an undeclared type are all text."""
    if type(operation) is not Append or operation.kind == "unknown" or operation.prefixed or operation.device:
        return operation
    return replace(operation, row=operation.number % 3 == 0)
