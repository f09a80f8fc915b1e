"""The plain model: what the service must hold after some operations, by the docs alone."""

from collections import defaultdict
from dataclasses import dataclass, field

from tests.together import messages
from tests.together.journal import Journal, is_correction
from tests.together.tables import TABLES

PROJECTORS = sorted({table.projector for table in TABLES.values()})
REACTIONS = [*messages.notifies(), "mirror"]


@dataclass
class Model:
    journal: Journal = field(default_factory=Journal)
    sent: dict = field(default_factory=dict)  # The first event that was sent with each id, even if it was erased.
    all_sent: list = field(default_factory=list)
    inbox: list = field(default_factory=list)  # The operations that recorded what has yet to be moved.
    redacted: set = field(default_factory=set)  # Pairs of an index in the journal and a value that its event lost.
    hour: int = 0
    arrivals: list = field(default_factory=list)  # The hour at which each of the journal's events arrived.
    history: set = field(default_factory=set)  # The indexes of those that are old or were imported.
    level: dict = field(default_factory=lambda: defaultdict(int))  # How many each projector has surely applied.
    paused: set = field(default_factory=set)
    deployed: set = field(default_factory=set)
    wallet_column: str = ""  # Empty until that projector is deployed.
    notifies: dict = field(default_factory=messages.notifies)
    # Pairs of a projector and an event's id. `suspect` also has those that no longer fail, until they are retried.
    failing: set = field(default_factory=set)
    suspect: set = field(default_factory=set)
    discarded: set = field(default_factory=set)
    reread: dict = field(default_factory=lambda: defaultdict(set))  # The users whom each projector has to rebuild.
    referred: set = field(default_factory=set)  # Pairs of a table and a user whose rows the app refers to.
    corrupt: str | None = None  # The user whose segments are damaged.
    unreadable: set = field(default_factory=set)  # The key and id of each event in them.
    rejected: list = field(default_factory=list)  # The operations whose events wait for those to be mended.
    stalled: set = field(default_factory=set)  # Pairs of a projector and a user whom those faults may have parked.
    version: int = 1  # That of `labels`.
    filling: bool = False  # Whether some of its rows may be of another version.
    unfed: bool = False  # Whether it may have missed changes, as the trigger on its source was off.
    # The keys of the source rows that it fails on. As with `suspect`, the second has them until they are retried.
    refused: set = field(default_factory=set)
    once_refused: set = field(default_factory=set)
    left_out: dict = field(default_factory=dict)  # Those that were discarded, and whether each has failed ever since.

    def events(self, projector, through=None):
        return [one for one in self.journal.effective(through) if (projector, one["event_id"]) not in self.discarded]

    def rows(self, name):
        return TABLES[name].of(self.events(TABLES[name].projector))

    def holders(self, projector, among):
        """The users who have one of these events, of a type that the projector folds."""
        types = {name for table in TABLES.values() if table.projector == projector for name in table.types}
        own = (one for one in self.events(projector) if one["event_type"] in types)
        return {one["user_id"] for one in own if (projector, one["event_id"]) in among}

    def may_be_parked(self, projector):
        return self.holders(projector, self.suspect) | {user for name, user in self.stalled if name == projector}

    def relabel(self):
        """Every source row of `labels` is tried again."""
        self.left_out = {key: fails for key, fails in self.left_out.items() if fails}

    def may_withdraw(self, user=None):
        """Rows of the chain go. If they come back as history, an award that was not sent by then is passed."""
        awards = self.notifies["awards"]
        awards.optional |= {call.pair for call in awards.possible if user in (None, call.user)}

    def held_in(self, notify):
        """The users whose rows may be stale at its source, though the workers have caught up."""
        refused = self.once_refused | self.left_out.keys() if notify.through else ()
        return self.may_be_parked(notify.projector) | {self.journal.owner(user) for user, _ in refused}

    def waiting(self, projector):
        """The events that the projector may not have applied."""
        return [event for event in self.journal.events[self.level[projector] :] if event]

    def receive(self, event, history=False):
        self.all_sent.append(event)
        self.sent.setdefault(event["event_id"], event)
        merged, index = self.journal.merged, len(self.arrivals)
        for notify in self.notifies.values() if is_correction(event) else ():
            # History that waits behind a failing event is applied only after this, which may void that event.
            parked = self.holders(notify.projector, self.suspect)
            notify.doubt(lambda call, parked=parked: self.journal.owner(call.user) in parked)
        self.journal.receive(event)
        self.arrivals += [self.hour] * (len(self.journal.events) - len(self.arrivals))
        if history and index < len(self.arrivals):
            self.history.add(index)
        if merged != self.journal.merged:
            self._note_move({user for pair in merged.items() ^ self.journal.merged.items() for user in pair}, index)
        elif index in self.history:
            for notify in self.notifies.values():
                before, after = (notify.calls(self.events(notify.projector, through)) for through in (index, None))
                notify.note_history(after - before, self.journal, self.hour)
        self.note_states(anew=merged != self.journal.merged, moved=True)

    def _note_move(self, users, index):
        """Their history is folded anew, with other events around it. If they have no news, it passes as before."""
        journal, people = self.journal, set(map(self.journal.owner, users))
        own = [at for at, one in enumerate(journal.events[:index]) if one and journal.key_of(one) in people]
        for notify in self.notifies.values():
            old = [at for at in [*own, index] if at in self.history or at < notify.deployed_after]
            if set(own) - set(old) or users - journal.merged.keys() - {*journal.merged.values()}:
                notify.doubt(lambda call: journal.owner(call.user) in people)
            self._may_pass(notify, old, people)

    def _may_pass(self, notify, indexes, people):
        for index in indexes:
            events = self.events(notify.projector, index + 1)
            calls = notify.calls(events).union(*(notify.calls([one]) for one in events))
            notify.optional |= {call.pair for call in calls if people is None or call.user in people}

    def note_states(self, anew=False, moved=False):
        """`anew` is for a change of what earlier events mean, which a projector that is behind sees in them too."""
        head = len(self.arrivals)
        for notify in self.notifies.values():
            for through in range(self.level[notify.projector] if anew else head, head + 1):
                notify.note(self.events(notify.projector, through), [*self.arrivals, self.hour][through])
            if anew and not moved:
                notify.doubt(lambda _: True)
                waiting = range(self.level[notify.projector], head)
                self._may_pass(notify, (at for at in waiting if at in self.history or at < notify.deployed_after), None)
            notify.doubt(lambda call: call.until <= self.hour)
            notify.optional |= {call.pair for call in notify.unapplied if call.at <= self.hour}
            notify.optional |= notify.done(self.journal)  # It stays so if a merge is undone.
            rebuilt = set(map(self.journal.owner, self.reread[notify.projector]))
            notify.optional |= {
                (call.user, call.name)
                for call in notify.possible
                if call.until <= self.hour or self.journal.owner(call.user) in rebuilt
            }
        if self.unfed:
            self.may_withdraw()
        for user, _ in self.left_out:
            self.may_withdraw(user)

    def catch_up(self):
        for projector in set(PROJECTORS) - self.paused:
            parked = self.may_be_parked(projector)
            self.reread[projector] = {user for user in self.reread[projector] if self.journal.owner(user) in parked}
            if not parked:
                self.level[projector] = len(self.arrivals)
            for notify in self.notifies.values():
                if notify.projector == projector and self.paused.isdisjoint(notify.through):
                    possible, held = notify.possible.items(), self.held_in(notify)
                    notify.possible = {call: hour for call, hour in possible if self.journal.owner(call.user) in held}
                    notify.unapplied = {call for call in notify.unapplied if self.journal.owner(call.user) in held}
        if "labels" not in self.paused:
            self.filling = self.unfed = False
        self.note_states()
