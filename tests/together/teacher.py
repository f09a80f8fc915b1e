"""A device with a group's token. However far behind the workers are, it must get no row of a user who has left."""

from zlib import crc32

from models import Group, ItemRecalled, ItemStudied, LearningSessionCompleted, LearningSessionStarted
from tasks.queries import sync
from tasks.queries.row_watches import Watch
from tests.together import chain, declared
from tests.together.device import differing
from workers.http.access import named_sight
from workers.http.tokens import Access, read_groups

_TRUSTS = [ItemRecalled, ItemStudied, LearningSessionStarted, LearningSessionCompleted]
_TABLES = ["trails", "user_progress_view", "own_reviews"]
_ONE_IN = 3

# Cards come and go with many events, and a label's title is looked up.
holders = Group("card", declared.Card, by="item_id", trusts=_TRUSTS, tables=_TABLES[:2])
readers = Group("title", chain.Label, by="title", trusts=_TRUSTS, tables=_TABLES)


class Teacher:
    def __init__(self):
        self.cursor, self.tables = None, {}

    def differences(self, live, model, operation):
        """The operation alone decides whether it syncs and for which group, so shrinking changes nothing."""
        draw, is_level = crc32(repr(operation).encode()), type(operation).__name__ == "CatchUp"
        if live.batch or not (is_level or draw % _ONE_IN == 0) or not (groups := _groups(live, model)):
            return
        claim, service = sorted(groups)[draw // _ONE_IN % len(groups)], live.site.service
        access = Access("teacher", groups=read_groups(service.registry.groups, [claim]))
        sights = [named_sight(service, access, name) for name in sorted(access.groups[0].group.tables)]
        watches = [Watch(one.relation, "", one) for one in sights]
        synced = sync.since(service, watches, self.cursor)
        self.cursor = synced.cursor
        members, withheld = ({key[5:] for key in keys} for keys in _people(live, sights[0]))
        for name, changes in synced.tables.items():
            stored = [row for row in live.site.rows(name) if row["user_id"] in members]
            yield from differing(f"the teacher of {claim}", name, self.tables.setdefault(name, {}), changes, stored)
        makers = ["deck"] if claim.startswith("card:") else ["tally", "catalog"]
        if _is_unknown(model, makers):
            return
        if strangers := members - groups[claim]:
            yield f"the teacher of {claim} reads {sorted(strangers)}"
        is_held = model.paused or any(map(model.may_be_parked, makers)) or model.once_refused
        if is_level and not is_held and (members != groups[claim] or withheld):
            yield f"the teacher of {claim} reads {sorted(members)}, not {sorted(groups[claim])}"


def _people(live, sight):
    with live.site.service.database.transaction(snapshot=True) as tx:
        roll = sight.people.roll(live.site.service, tx)
    return sight.people.keys(roll), sight.people.withheld(roll)


def _is_unknown(model, makers):
    """The table of members may be wrong in ways that no event explains."""
    return any(model.reread[one] for one in makers) or ("tally" in makers and (model.unfed or model.left_out))


def _groups(live, model):
    """Each group's members by the model. A group that only the stored rows have is empty."""
    titles = {item: row["title"] for (item,), row in model.rows("item_mapping").items()}
    found = {f"card:{one}": set() for (one,) in live.site.sql("SELECT item_id FROM cards")}
    found |= {f"title:{one}": set() for (one,) in live.site.sql("SELECT title FROM labels WHERE title <> ''")}
    for user, item in model.rows("cards"):
        found.setdefault(f"card:{item}", set()).add(user)
    for user, item in model.rows("tallies"):
        if titles.get(item):
            found.setdefault(f"title:{titles[item]}", set()).add(user)
    return {claim: members for claim, members in found.items() if len(claim) < 200}
