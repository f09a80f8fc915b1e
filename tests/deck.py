"""A projector for tests, with a row for each card and folds that take them all. It counts its folds' calls."""

import uuid

from models import Delete, Event, Id, ItemRecalled, Projector, Row

calls = []


class Reset(Event, frozen=True):
    user_id: Id


class Trimmed(Event, frozen=True):
    """It keeps the first two cards and notes how many there were, so one card depends on another."""

    user_id: Id


class Card(Row):
    table = "cards"
    user_id: str
    item_id: str
    event_ids: list[str] = []


def declare(**options):
    deck = Projector("deck", **options)

    @deck.on
    def recalled(event: ItemRecalled, card: Card):
        calls.append(event.event_id)
        if event.session_id == "first" and card.event_ids:
            raise ValueError("it is not the first")
        card.event_ids.append("\0" if event.session_id == "unwritable" else event.event_id)
        return None if event.recall_quality else Delete(card)

    @deck.on
    def reset(event: Reset, cards: list[Card]):
        calls.append(event.event_id)
        return Delete(cards)

    @deck.on
    def trimmed(event: Trimmed, cards: list[Card]):
        calls.append(event.event_id)
        for place, card in enumerate(cards, 1):
            card.event_ids.append(f"{place} of {len(cards)}")
        return Delete(cards[2:])

    return deck


def deploy(site, **options):
    module = site.folder / f"deck_{uuid.uuid4().hex}.py"
    module.write_text(f"from tests.deck import declare\ndeck = declare(**{options!r})\n")
    site.load(module)


def deliver(site, *events):
    """Returns the ids of the events that were folded."""
    calls.clear()
    assert not site.append(events).rejections
    site.project()
    return list(calls)


def cards(site):
    return {(user, item): event_ids for user, item, event_ids in site.sql("SELECT * FROM cards")}


def expected(events):
    """What the events give in this order, without the engine."""
    decks = {}
    for event in events:
        own = decks.setdefault(user := event["user_id"], {})
        if event["event_type"] == "Reset":
            own.clear()
        elif event["event_type"] == "Trimmed":
            decks[user] = {item: [*own[item], f"{at} of {len(own)}"] for at, item in enumerate(sorted(own)[:2], 1)}
        elif event["recall_quality"]:
            own.setdefault(str(event["item_id"]), []).append(event["event_id"])
        else:
            own.pop(str(event["item_id"]), None)
    return {(user, item): event_ids for user, own in decks.items() for item, event_ids in own.items()}
