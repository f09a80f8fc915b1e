"""The model's journal: which of the events that were sent count, and for whom. It imports nothing of the service."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

VOIDED, AMENDED, MERGED = "projections.Voided", "projections.Amended", "projections.Merged"
PREFIX = "old."  # A type with it is unknown to the service, unless EVENT_TYPE_PREFIXES lists it.
PLACEHOLDER = "undefined"
OPEN_TYPES = ("ItemRecalled", "ItemStudied", "ReviewScheduled", "LearningSessionStarted", "LearningSessionCompleted")
_SOMEONE_ERASED = "someone-erased"  # Whom a merge into an erased user names once that user is readmitted.
_NOBODY = "someone-inactive"  # The same for one who was erased for inactivity. Such a merge has no effect.


def by_time(event):
    return event["occurred_at"], event["event_id"]


def is_correction(event):
    return event["event_type"].startswith("projections.")


def target_of(event):
    return event.get("voided_event_id") or event.get("event", {}).get("event_id")


def _without(event, *names):
    return {name: value for name, value in event.items() if name not in names}


def _content(event):
    return _without(event, "source", "device", "follows", "stays", "plain")


def final(merged, user):
    while user in merged:
        user = merged[user]
    return user


def merged_by(merges):
    """Whom each user went into, when the merges are taken in this order."""
    merged = {}
    for merge in merges:
        if merge["user_id"] not in merged and final(merged, merge["into_user_id"]) != merge["user_id"]:
            merged[merge["user_id"]] = merge["into_user_id"]
    return {user: final(merged, user) for user in merged}


@dataclass
class Journal:
    """A key is a user's id or an item's, which never coincide in this test."""

    events: list = field(default_factory=list)  # In the order of arrival. An erased one is None.
    merged: dict = field(default_factory=dict)
    erased: set = field(default_factory=set)
    readmitted: dict = field(default_factory=dict)  # The time from which each counts.
    inactive: set = field(default_factory=set)  # Those of them whose last erasure was for inactivity.
    reads_prefix: bool = False
    versions: dict = field(default_factory=lambda: defaultdict(set))  # Those received, by aggregate.
    senders: dict = field(default_factory=lambda: defaultdict(set))  # The keys that they named.
    trusted: dict = field(default_factory=lambda: defaultdict(int))  # The highest that no device sent.

    def kept(self, through=None):
        return [event for event in self.events[:through] if event]

    def owner(self, user):
        return self.merged.get(user, user)

    def ids_of(self, user):
        return {self.owner(user)} | {old for old, new in self.merged.items() if new == self.owner(user)}

    def type_of(self, event):
        reads_prefix = event.get("plain") or event.get("stays", self.reads_prefix)
        return event["event_type"].removeprefix(PREFIX if reads_prefix else "")

    def drop_original(self, at):
        """As a redaction does, so that no reread can give the event its prefix back."""
        if self.type_of(event := self.events[at]) != event["event_type"]:
            self.events[at] = event | {"plain": True}

    def key_as_sent(self, event):
        by_item = self.type_of(event) == "VocabularyItemCreated" or "user_id" not in event
        return event.get("follows") or event["item_id" if by_item else "user_id"]

    def key_of(self, event):
        return self.owner(self.key_as_sent(event))

    def identity(self, event):
        """What a correction names. After a merge, or from two sources, several events can have it."""
        return self.key_of(event), event["event_id"]

    def merges(self):
        """Those that are not voided, in the order of arrival."""
        voids = (one for one in self.kept() if one["event_type"] == VOIDED and not one.get("device"))
        voided = {(one.get("user_id"), target_of(one)) for one in voids}
        merges = (one for one in self.kept() if one["event_type"] == MERGED and one["into_user_id"] != _NOBODY)
        return [one for one in merges if (one["user_id"], one["event_id"]) not in voided]

    def receive(self, event):
        if event.get("into_user_id") == PLACEHOLDER or any(self._repeats(event, one) for one in self.kept()):
            return
        if "aggregate_id" in event:
            self.versions[name := event["aggregate_id"]].add(version := event["aggregate_version"])
            self.senders[name].add(self.key_as_sent(event))
            self.trusted[name] = max(self.trusted[name], 0 if event.get("device") else version)
        if (
            event.get("into_user_id") in self.readmitted
            and event["occurred_at"] < self.readmitted[event["into_user_id"]]
        ):
            is_inactive = event["into_user_id"] in self.inactive - self.erased
            event = event | {"into_user_id": _NOBODY if is_inactive else _SOMEONE_ERASED}
        self.events.append(None if self._is_before_readmission(event) else event)
        self.merged = merged_by(sorted(self.merges(), key=by_time))
        self._drop_erased()

    def _repeats(self, event, earlier):
        """As a duplicate or as a conflict. The very same message is a duplicate, wherever a reread has left it."""
        if event.get("device") != earlier.get("device") and (
            is_correction(event) or self.type_of(event) != self.type_of(earlier)
        ):
            return False
        same = event == _without(earlier, "follows", "stays", "plain")
        return (
            same or self._alike(event, earlier, _content) or self._alike(event, earlier, lambda one: one.get("source"))
        )

    def _alike(self, event, other, part):
        same_id = event["event_id"] == other["event_id"]
        return same_id and (self.key_as_sent(event), part(event)) == (self.key_as_sent(other), part(other))

    def erase(self, user):
        self.erased |= self.ids_of(user)
        self._drop_erased()

    def erase_inactive(self, ids, cutoff):
        self.events = [one if one and self.key_of(one) not in ids else None for one in self.events]
        self.events = [
            one | {"into_user_id": _NOBODY} if one and one.get("into_user_id") in ids else one for one in self.events
        ]
        self.merged = {old: new for old, new in self.merged.items() if old not in ids}
        self.readmitted |= {user: max(cutoff, self.readmitted.get(user, "")) for user in ids}
        self.inactive |= ids

    def readmit(self, user, since):
        self.erased = self.erased - {user} | {_SOMEONE_ERASED}
        self.readmitted[user] = since
        self.inactive -= {user}
        self.events = [
            one | {"into_user_id": _SOMEONE_ERASED} if one and one.get("into_user_id") == user else one
            for one in self.events
        ]

    def _is_before_readmission(self, event):
        occurred_at = min(one["occurred_at"] for one in (event, event.get("event", event)))
        return occurred_at < self.readmitted.get(self.key_as_sent(event), "")

    def reread(self):
        """Switch the prefix on or off. An event goes to another key with its corrections, or `stays` as it was read."""
        before, groups = replace(self, events=list(self.events)), defaultdict(list)
        self.reads_prefix = not self.reads_prefix
        self.events = [one and _without(one, "stays") for one in self.events]
        for at, one in enumerate(before.events):
            if one and one["event_type"] != MERGED:
                groups[before.key_of(one), target_of(one) or one["event_id"]].append(at)
        for at, old in enumerate(before.events):
            if old and before.key_as_sent(old) != self.key_as_sent(_without(old, "stays")):
                group = groups[before.identity(old)]
                is_corrected = any(target_of(before.events[one]) for one in group)
                if not self._move(before, group if is_corrected else [at], self.key_as_sent(_without(old, "stays"))):
                    self.events[at] = old | {"stays": old.get("stays", before.reads_prefix)}
        self._drop_erased()

    def _move(self, before, group, key):
        """False if they cannot all go there."""
        moved = {at: _without(before.events[at], "stays") for at in group}
        moved |= {at: one | {"follows": key} for at, one in moved.items() if target_of(one)}
        able = {at for at, one in moved.items() if self.key_as_sent(one.get("event", one)) == key}
        others = [one for at, one in enumerate(self.events) if one and at not in moved]
        equal = {at for at in able for one in others if self._alike(moved[at], one, _content)}
        conflicts = {at for at in able - equal for one in others if self._repeats(moved[at], one)}
        if self.owner(key) not in self.erased and (conflicts or able != moved.keys()):
            return False
        for at in able:
            self.events[at] = None if at in equal else moved[at]
        return True

    def _drop_erased(self):
        self.merged = {old: new for old, new in self.merged.items() if old not in self.erased}
        self.erased |= {old for old, new in self.merged.items() if new in self.erased}
        self.events = [one if one and self.key_of(one) not in self.erased else None for one in self.events]
        self.events = [one if one and not self._is_before_readmission(one) else None for one in self.events]
        self.merged = {old: new for old, new in self.merged.items() if old not in self.erased}

    def corrections(self, through=None):
        """The one that counts, by the identity of its target."""
        ordered = sorted(filter(target_of, self.kept(through)), key=lambda one: (not one.get("device"), by_time(one)))
        return {(self.key_of(one), target_of(one)): one for one in ordered}

    def effective(self, through=None):
        """The events as the read models must see them: corrected, merged, and with today's types."""
        corrections, found = self.corrections(through), []
        for event in (one for one in self.kept(through) if not is_correction(one)):
            correction = corrections.get(self.identity(event))
            if correction and correction.get("device") and self.type_of(event) not in OPEN_TYPES:
                correction = None
            if one := correction.get("event") if correction else event:
                user = self.key_of(one) if self.key_as_sent(one) == one.get("user_id") else one.get("user_id")
                one = _content(one) | {"event_type": self.type_of(one), "user_id": user}
                found += [one] if one not in found else []
        return found

    def gaps(self):
        """An aggregate of which only erased events were received has none."""
        found = {}
        for aggregate in {one.get("aggregate_id") for one in self.kept()} - {None}:
            received = sorted(self.versions[aggregate])
            for before, after in zip([0, *received], received, strict=False):
                if after > before + 1 and (len(self.senders[aggregate]) == 1 or after <= self.trusted[aggregate]):
                    found[aggregate, before + 1] = {"missing_to": after - 1}
        return found

    def doubtful_aggregates(self, sent):
        """Each stored version of these was also sent in an erased event, so their gaps may not be listed."""
        kept, erased = (
            {(one.get("aggregate_id"), one.get("aggregate_version")) for one in events}
            for events in (self.kept(), [one for one in sent if one not in self.kept()])
        )
        return {aggregate for aggregate, _ in kept} - {aggregate for aggregate, _ in kept - erased}
