"""The model of a reaction that sends messages: what it may have sent, and what it must have.

While its projector is behind, the rows may be in any state since it was last level, so the model keeps what each of
those called for. Once it is level, only one state is left and the two bounds meet.
"""

from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from tests.together.tables import TABLES


class Call(NamedTuple):
    """A message that a row calls for. Times are hours since the start."""

    user: str
    name: str
    body: int
    at: float = 0
    until: float = inf

    @property
    def pair(self):
        return self.user, self.name


def milestones(events):
    rows = TABLES["tallies"].of(events)
    return {Call(user, f"{item}-{n}", n) for (user, item), row in rows.items() for n in range(1, row["recalls"] + 1)}


def timers(events):
    hours = {key: row["hour"] for key, row in TABLES["alarms"].of(events).items() if row["hour"]}
    return {Call(user, item, hour, at=hour, until=hour + 2) for (user, item), hour in hours.items()}


@dataclass
class Notify:
    """Most sets hold pairs of a user, as they were called at the time, and a message's name."""

    projector: str
    calls: object
    through: tuple = ()  # The derived tables between the projector and the reaction.
    possible: dict = field(default_factory=dict)  # Each call, with the last hour at which the journal made it.
    passed: set = field(default_factory=set)  # The calls of history, which must never be sent.
    optional: set = field(default_factory=set)  # May have expired, or been passed by a rebuild.
    unapplied: set = field(default_factory=set)  # The calls of history that the projector may not have reached.
    deployed_after: float = inf  # How many of the journal's events were there before the reaction.
    ids: dict = field(default_factory=dict)  # Each id that a receiver got, with the pair that it first came for.
    answered: set = field(default_factory=set)

    def note(self, events, hour):
        for call in self.calls(events):
            self.possible[call] = max(hour, self.possible.get(call, 0))

    def note_history(self, calls, journal, hour):
        """History has made these calls. One that the journal had made before may be on its way already."""
        known = {(journal.owner(call.user), call.name) for call in self.possible}
        self.passed |= {call for call in calls if call.at <= hour < call.until and call.pair not in known}
        self.unapplied |= calls

    def doubt(self, is_doubtful):
        """This history may call for something else by the time it is applied."""
        pairs = {call.pair for call in self.unapplied if is_doubtful(call)}
        self.passed = {call for call in self.passed if call.pair not in pairs}
        self.optional |= pairs

    def forget(self, user):
        """A readmitted user is someone new."""
        for pairs in (self.passed, self.optional, self.answered):
            pairs -= {pair for pair in pairs if pair[0] == user}
        self.ids = {message_id: pair for message_id, pair in self.ids.items() if pair[0] != user}
        self.unapplied = {call for call in self.unapplied if call.user != user}
        self.possible = {call: hour for call, hour in self.possible.items() if call.user != user}

    def note_sent(self, sent, message_id, answered, journal):
        self.ids.setdefault(message_id, sent.pair)
        if answered:
            self.answered |= {(user, sent.name) for user in journal.ids_of(sent.user)}

    def fault_in(self, sent, message_id, journal, hour):
        """Why a receiver should not have got this message, if so."""
        names = {(user, sent.name) for user in journal.ids_of(sent.user)}
        if names & self.answered:
            return "it had been sent already"
        if any(call.pair in names and call.body == sent.body for call in self.passed):
            return "it is history"
        if (earlier := {known for known, name in self.ids.items() if name in names}) and message_id not in earlier:
            return "it had been sent under another id"
        if self.ids.get(message_id, sent.pair) not in names:
            return "another message has its id"
        alike = [call for call in self.possible if (call.user, call.name) in names and call.body == sent.body]
        if not any(call.at <= self.possible[call] and hour < call.until for call in alike):
            return "no row calls for it now"

    def done(self, journal):
        """What need not be sent."""
        pairs = self.answered | self.optional | {call.pair for call in self.passed}
        return {(journal.owner(user), name) for user, name in pairs}

    def owed(self, journal, events, hour):
        done = self.done(journal)
        return {call for call in self.calls(events) if call.at <= hour and (call.user, call.name) not in done}


def notifies():
    return {
        "milestones": Notify("tally", milestones),
        "timers": Notify("alarm", timers),
        "reviews": Notify("progress", milestones),
        "awards": Notify("tally", milestones, ("labels", "medals")),
    }
