"""A rollup, a mirror and a notify for the run, the flaky receiver of both reactions, and the checks on all three."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache
from random import Random
from time import sleep
from typing import Any

from examples.difficulty import difficulty
from models import Delivery, Message, Mirror, Notify, RowChange, Setting, UserTotals, Webhook
from tasks.db import rows
from tasks.reactions import status, webhooks
from tasks.runtime.service import Service
from tests.doubles.receiver import SECRET, Receiver

URL = "CHAOS_RECEIVER_URL"
_ANSWERS = {204: 88, 500: 6, 503: 3, "asks for a pause": 0.5, "takes it, but says 500": 2, "hangs": 0.5}
_GROUP_BY = """
    SELECT item_id, count(*), sum(total_reviews), sum(total_reviews - successful_reviews)
    FROM item_progress_view WHERE total_reviews > 0 GROUP BY 1
"""


def _reached(totals: UserTotals) -> Iterator[Message]:
    for reviews in (1 << power for power in range(totals.total_reviews.bit_length())):
        yield Message(f"reviews_{reviews}", {"user_id": totals.user_id, "reviews": reviews})


def _copy(changes: list[RowChange]) -> None:
    body = [(one.key[0], one.version, one.row and one.row.total_reviews) for one in changes]
    _post()(Delivery("copy", "", "", body))


@cache
def _post() -> Any:
    return webhooks.sender(praise, os.environ[URL], SECRET)


praise = Notify("praise", UserTotals, _reached, Webhook(Setting(URL), SECRET), time_limit=1, first_delay=0.2)
copy = Mirror("copy", UserTotals, _copy, time_limit=1, first_delay=0.2)


class FlakyReceiver(Receiver):
    def __init__(self) -> None:
        super().__init__()
        self.answer, self._chance = self._answer, Random(1)
        self._copy: dict[str, tuple[int, int | None]] = {}
        self._arrived = set[tuple[str, int]]()

    def _answer(self, body: Any) -> Any:
        [kind] = self._chance.choices(list(_ANSWERS), list(_ANSWERS.values()))
        if kind in (500, 503, "asks for a pause"):
            return kind if isinstance(kind, int) else (429, {"retry-after": "1"})
        sleep(1.5 if kind == "hangs" else 0)
        if isinstance(body, dict):
            self._arrived.add((body["user_id"], body["reviews"]))
        else:
            for user, version, reviews in body:
                self._copy[user] = max(self._copy.get(user, (0, None)), (version, reviews), key=lambda one: one[0])
        return 500 if kind == "takes it, but says 500" else 204

    def unsent(self, service: Service) -> str | None:
        return next((f"{one.name} has {one.waiting} waiting" for one in status.status(service) if one.waiting), None)

    def differences(self, service: Service) -> Iterator[str]:
        with service.database.transaction(snapshot=True, by_key=False) as tx:
            if set(tx.rows(f"SELECT * FROM {difficulty.name}")) != set(tx.rows(_GROUP_BY)):
                yield f"{difficulty.name} differs from its GROUP BY"
            totals: list[Any] = list(rows.load_after(tx, copy.source, None, 10**9).values())
            merged = dict(tx.rows("SELECT substr(ordering_key, 6), substr(into_key, 6) FROM projection_engine.aliases"))
        copied = {user: reviews for user, (_, reviews) in self._copy.items() if reviews is not None}
        if copied != {one.user_id: one.total_reviews for one in totals}:
            yield "the mirror's copy differs from its table"
        arrived = {(merged.get(user, user), reviews) for user, reviews in self._arrived}
        if lost := {(one.user_id, message.body["reviews"]) for one in totals for message in _reached(one)} - arrived:
            yield f"{len(lost)} messages never arrived, such as {min(lost)}"
        ids, owners = defaultdict[tuple[str, int], set[str]](set), defaultdict[str, set[tuple[str, int]]](set)
        for message_id, body in self.attempts:
            if isinstance(body, dict):
                ids[body["user_id"], body["reviews"]].add(message_id)
                owners[message_id].add((merged.get(body["user_id"], body["user_id"]), body["reviews"]))
        guests = Counter(merged.values())  # A message keeps its id through a merge, so each guest may bring one.
        if any(len(own) > max(guests[user], 1) for (user, _), own in ids.items()) or any(
            len(own) > 1 for own in owners.values()
        ):
            yield "a message came under two ids, or two came under one"

    def summary(self) -> str:
        messages = f"all {len(self._arrived):,} messages arrived, each under one id"
        return f"the rollup and the mirror are exact; {messages}; {len(self.attempts) - len(self.taken):,} calls failed"
