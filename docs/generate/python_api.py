"""The Python API, from the signatures and docstrings of the public names."""

import ast
import dataclasses
import inspect
import re
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import models.testing
import projections_pytest
from models.events import envelope, personal
from models.projection.derived import Derived

PAGE = "python-api.md"
OPENING = """\
# The Python API

The documented behaviour of the names on this page stays compatible between releases. Every other name in `models`,
`tasks` and `workers` can change in any release. The [tutorial](../tutorial.md) shows the names in use, and the
[glossary](../glossary.md) defines the terms.
"""


@dataclasses.dataclass(frozen=True)
class Section:
    title: str
    module: str
    names: str = ""  # Each gets a heading, its signature and its options.
    listed: str = ""  # Each gets a row of a table.
    note: str = ""


_FIXTURE_METHODS = " ".join(f"Projections.{name}" for name in vars(projections_pytest.Projections) if name[0] != "_")
SECTIONS = [
    Section("Projectors", "models", "Projector RetryPolicy"),
    Section(
        "Folds",
        "models",
        "Projector.on Delete Refused Calendar Calendar.study_day Calendar.study_week Calendar.wall_clock "
        "Calendar.start_of",
    ),
    Section("Rows", "models", "Row"),
    Section("Event types", "models", "Event Event.check Event.stamp Event.time_stamp reader"),
    Section(
        "Field types",
        "models",
        "named_numbers known_names",
        listed="Id Count RoundedCount Amount Int64 Money Instant DueTime AnyText",
        note="[Events](events.md) lists the forms in which a value can be sent.",
    ),
    Section("Live projectors", "models", "Live Live.on Summary"),
    Section("Rollups and derived tables", "models", "Rollup derived"),
    Section(
        "Reactions", "models", "Notify Message Webhook Topic CeleryTask Setting Delivery RetryAfter Mirror RowChange"
    ),
    Section("Groups and personal fields", "models", "Group Shared Personal", listed="NotPersonal"),
    Section("BigQuery exports", "models", "Export Export.of Field"),
    Section("The BigQuery queue", "tasks.bigquery", "enqueue"),
    Section(
        "Built-in events",
        "models",
        listed="LearningSessionStarted LearningSessionCompleted ItemStudied ItemRecalled ReviewScheduled "
        "VocabularyItemCreated Voided Amended Merged",
        note="[Events](events.md) and [Corrections](../how-to/corrections.md) list their fields.",
    ),
    Section(
        "Built-in rows",
        "models",
        listed="ItemProgress DailyStats UserStreak UserTotals UserSessionTotals LearningSession ItemMapping",
        note="Rollups, derived tables and reactions can be built on these. Each has the [columns](read-models.md) of "
        "its table or view that depend on neither today's date nor another table. Their other fields are internal.",
    ),
    Section(
        "Test helpers",
        "models.testing",
        "event given Projected.expect Projected.rows check_any_order totals messages updates read",
        note=inspect.cleandoc(models.testing.__doc__ or ""),
    ),
    Section(
        "The pytest fixture",
        "projections_pytest",
        f"projections projections_database_url Projections {_FIXTURE_METHODS} Sent ServiceError",
        note="pytest finds the two fixtures without an import. See [Testing](../how-to/testing.md).",
    ),
]
_NEVER_CALLED = {"projections", "projections_database_url", "Projections", "Row", "Event"}
_OPTIONS_HEADING = re.compile(r"^(?:Args|Attributes):\n", re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class Entry:
    name: str
    signature: inspect.Signature | None
    text: str
    options: dict[str, str]


def entry(module: str, name: str) -> Entry:
    """A class also has the options that its base classes describe."""
    if name in _assignment_docstrings():
        return Entry(name, None, _assignment_docstrings()[name], {})
    thing = resolve_name(f"{module}:{name}")
    options: dict[str, str] = {}
    for one in reversed(thing.__mro__) if isinstance(thing, type) else [thing]:
        options |= _parsed(one)[1]
    return Entry(name, _signature(name, thing), _parsed(thing)[0], options)


@cache
def _assignment_docstrings() -> dict[str, str]:
    """Python keeps no docstring for a type alias, so these are read from the source."""
    trees = [ast.parse(Path(inspect.getfile(module)).read_text()) for module in (envelope, personal)]
    found = {}
    for statements in (pair for tree in trees for pair in pairwise(tree.body)):
        match statements:
            case ast.Assign(targets=[ast.Name(id=name)]), ast.Expr(value=ast.Constant(value=str(text))):
                found[name] = inspect.cleandoc(text)
    return found


def _parsed(thing: Any) -> tuple[str, dict[str, str]]:
    """A docstring's text, and the descriptions under its `Args:` or `Attributes:`."""
    text, *rest = _OPTIONS_HEADING.split(inspect.cleandoc(thing.__doc__ or ""))
    options = re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", "".join(rest), re.MULTILINE)
    return text.strip(), dict(options)


def _signature(name: str, thing: Any) -> inspect.Signature | None:
    """Without annotations and `self`, and with the value that each `default_factory` gives."""
    if name in _NEVER_CALLED:
        return None
    thing = Derived if name == "derived" else thing
    try:
        parameters = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):  # A property, or an exception that only has a text.
        return None
    fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
    made = {one.name: one.default_factory() for one in fields if callable(one.default_factory)}
    plain = (one.replace(annotation=one.empty, default=made.get(one.name, one.default)) for one in parameters)
    return inspect.Signature([one for one in plain if one.name != "self"])


def _table(heading: str, rows: dict[str, str]) -> str:
    cells = {name: " ".join(text.split()).replace("|", r"\|") for name, text in rows.items()}
    return "\n".join([f"| {heading} | Description |", "|---|---|", *(f"| `{n}` | {t} |" for n, t in cells.items())])


def _paragraphs(section: Section) -> Iterator[str]:
    yield f"## {section.title}"
    yield f"From `{section.module}`. {section.note}".strip()
    if section.listed:
        yield _table("Name", {name: entry(section.module, name).text for name in section.listed.split()})
    for name in section.names.split():
        found = entry(section.module, name)
        yield f"### `{name}`"
        if found.signature is not None:
            yield f"`{name.rpartition('.')[2]}{found.signature}`"
        yield found.text
        if found.options:
            yield _table("Name", found.options)


def render() -> str:
    return OPENING + "".join(f"\n{paragraph}\n" for section in SECTIONS for paragraph in _paragraphs(section))
