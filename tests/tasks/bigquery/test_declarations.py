import pytest

from models import Export, Field
from models.errors import BadDeclaration
from tasks.bigquery.encoding import Encoder, Queued, Unsendable
from tasks.db.errors import Problem
from tasks.runtime.registry import Registry
from workers.bootstrap import registry_of
from workers.settings import Settings

EXPORTS = list(registry_of(Settings.model_construct()).exports.values())
FIELDS = [Field("id"), Field("at", "TIMESTAMP"), Field("tags", mode="REPEATED")]


@pytest.mark.parametrize(
    ("declare", "cause"),
    [
        (lambda: Field("a b"), "cannot be a name"),
        (lambda: Field("a", "TEXT"), "not one of STRING"),
        (lambda: Export("logs; --", "logs", FIELDS), "cannot be a source"),
        (lambda: Export("logs", "logs", ["id"]), "list of Field"),
        (lambda: Export("logs", "logs", [*FIELDS, Field("changed_at")], key=["id"]), "two fields"),
        (lambda: Export("logs", "logs", FIELDS, key="id"), "key must list fields"),
        (lambda: Export("logs", "logs", FIELDS, cluster_by=["tags"]), "cluster_by must list fields"),
        (lambda: Export("logs", "logs", FIELDS, partition_by="id"), "TIMESTAMP or DATE"),
        (lambda: Export("logs", "logs", [*FIELDS, Field("n", mode="REQUIRED")], key=["id"]), "only the key"),
    ],
)
def test_an_export_that_bigquery_would_refuse_is_refused_when_declared(declare, cause):
    with pytest.raises(BadDeclaration, match=cause):
        declare()


@pytest.mark.parametrize(("source", "table"), [("item_mapping", "other"), ("other", "events_latest")])
def test_two_exports_share_neither_a_source_nor_a_table(source, table):
    with pytest.raises(Problem, match="are named"):
        Registry([*EXPORTS, Export(source, table, FIELDS)])


def test_a_payload_with_a_misspelt_field_fails_rather_than_losing_it():
    encode = Encoder(Export("logs", "logs", FIELDS, payload=lambda row: {"tag": ["a"]}))
    with pytest.raises(Unsendable, match="'tag', which is none of its fields"):
        encode(Queued(1, 1, "INSERT", "{}"))


def test_times_are_sent_in_utc():
    encode = Encoder(Export("logs", "logs", FIELDS))
    for written in ("2024-03-01T18:00:00+09:00", "2024-03-01T09:00:00"):
        assert encode(Queued(1, 1, "INSERT", f'{{"at": "{written}"}}')).values == {"at": "2024-03-01T09:00:00+00:00"}
