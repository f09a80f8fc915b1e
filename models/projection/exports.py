"""Declaring an export: which table's rows go to which BigQuery table, and in what shape."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any, Self

from models.errors import BadDeclaration
from models.projection.columns import Column
from models.projection.rollup import Rollup
from models.projection.row import Row, Table, table_of

TYPES = ("STRING", "INT64", "FLOAT64", "NUMERIC", "BIGNUMERIC", "BOOL", "TIMESTAMP", "DATE", "JSON")
MODES = ("NULLABLE", "REQUIRED", "REPEATED")
MAX_CLUSTER_COLUMNS = 4
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,199}")
_SOURCE = re.compile(r"([a-z_][a-z0-9_]{0,62}\.)?[a-z_][a-z0-9_]{0,62}")
_FROM_SQL = {
    "text": "STRING",
    "bigint": "INT64",
    "double precision": "FLOAT64",
    "numeric": "BIGNUMERIC",  # A quotient has more places than the 9 of NUMERIC.
    "interval": "NUMERIC",  # Seconds.
    "uuid": "STRING",
    "boolean": "BOOL",
    "timestamptz": "TIMESTAMP",
    "date": "DATE",
    "jsonb": "JSON",
}


def _check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise BadDeclaration(f"{name!r} cannot be a name in BigQuery; use letters, digits and _")


@dataclass(frozen=True)
class Field:
    """A column of an exported table in BigQuery.

    Args:
        name: The column's name. It takes its value from the source column of the same name.
        type: STRING, INT64, FLOAT64, NUMERIC, BIGNUMERIC, BOOL, TIMESTAMP, DATE or JSON.
        mode: NULLABLE, REQUIRED or REPEATED.
        default: A BigQuery expression that fills the column when a row has no value.
    """

    name: str
    type: str = "STRING"
    mode: str = "NULLABLE"
    default: str | None = None

    def __post_init__(self) -> None:
        _check_name(self.name)
        for value, known in ((self.type, TYPES), (self.mode, MODES)):
            if value not in known:
                raise BadDeclaration(f"field {self.name}: {value!r} is not one of {', '.join(known)}")


CHANGE_FIELDS = (
    Field("change_operation", "STRING", "REQUIRED"),
    Field("change_stamp", "INT64", "REQUIRED"),
    Field("changed_at", "TIMESTAMP", "REQUIRED"),
)


@dataclass(frozen=True, eq=False)
class Export:
    """Copies the rows of a PostgreSQL table to BigQuery. For a projector's table, use `Export.of`.

    Args:
        source: The PostgreSQL table, as `table` or `schema.table`.
        table: The BigQuery table.
        fields: The BigQuery table's columns, as a list of `Field`.
        key: The source's primary key. With a key, the BigQuery table is a change log with a `_latest` view. Without
            one, it has exactly `fields`: an update appends a row, and a delete sends nothing.
        partition_by: A TIMESTAMP or DATE field. The default for a change log is `changed_at`.
        cluster_by: Up to four fields.
        payload: A function that takes the row as JSON values, without its personal columns, and returns the fields that
            are renamed or computed. It runs when the row is sent.
        omits_personal: Leave out any field that is a personal column. By default such a field is refused at load.
    """

    source: str
    table: str
    fields: Sequence[Field]
    _: KW_ONLY
    key: Sequence[str] = ()
    partition_by: str | None = None
    cluster_by: Sequence[str] = ()
    payload: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None
    omits_personal: bool = False

    def __post_init__(self) -> None:
        _check_name(self.table)
        if not _SOURCE.fullmatch(self.source):
            raise BadDeclaration(f"{self.source!r} cannot be a source; write table or schema.table, in lower case")
        if not self.fields or not all(isinstance(field, Field) for field in self.fields):
            raise BadDeclaration(f"export {self.table}: fields must be a list of Field")
        if len({field.name.lower() for field in self.schema}) < len(self.schema):
            raise BadDeclaration(f"export {self.table}: two fields have the same name, or one is a change log's column")
        self._check_layout({field.name: field for field in self.schema if field.mode != "REPEATED"})

    def _check_layout(self, single: Mapping[str, Field]) -> None:
        for option, names in (("key", self.key), ("cluster_by", self.cluster_by)):
            if isinstance(names, str) or any(n not in single or single[n].type in ("JSON", "FLOAT64") for n in names):
                raise BadDeclaration(f"export {self.table}: {option} must list fields, none repeated, JSON or FLOAT64")
        if len(self.cluster_by) > MAX_CLUSTER_COLUMNS:
            raise BadDeclaration(f"export {self.table}: BigQuery clusters by {MAX_CLUSTER_COLUMNS} fields at most")
        if (name := self.partition) and (name not in single or single[name].type not in ("TIMESTAMP", "DATE")):
            raise BadDeclaration(f"export {self.table}: partition_by must name a TIMESTAMP or DATE field")
        if self.key and any(field.mode == "REQUIRED" and field.name not in self.key for field in self.fields):
            raise BadDeclaration(f"export {self.table}: a delete carries only the key, so nothing else can be REQUIRED")

    @classmethod
    def of(cls, row: type[Row] | Rollup, table: str, *, omit: Collection[str] = ()) -> Self:
        """Export the rows of `row`, a row class or a rollup, as a change log in the BigQuery table `table`.

        Personal columns, and the columns named in `omit`, are left out. A `Decimal` becomes BIGNUMERIC, a `timedelta`
        its seconds as NUMERIC, a `UUID` a STRING, and a struct JSON.
        """
        source = row.table if isinstance(row, Rollup) else table_of(row)
        if unknown := set(omit).difference(source.row.__struct_fields__):
            raise BadDeclaration(f"export {table}: {source.row.__name__} has no {min(unknown)} to omit")
        fields = [_field_of(column, source.key) for column in source.columns if column.name not in omit]
        cluster_by = source.key[:MAX_CLUSTER_COLUMNS]
        return cls(source.name, table, fields, key=source.key, cluster_by=cluster_by, omits_personal=True)

    def source_among(self, tables: Iterable[Table]) -> Table | None:
        return next((one for one in tables if one.name == self.source.rpartition(".")[2]), None)

    def without_personal(self, tables: Iterable[Table]) -> Self:
        """The export without its personal fields. Call it last, since a later fold can make a column personal."""
        if not (source := self.source_among(tables)):
            return self
        if keys := source.personal.intersection(source.key):
            raise BadDeclaration(
                f"export {self.table}: {source.name} cannot be exported, because {min(keys)} in its key is personal; "
                "remove the export, and drop its table in BigQuery if it has one"
            )
        if not (named := source.personal.intersection(field.name for field in self.fields)):
            return self
        if not self.omits_personal:
            raise BadDeclaration(
                f"export {self.table}: {source.name}.{min(named)} is personal, or is made from a personal field; "
                "remove it from the export's fields"
            )
        return replace(self, fields=[field for field in self.fields if field.name not in named])

    @cached_property
    def schema(self) -> tuple[Field, ...]:
        return (*self.fields, *(CHANGE_FIELDS if self.key else ()))

    @property
    def partition(self) -> str | None:
        return self.partition_by or ("changed_at" if self.key else None)

    @property
    def view(self) -> str | None:
        return f"{self.table}_latest" if self.key else None

    def view_query(self, dataset: str) -> str:
        """The `_latest` view. It filters deletes after the ranking, or a deleted row's last state would return."""
        key = ", ".join(f"`{name}`" for name in self.key)
        return (
            "SELECT * EXCEPT (change_rank) FROM (\n"
            f"  SELECT *, ROW_NUMBER() OVER (PARTITION BY {key} ORDER BY change_stamp DESC) AS change_rank\n"
            f"  FROM `{dataset}.{self.table}`\n"
            ") WHERE change_rank = 1 AND change_operation != 'DELETE'"
        )


def _field_of(column: Column, key: Collection[str]) -> Field:
    single = column.sql_type.removesuffix("[]")
    mode = "REQUIRED" if column.name in key else "NULLABLE" if single == column.sql_type else "REPEATED"
    return Field(column.name, _FROM_SQL[single], mode)
