"""Operations for the faults that must cost only one key: an app's foreign key, and a damaged segment."""

from tasks.operations import sweep
from tests.readings import reasons
from tests.together.journal import is_correction, target_of
from tests.together.model import PROJECTORS
from tests.together.operations import Erase, Export, Hindered, Operation, Replay, Reread, StoreAgain, Tamper
from tests.together.tables import TABLES

REFERABLE = ("tallies", "trails", "scores")
_DAMAGED = "of the archive is damaged"
_REFER = """
    CREATE TABLE IF NOT EXISTS notes_{table} AS SELECT {key} FROM {table} LIMIT 0;
    ALTER TABLE notes_{table} ADD FOREIGN KEY ({key}) REFERENCES {table} DEFERRABLE INITIALLY DEFERRED;
    INSERT INTO notes_{table} SELECT {key} FROM {table} WHERE user_id = %s RETURNING 1
"""
_DAMAGE = r"UPDATE projection_engine.segments SET data = '\x00' || data WHERE ordering_key = %s RETURNING 1"
_MEND = "UPDATE projection_engine.segments SET data = substr(data, 2) WHERE get_byte(data, 0) = 0 RETURNING 1"


class Refer(Operation):
    """The app refers to each row that the user has in this table now."""

    table: str
    user: str

    def is_possible(self, live, model):
        return self.user not in model.journal.erased

    def expect(self, model):
        model.referred.add((self.table, self.user))
        model.stalled.add((TABLES[self.table].projector, self.user))

    def perform(self, live, before, after):
        return live.site.sql(_REFER.format(table=self.table, key=", ".join(TABLES[self.table].key)), [self.user])


class Corrupt(Operation):
    """Everything is archived, and then the user's segments are damaged."""

    user: str

    def is_possible(self, live, model):
        own = (one for one in model.journal.kept() if model.journal.key_of(one) == self.user)
        return not model.corrupt and not all(map(is_correction, own))

    def expect(self, model):
        model.corrupt = self.user
        events = (one for one in model.journal.kept() if not is_correction(one))
        model.unreadable = {pair for pair in map(model.journal.identity, events) if pair[0] == self.user}
        model.stalled |= {(projector, self.user) for projector in PROJECTORS}

    def perform(self, live, before, after):
        live.site.cli("archive", "--days", 0)
        return live.site.sql(_DAMAGE, [f"user:{self.user}"])

    def differences(self, live, model):
        sweep.maintain(live.site.service)
        return [] if reasons(live.site.service, _DAMAGED) else ["health does not name the damaged segment"]


class Restore(Operation):
    """The app drops its references, and the segments are mended. Beat then retries the rejected messages."""

    def expect(self, model):
        rejected, model.rejected, model.corrupt, model.referred = model.rejected, [], None, set()
        for operation in rejected:
            operation.expect(model)

    def perform(self, live, before, after):
        _drop_references(live, before.referred)
        if mended := live.site.sql(_MEND):
            sweep.maintain(live.site.service)
        return mended or before.referred


def _drop_references(live, referred):
    for table, user in referred:
        live.site.sql(f"DELETE FROM notes_{table} WHERE user_id = %s", [user])


def is_rejected(operation, model):
    """Its event has the key and id of a damaged one, or corrects one."""
    if not (model.corrupt and hasattr(operation, "event")):
        return False
    event = operation.event(model)
    is_new = not (is_correction(event) and event["event_id"] in model.sent)
    return is_new and (model.journal.key_of(event), target_of(event) or event["event_id"]) in model.unreadable


def is_left_out(operation, before, after):
    """What the model cannot foresee while a segment is damaged.

    That is how much of its work a command over the whole journal does, and the fate of the person's merges and other
    refolds, which the strict projector may reject.
    """
    if not before.corrupt or isinstance(operation, Erase):
        return False
    if isinstance(operation, Reread | Export | Tamper | StoreAgain | Hindered) or getattr(operation, "by_event", False):
        return True
    journal, ids = before.journal, before.journal.ids_of(before.corrupt)
    if isinstance(operation, Replay) and operation.key(before) in ids:
        return True
    if hasattr(operation, "event") and not is_rejected(operation, before):
        event, known = operation.event(before), {*map(journal.identity, journal.kept()), *journal.corrections()}
        is_theirs = not ids.isdisjoint({journal.key_of(event), event.get("into_user_id")})
        if is_theirs and (is_correction(event) or journal.identity(event) in known):
            return True
    return ids != after.journal.ids_of(before.corrupt)


def before_erasures(live, model):
    """The app's own references block an erasure, so it drops them. The erasure takes the damage with it."""
    _drop_references(live, gone := {pair for pair in model.referred if pair[1] in model.journal.erased})
    model.referred -= gone
    if model.corrupt in model.journal.erased:
        model.corrupt, model.rejected = None, []
