"""Operations that erase many people: the learners of an item, who are a group, and those who are inactive."""

import random
from copy import deepcopy
from datetime import timedelta
from itertools import count

from tasks.operations import inactivity, mass_erasure, sweep
from tests.together import remains
from tests.together.declared import FIRST_DAY
from tests.together.journal import MERGED
from tests.together.model import PROJECTORS
from tests.together.operations import ITEMS, Append, CatchUp, Erase, Operation


def _is_level(model, projector):
    return model.level[projector] == len(model.arrivals) and not model.may_be_parked(projector)


def _let_the_copies_follow(live, model):
    live.move_time(timedelta(minutes=1))  # BigQuery's delete waits for inserts that may be in flight.
    live.side_effects()
    live.deliver(model, retry=True)


class EraseGroup(Operation):
    item: str

    def members(self, model):
        return {user for user, item in model.rows("tallies") if item == self.item}

    def is_possible(self, live, model):
        is_current = _is_level(model, "tally") and "tally" not in model.paused and not model.reread["tally"]
        return is_current and not (model.corrupt or model.inbox)

    def expect(self, model):
        for user in sorted(self.members(model)):
            Erase(user).expect(model)

    def perform(self, live, before, after):
        erased = live.site.json("erase", "--group", f"item:{self.item}", "--yes", status=None)
        assert erased["people"] == len(self.members(before)), erased
        _let_the_copies_follow(live, after)
        return erased["people"] > 1

    def differences(self, live, model):
        return remains.of_the_erased(live, model) if model.journal.erased else ()


class EraseInactive(Operation):
    """Those with no event from this hour on. `meanwhile` arrives once they have their tombstones."""

    hour: int
    meanwhile: Append | None = None

    @property
    def cutoff(self):
        return FIRST_DAY + timedelta(hours=self.hour)

    def people(self, model):
        journal, cutoff = model.journal, self.cutoff.isoformat()
        active = {journal.key_of(one) for one in journal.kept() if one["occurred_at"] >= cutoff}
        return {*map(journal.key_of, journal.kept())} - active - set(ITEMS)

    def is_possible(self, live, model):
        """Only where nothing keeps the erasure pending."""
        may_be_unmerged = any(one["event_type"] == MERGED for one in model.all_sent)
        if may_be_unmerged and not all(_is_level(model, name) for name in PROJECTORS):
            return False
        is_held_up = model.corrupt or model.referred or "mirror" in model.paused or any(model.reread.values())
        return not (is_held_up or model.inbox or live.switched_off)

    def expect(self, model):
        ids = {one for user in self.people(model) for one in model.journal.ids_of(user)}
        model.journal.erase_inactive(ids, self.cutoff.isoformat())
        kept = {one["event_id"] for one in model.journal.kept()}
        model.discarded = {pair for pair in model.discarded if pair[1] in kept}
        for notify in model.notifies.values():
            for user in ids:
                notify.forget(user)
        if self.meanwhile:
            self.meanwhile.expect(model)

    def perform(self, live, before, after):
        live.site.sql("DELETE FROM projection_engine.rejected")  # The model does not know who these make active.
        search = inactivity.Search(live.site.service, self.cutoff, trusts_clocks=True)
        known = {f"user:{before.journal.key_of(one)}" for one in before.journal.kept()}
        people = [key for key in search.all() if key in known]  # The others have only the service's own entries.
        assert people == sorted(f"user:{user}" for user in self.people(before)), people
        if self.meanwhile:
            search.leave_tombstones(people)
            live.site.append([self.meanwhile.message(before)])
        mass_erasure.of_inactive(search, people, 1)
        _let_the_copies_follow(live, after)
        sweep.maintain(live.site.service)
        assert not mass_erasure.begun(live.site.service, inactivity.INACTIVITY), live.pending_erasures()
        if people and not self.meanwhile:
            (banned := deepcopy(after)).journal.erased |= set().union(*map(before.journal.ids_of, self.people(before)))
            assert [*remains.of_the_erased(live, banned)] == []
        return people


def with_mass_erasures(operations, seed):
    """Each follows a `CatchUp`. A group goes late, since few of the later events would count."""
    dice, numbers, users = random.Random(seed), count(9001), []
    for at, operation in enumerate(operations):
        yield operation
        users += [operation.user] if type(operation) is Append else []
        if users and isinstance(operation, CatchUp):
            if at > 0.7 * len(operations) and dice.random() < 0.4:
                yield EraseGroup(dice.choice(ITEMS))
            elif dice.random() < 0.4:
                meanwhile = Append(next(numbers), dice.choice(users), at=dice.choice([0, 70, 70]))
                yield EraseInactive(dice.choice([45, 55, 65, 65]), dice.choice([None, meanwhile]))
