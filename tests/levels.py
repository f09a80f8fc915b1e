"""A chain whose function and receiver a test controls: a level for every `per_level` recalls of an item."""

from collections.abc import Iterator
from datetime import UTC, datetime
from types import SimpleNamespace

from models import Event, Id, ItemProgress, Message, Notify, Projector, Rollup, Row, derived
from tests.events import event

outside = SimpleNamespace()
rules = Projector("rules")


class RuleSet(Event, frozen=True):
    item_id: Id
    per_level: int


class Rule(Row):
    table = "item_rules"
    item_id: str
    per_level: int = 1


@rules.on
def set_rule(event: RuleSet, rule: Rule) -> None:
    rule.per_level = event.per_level


class Level(Row):
    table = "levels"
    user_id: str
    item_id: str
    level: int
    note: str = ""


def levels(progress: ItemProgress, rule: Rule | None) -> Iterator[Level]:
    outside.called(progress)
    for level in range(1, progress.total_reviews // (rule.per_level if rule else 1) + 1):
        yield Level(progress.user_id, progress.item_id, level, outside.note(progress))


per_item = Rollup("item_levels", Level, by=["item_id"], count="levels")
per_user = Rollup("user_levels", Level, by=["user_id"], count="levels")


def _send(delivery):
    outside.sent.append(delivery.name)


def declared(notifies=(), **options):
    table = derived(**options)(levels)
    found = {
        "level": Notify("level_up", Level, lambda row: [Message(f"{row.user_id} {row.level}")], _send),
        "timer": Notify("timer", Level, lambda row: [Message(row.user_id, at=datetime(2020, 1, 1, tzinfo=UTC))], _send),
        "user": Notify("sum_up", per_user, lambda row: [Message(f"sum {n + 1}") for n in range(row.levels)], _send),
        "item": Notify("item_up", per_item, lambda row: [Message(f"all {n + 1}") for n in range(row.levels)], _send),
    }
    rollups = {"per_item": per_item} | ({"per_user": per_user} if "user" in notifies else {})
    return {"table": table, "rules": rules, **rollups} | {name: found[name] for name in notifies}


def reset():
    vars(outside).update(sent=[], called=lambda _: None, note=lambda _: "")


reset()


def rule(per_level, item="cat", **fields):
    return event("RuleSet", item_id=item, per_level=per_level, **fields)


def module(site, source="", **options):
    path = site.folder / f"{site.folder.name}_{len(list(site.folder.glob('*.py')))}.py"
    path.write_text(f"from tests.levels import declared, outside\nglobals().update(declared(**{options!r}))\n{source}")
    return path


def deploy(site, source="", **options):
    """Each call is a new deployment."""
    site.load(module(site, source, **options))
    site.project()
    site.react()


def happen(site, *events):
    site.append(events)
    site.project()
    site.derive()
    site.react()


def stored(site):
    return [" ".join(map(str, row)) for row in site.sql("SELECT user_id, item_id, level FROM levels ORDER BY 1, 2, 3")]
