"""Operations on the inbox. An event that is recorded reaches the journal only at a later `Move`."""

import random

from projections_client import record
from tests.together.operations import Amend, Append, CatchUp, Merge, Operation, Readmit, Void
from tests.together.tampering import Corrupt

_NEED_IT_EMPTY = Corrupt | Readmit | CatchUp  # The model cannot foresee these while the inbox has entries.


class Record(Operation):
    """With `slowly`, in a transaction that stays open until the next `Move` but one. A copy is rolled back first."""

    send: Operation
    slowly: bool = False

    def is_possible(self, live, model):
        return not model.corrupt

    def expect(self, model):
        model.inbox.append(self)

    def perform(self, live, before, after):
        app, message = live.app(self.slowly), self.send.message(before)
        app.cursor().execute("SAVEPOINT attempt")
        record(app, message | {"event_id": "rolled-back"})
        app.cursor().execute("ROLLBACK TO attempt")
        record(app, message)
        if not self.slowly:
            app.commit()
        return True


class Move(Operation):
    """The workers move what is committed. Then the slow transaction commits, and with `fully` they move that too."""

    fully: bool = True

    def expect(self, model):
        slow = [one for one in model.inbox if one.slowly]
        for one in [*(one for one in model.inbox if not one.slowly), *slow * self.fully]:
            one.send.expect(model)
        model.inbox = [] if self.fully else [Record(one.send) for one in slow]

    def perform(self, live, before, after):
        live.move_inbox()
        live.app(slow=True).commit()
        if self.fully:
            live.move_inbox()
        return before.journal.effective() != after.journal.effective()


def is_left_out(operation, model):
    return bool(model.inbox) and isinstance(operation, _NEED_IT_EMPTY)


def partly_recorded(operations, seed):
    """Some of the events go through the inbox, and stay there through the next few operations."""
    dice, waiting = random.Random(seed), False
    for operation in operations:
        if waiting and ((fully := isinstance(operation, _NEED_IT_EMPTY)) or dice.random() < 0.2):
            yield Move(fully := fully or dice.random() < 0.7)
            waiting = not fully
        if type(operation) in (Append, Void, Amend, Merge) and dice.random() < 0.12:
            operation, waiting = Record(operation, slowly=dice.random() < 0.3), True
        yield operation
