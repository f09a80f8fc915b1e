"""A client that polls the read models. Without a correction, no user may disappear and no review count fall."""

from contextlib import suppress
from time import sleep

from chaos import Failed
from chaos.corrections import is_corrected
from chaos.rig import Rig
from tasks.db.errors import Outage

_PAUSE_SECONDS = 0.1

_USERS = """
    SELECT user_id, count(item_id), coalesce(sum(item.total_reviews), 0)
    FROM user_progress_view LEFT JOIN item_progress_view item USING (user_id) GROUP BY user_id
"""

Totals = dict[str, tuple[int, int]]  # Each user's item and review counts.


class Reader:
    def __init__(self, rig: Rig) -> None:
        self.reads = 0
        self._rig = rig
        rig.in_background(self._run)

    def _run(self) -> None:
        before: Totals = {}
        while not self._rig.over:
            with suppress(Outage):
                with self._rig.service.database.transaction(snapshot=True, by_key=False) as tx:
                    now = {user: (items, reviews) for user, items, reviews in tx.rows(_USERS) if not is_corrected(user)}
                check_nothing_fell(before, now)
                before, self.reads = now, self.reads + 1
            sleep(_PAUSE_SECONDS)


def check_nothing_fell(before: Totals, now: Totals) -> None:
    for user, totals in before.items():
        if user not in now:
            raise Failed(f"a reader saw {user} vanish")
        for name, old, new in zip(("items", "total_reviews"), totals, now[user], strict=True):
            if new < old:
                raise Failed(f"a reader saw {user}'s {name} fall from {old} to {new}")
