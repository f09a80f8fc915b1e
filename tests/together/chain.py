"""The test's derived tables, with the rollups between them. Each release declares `labels` with `labels_in`."""

from collections.abc import Iterator

from models import ItemMapping, Rollup, Row, derived
from tests.together.declared import Medal, Tally, outside


class Label(Row):
    table = "labels"
    user_id: str
    item_id: str
    title: str = ""
    recalls: int = 0
    version: int = 0


class Standing(Row):
    table = "standings"
    user_id: str
    title: str
    behind: int = 0


class Crowd(Row):
    table = "crowds"
    title: str
    others: int = 0


def labels_in(version):
    @derived(version=version, time_limit=60)
    def labels(tally: Tally, item: ItemMapping | None) -> Label:
        if (tally.user_id, tally.item_id) in outside.refused:
            raise ValueError(f"cannot label this row of {tally.user_id}")
        return Label(tally.user_id, tally.item_id, item.title if item else "", tally.recalls, version)

    return labels


_SUMS = {"count": "learners", "sums": {"recalls": "recalls"}}
label_recalls = Rollup("label_recalls", Label, by=["user_id", "item_id"], **_SUMS)
title_recalls = Rollup("title_recalls", Label, by=["user_id", "title"], **_SUMS)
title_totals = Rollup("title_totals", title_recalls, by=["title"], **_SUMS)


@derived(time_limit=60)
def medals(own: label_recalls.Row) -> Iterator[Medal]:
    for number in range(1, own.recalls + 1):
        yield Medal(own.user_id, own.item_id, number)


@derived(time_limit=60)
def standings(own: title_recalls.Row, everyone: title_totals.Row) -> Standing:
    return Standing(own.user_id, own.title, everyone.recalls - own.recalls)


@derived(time_limit=60)
def crowds(everyone: title_totals.Row) -> Crowd | None:
    return Crowd(everyone.title, everyone.learners - 1) if everyone.learners > 1 else None
