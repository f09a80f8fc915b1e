"""Formulas over a row's columns. They are written as Python expressions, and give the same value in Python and in SQL.

A comparison with NULL is false, except that NULL equals None. Arithmetic on NULL gives NULL.
"""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from hashlib import sha256
from itertools import pairwise
from typing import Any

import msgspec

from models.errors import BadDeclaration
from models.projection.columns import PYTHON_TYPES, SQL_TYPES, plain
from models.projection.intervals import interval_text
from models.projection.row import Row, Table

_Operators = dict[type[ast.AST], tuple[str, Callable[[Any, Any], Any]]]
_ARITHMETIC: _Operators = {ast.Add: ("+", operator.add), ast.Sub: ("-", operator.sub), ast.Mult: ("*", operator.mul)}
EXACT = Context(MAX_PREC, Emin=MIN_EMIN, Emax=MAX_EMAX)  # Python's own context rounds to 28 digits.
_DECIMAL_ARITHMETIC = {"+": EXACT.add, "-": EXACT.subtract, "*": EXACT.multiply}
_ORDERINGS: _Operators = {
    ast.Lt: ("<", operator.lt),
    ast.LtE: ("<=", operator.le),
    ast.Gt: (">", operator.gt),
    ast.GtE: (">=", operator.ge),
}
_NUMBERS = {"bigint", "double precision"}
_EXACT_NUMBERS = {"bigint", "numeric"}
_TIMES = {"date", "timestamptz", "interval"}
_ALLOWED = "use columns, numbers, text in quotes, None, + - * //, comparisons, `in (...)`, `and`, `or` and `not`"


@dataclass(frozen=True)
class Formula:
    sql_type: str | None  # None for the literal None.
    sql: str
    of: Callable[[Row], Any]
    declared: Any = None  # The enum or `Literal` of a column. `of` gives its plain value.


def formula(table: Table, text: str) -> Formula:
    if not isinstance(text, str):
        raise BadDeclaration(f'write it as text, such as "total_reviews > 0", not as a {type(text).__name__}')
    try:
        return _compiled(table, ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError):
        raise BadDeclaration(f"{text!r} is not a Python expression; {_ALLOWED}") from None


def condition(part: Formula) -> Formula:
    if part.sql_type != "boolean":
        raise BadDeclaration("a condition must be true or false; compare the value, as in `total_reviews > 0`")
    return Formula("boolean", f"({part.sql} IS TRUE)", lambda row: part.of(row) is True)


def both(one: Formula, other: Formula) -> Formula:
    return _joined([one, other], every=True)


def exact_number(part: Formula) -> Formula:
    """Require a whole number or a decimal. A condition becomes 1 where it holds, and otherwise 0."""
    if part.sql_type == "boolean":
        return Formula("bigint", f"({part.sql} IS TRUE)::int::bigint", lambda row: int(part.of(row) is True))
    if part.sql_type not in _EXACT_NUMBERS:
        raise BadDeclaration(
            f"only whole numbers and Decimals can be summed or computed with, not {part.sql_type}: "
            "a sum of floats depends on order"
        )
    return part


def orderable(part: Formula) -> Formula:
    """Require a type that has a minimum and a maximum. Equal values are normalised, so their order has no effect."""
    if part.sql_type == "boolean":
        return exact_number(part)
    if part.sql_type not in {*_NUMBERS, *_EXACT_NUMBERS, *_TIMES, "text"}:
        raise BadDeclaration(f"only numbers, dates, times and text have a minimum and a maximum, not {part.sql_type}")
    return trimmed(part)


def trimmed(part: Formula) -> Formula:
    """Normalise a number: remove a decimal's trailing zeros, and the sign of a float's -0.0."""
    if part.sql_type == "double precision":
        return Formula(part.sql_type, f"({part.sql} + 0)", _unless_null(operator.add, part, _literal(0.0), None))
    if part.sql_type != "numeric":
        return part
    return Formula("numeric", f"trim_scale({part.sql})", lambda row: trim_scale(part.of(row)))


def trim_scale(value: Any) -> Any:
    """PostgreSQL's `trim_scale`. Adding zero removes an exponent, as in 1E+2, and the sign of -0."""
    return EXACT.add(EXACT.normalize(value), 0) if isinstance(value, Decimal) else value


def shortened(part: Formula, most_bytes: int) -> Formula:
    """Replace text over `most_bytes` with its beginning, `...` and its SHA-256, so distinct values stay distinct."""
    kept = (most_bytes - 67) // 4  # Characters.

    def of(row: Row) -> str | None:
        text: str | None = part.of(row)
        if text is None or len(data := text.encode()) <= most_bytes:
            return text
        return f"{text[:kept]}...{sha256(data).hexdigest()}"

    short = f"left({part.sql}, {kept}) || '...' || encode(sha256(convert_to({part.sql}, 'UTF8')), 'hex')"
    return Formula("text", f"(CASE WHEN octet_length({part.sql}) > {most_bytes} THEN {short} ELSE {part.sql} END)", of)


def _compiled(table: Table, node: ast.expr) -> Formula:
    match node:
        case ast.Name(id=name):
            return _column(table, name)
        case ast.Constant(value=value):
            return _literal(value)
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return _literal(-number)
        case ast.UnaryOp(op=ast.Not()):
            return _negated(condition(_compiled(table, node.operand)))
        case ast.BoolOp():
            return _joined(
                [condition(_compiled(table, one)) for one in node.values], every=isinstance(node.op, ast.And)
            )
        case ast.BinOp(op=ast.FloorDiv(), right=ast.Constant(value=int() as divisor)) if divisor > 0:
            if (left := _operand(table, node.left)).sql_type == "numeric":
                raise BadDeclaration(f"`{ast.unparse(node)}` cannot be used; // takes whole numbers")
            sql = f"(({left.sql} - ({left.sql} % {divisor:d} + {divisor:d}) % {divisor:d}) / {divisor:d})"
            return Formula("bigint", sql, _unless_null(operator.floordiv, left, _literal(divisor), None))
        case ast.BinOp() if type(node.op) in _ARITHMETIC:
            left, right = _operand(table, node.left), _operand(table, node.right)
            sql_type, (sign, function) = "bigint", _ARITHMETIC[type(node.op)]
            if "numeric" in (left.sql_type, right.sql_type):
                sql_type, function = "numeric", _DECIMAL_ARITHMETIC[sign]
            return Formula(sql_type, f"({left.sql} {sign} {right.sql})", _unless_null(function, left, right, None))
        case ast.Compare():
            steps = zip(node.ops, pairwise([node.left, *node.comparators]), strict=True)
            return _joined([_comparison(table, op, *sides) for op, sides in steps], every=True)
    raise BadDeclaration(f"`{ast.unparse(node)}` cannot be used; {_ALLOWED}")


def _operand(table: Table, node: ast.expr) -> Formula:
    return exact_number(_as_decimal(node, _compiled(table, node)))


def _as_decimal(node: ast.expr, part: Formula) -> Formula:
    """A number that is written with a point, such as 0.1, is exact in arithmetic and beside a Decimal."""
    is_literal = isinstance(node, ast.Constant | ast.UnaryOp) and part.sql_type == "double precision"
    return _literal(Decimal(ast.unparse(node))) if is_literal else part


def _literal_typed_like(other: Formula, node: ast.expr, part: Formula) -> Formula:
    """Read a literal as the type of `other`: quoted text as a UUID or an interval, or a value of its enum."""
    if not isinstance(node, ast.Constant) or (value := node.value) is None:
        return part
    try:
        if other.declared and other.sql_type == part.sql_type:
            msgspec.convert(value, other.declared)
        elif other.sql_type in ("uuid", "interval") and isinstance(value, str):
            meant = msgspec.convert(value, PYTHON_TYPES[other.sql_type])
            text = interval_text(meant) if other.sql_type == "interval" else str(meant)
            return Formula(other.sql_type, f"{quoted(text)}::{other.sql_type}", lambda _: meant)
    except msgspec.ValidationError as error:
        raise BadDeclaration(f"{value!r} is not a value of {other.sql}: {error}") from None
    return part


def _column(table: Table, name: str) -> Formula:
    for column in table.columns:
        if column.name == name:
            of = (lambda row: plain(getattr(row, name))) if column.declared else operator.attrgetter(name)
            return Formula(column.sql_type, f'"{name}"', of, column.declared)
    if isinstance(named := getattr(table.row, "formulas", None), Mapping) and name in named:
        return formula(table, named[name])
    raise BadDeclaration(f"{table.row.__name__} has no column {name}; it has {', '.join(table.row.__struct_fields__)}")


def _literal(value: Any) -> Formula:
    if value is None:
        return Formula(None, "NULL", lambda _: None)
    if type(value) not in SQL_TYPES or "\0" in str(value) or (type(value) is float and not math.isfinite(value)):
        raise BadDeclaration(f"{value!r} cannot be used; {_ALLOWED}")
    return Formula(SQL_TYPES[type(value)], f"{quoted(str(value))}::{SQL_TYPES[type(value)]}", lambda _: value)


def quoted(text: str) -> str:
    escaped = text.replace("\\", "\\\\").replace("'", "''")
    return f"E'{escaped}'"


def _comparison(table: Table, op: ast.cmpop, one: ast.expr, other: ast.expr) -> Formula:
    if isinstance(op, ast.In | ast.NotIn):
        if not (isinstance(other, ast.Tuple | ast.List | ast.Set) and other.elts):
            raise BadDeclaration(f"`in` needs a list of values, not `{ast.unparse(other)}`")
        among = _joined([_comparison(table, ast.Eq(), one, value) for value in other.elts], every=False)
        return among if isinstance(op, ast.In) else _negated(among)
    left, right = _compiled(table, one), _compiled(table, other)
    if "numeric" in (left.sql_type, right.sql_type):
        left, right = _as_decimal(one, left), _as_decimal(other, right)
    left, right = _literal_typed_like(right, one, left), _literal_typed_like(left, other, right)
    types = {left.sql_type, right.sql_type}
    are_numbers = types <= _NUMBERS or types <= _EXACT_NUMBERS
    if type(op) in _ORDERINGS and (are_numbers or (len(types) == 1 and types <= _TIMES)):
        sign, function = _ORDERINGS[type(op)]
        return Formula(
            "boolean", f"(({left.sql} {sign} {right.sql}) IS TRUE)", _unless_null(function, left, right, False)
        )
    if type(op) in _ORDERINGS or not (are_numbers or len(types - {None}) == 1):
        raise BadDeclaration(f"`{ast.unparse(one)}` and `{ast.unparse(other)}` cannot be compared in this way")
    same = Formula(
        "boolean", f"({left.sql} IS NOT DISTINCT FROM {right.sql})", lambda row: left.of(row) == right.of(row)
    )
    return same if isinstance(op, ast.Eq | ast.Is) else _negated(same)


def _unless_null(
    function: Callable[[Any, Any], Any], left: Formula, right: Formula, instead: Any
) -> Callable[[Row], Any]:
    return lambda row: instead if None in (sides := (left.of(row), right.of(row))) else function(*sides)


def _negated(part: Formula) -> Formula:
    return Formula("boolean", f"(NOT {part.sql})", lambda row: not part.of(row))


def _joined(parts: list[Formula], *, every: bool) -> Formula:
    sql = (" AND " if every else " OR ").join(part.sql for part in parts)
    return Formula("boolean", f"({sql})", lambda row: (all if every else any)(part.of(row) for part in parts))
