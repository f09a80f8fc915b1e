"""An operator voids an event and restores it, which must leave it counting as it did."""

import random

from tests.together.journal import AMENDED, VOIDED, is_correction
from tests.together.operations import Amend, Append, Operation, _correction, event_id

_NOW = 1000  # Later than any time that a sequence draws.


class VoidAndRestore(Operation):
    user: str
    number: int

    def _namesakes(self, journal):
        identity = journal.owner(self.user), event_id(self.number)
        return [one for one in journal.kept() if not is_correction(one) and journal.identity(one) == identity]

    def _counting(self, journal):
        [sent] = self._namesakes(journal)
        return journal.corrections().get(journal.identity(sent), {"event": sent}).get("event")

    def is_possible(self, live, model):
        """The command refuses namesakes that differ. A failing fold or a foreign key could reject either step."""
        journal = model.journal
        if model.corrupt or model.referred or model.suspect or len(own := self._namesakes(journal)) != 1:
            return False
        return {one and one["event_type"] for one in (own[0], self._counting(journal))} == {"ItemRecalled"}

    def expect(self, model):
        [sent], counting = self._namesakes(model.journal), self._counting(model.journal)
        fields = {name: value for name, value in counting.items() if name not in ("source", "device")}
        for event_type, more in (
            (VOIDED, {"voided_event_id": sent["event_id"]}),
            (AMENDED, {"event": fields | {"user_id": sent["user_id"]}}),
        ):
            own_id = f"undoing-{len(model.journal.events):04}"
            model.receive(_correction(event_type, 0, sent["user_id"], _NOW) | more | {"event_id": own_id})

    def perform(self, live, before, after):
        for verb in ("void", "restore"):
            assert live.site.json("events", verb, event_id(self.number), "--user", self.user, "--yes")["corrected"] == 1
        return True


def with_undoing(operations, seed):
    """Most follow an amendment."""
    dice = random.Random(seed)
    for operation in operations:
        yield operation
        sent, chance = (operation.by, 0.6) if isinstance(operation, Amend) else (operation, 0.03)
        if isinstance(sent, Append) and sent.kind == "recall" and dice.random() < chance:
            yield VoidAndRestore(sent.user, sent.number)
