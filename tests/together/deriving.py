"""Operations on the chain of derived tables."""

from tests.together import comparison
from tests.together.declared import outside
from tests.together.operations import Operation
from tests.together.tables import CHAIN

_MOST_ROUNDS = 300
CHAIN_TAMPERING = {
    "changed labels": ("labels", "UPDATE labels SET title = 'tampered'"),
    "missing labels": ("labels", "DELETE FROM labels WHERE item_id = 'cat'"),
    "missing medals": ("medals", "DELETE FROM medals WHERE number = 1"),
    "extra standings": ("standings", "INSERT INTO standings VALUES ('nobody', 'tampered', 1)"),
    "changed crowds": ("crowds", "UPDATE crowds SET others = 99"),
}


class Round(Operation):
    """One round of so many source rows, which can end in the middle of a looked-up row's dependants."""

    table: str
    size: int = 1

    def perform(self, live, before, after):
        rows = live.site.rows(self.table)
        live.round(self.table, self.size)
        moved = live.site.rows(self.table) != rows
        assert not (moved and self.table in before.paused), f"{self.table} worked while it was paused"
        return moved


class Wait(Operation):
    """Only the tables that the wait names take rounds, of one row each. When it ends, its rows must be there."""

    user: str | None = None

    def is_possible(self, live, model):
        return not model.unfed

    def perform(self, live, before, after):
        live.site.project()
        look = live.look(self.user)
        for rounds in range(_MOST_ROUNDS):
            if not look.holdups:
                user = self.user and after.journal.owner(self.user)
                assert not (stale := [*comparison.after_a_wait(live, after, user)]), f"the wait ended, but {stale}"
                return rounds
            if not (working := [one.projector for one in look.holdups if one.projector in CHAIN and not one.stuck]):
                return False
            live.round(working[-1], 1)
            look = live.look(self.user, look.applied_by)
        raise AssertionError(f"the wait does not end: {look.holdups}")


class Refuse(Operation):
    """The function of `labels` fails on this source row, until `Mend`."""

    user: str
    item: str = "cat"

    def expect(self, model):
        model.refused.add((self.user, self.item))
        model.once_refused.add((self.user, self.item))
        model.note_states()

    def perform(self, live, before, after):
        outside.refused = set(after.refused)
        return (self.user, self.item) in after.rows("tallies")


class LeaveOut(Operation):
    """`dlq discard` of that row's letter."""

    user: str
    item: str = "cat"

    def is_possible(self, live, model):
        return (self.user, self.item) in model.refused & live.failed_rows().keys()

    def expect(self, model):
        model.left_out[self.user, self.item] = True
        model.may_withdraw(self.user)

    def perform(self, live, before, after):
        return live.discard(live.failed_rows()[self.user, self.item])


class NewVersion(Operation):
    """Of `labels`, through `migrate`. With `interrupted`, that leaves the fill to the workers."""

    version: int
    interrupted: bool = False

    def is_possible(self, live, model):
        return self.version != model.version

    def expect(self, model):
        model.version, model.filling = self.version, True
        model.relabel()

    def perform(self, live, before, after):
        live.release_labels(self.version, self.interrupted)
        return live.site.rows("labels")


class Recompute(Operation):
    """`rebuild` of a derived table. It is only started, and goes on in the table's rounds."""

    table: str
    user: str | None = None

    def expect(self, model):
        if self.table == "labels" and not self.user:
            model.relabel()

    def perform(self, live, before, after):
        sql = "UPDATE standings SET behind = -1 WHERE user_id = coalesce(%s, user_id) RETURNING 1"
        user = self.user and before.journal.owner(self.user)
        damaged = self.table == "standings" and "standings" not in before.paused and live.site.sql(sql, [user])
        started = live.rebuild(self.table, self.user)
        if damaged:  # So that it has something to mend, which `verify` must not see.
            live.derive("standings")
        return started and damaged


class TamperWithRows(Operation):
    """Damage a derived table's rows, and run `verify --repair` on it."""

    rows: str

    def expect(self, model):
        if self.rows.startswith("missing"):
            model.may_withdraw()

    def perform(self, live, before, after):
        table, sql = CHAIN_TAMPERING[self.rows]
        live.site.sql(sql)
        repaired = live.site.json("verify", table, "--repair", status=None)["repaired"]
        left = [one for one in live.verify(table) if not comparison.is_refused(one, after)]
        assert not left, f"after the repair, verify reports {left}"
        return repaired
