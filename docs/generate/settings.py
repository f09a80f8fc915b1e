"""reference/settings.md, from the docstring under each setting. A comment above a group of settings is its heading."""

import ast
import inspect
from collections.abc import Iterator, Mapping
from itertools import groupby, zip_longest
from operator import attrgetter
from textwrap import dedent
from typing import Any, NamedTuple

from tasks.bigquery.settings import SyncFields, SyncSettings
from tasks.db.timing import DatabaseTiming
from tasks.pubsub.settings import PubSubSettings
from tasks.runtime.settings import EngineSettings
from tasks.runtime.timing import Timing
from workers.settings import Settings

PAGE = "settings.md"
_OPENING = """# Settings

Settings are environment variables, and every process of a deployment should get the same values. An empty variable
counts as unset. While a [local stack](../how-to/local-stack.md) runs, unset variables are read from its `env` file. An
invalid value stops the process with the variable's name and the cause.
"""
_TIMING = """## Timing

These deadlines and intervals are in seconds, up to a day. The other pages quote the defaults. A process refuses to
start if a name does not exist, or if two values contradict each other, such as a heartbeat that expires before the next
is sent.
"""
_BOUNDS = {"ge": "at least", "gt": "over", "le": "at most"}


class Declared(NamedTuple):
    heading: str
    variable: str
    meaning: str


def declared(*classes: type, prefix: str = "") -> Iterator[Declared]:
    """The classes' own fields, in order. A field that holds a group of settings is left out."""
    heading = ""
    for cls in classes:
        source = dedent(inspect.getsource(cls))
        body, lines = ast.parse(source).body[0].body, source.splitlines()
        for node, following in zip_longest(body, body[1:]):
            if not isinstance(node, ast.AnnAssign) or (name := ast.unparse(node.target)) == "database":
                continue
            if (above := lines[node.lineno - 2].strip()).startswith("# "):
                heading = above.removeprefix("# ")
            match following:
                case ast.Expr(ast.Constant(str(meaning))):
                    yield Declared(heading, prefix + name.upper(), " ".join(meaning.split()))
                case _:
                    raise ValueError(f"{cls.__name__}.{name} needs a docstring on the line below it")


def render() -> str:
    fields = {name.upper(): field for name, field in Settings.model_fields.items()}
    general = [
        one._replace(meaning=one.meaning + _range(fields[one.variable].metadata))
        for one in declared(EngineSettings, Settings, PubSubSettings, SyncFields, SyncSettings)
    ]
    timing = [*declared(DatabaseTiming, prefix="TIMING__DATABASE__"), *declared(Timing, prefix="TIMING__")]
    defaults = {name: field.default for name, field in fields.items()} | Timing().by_variable()
    return "\n".join([_OPENING, *_tables("##", general, defaults), _TIMING, *_tables("###", timing, defaults)])


def _tables(level: str, settings: list[Declared], defaults: Mapping[str, Any]) -> Iterator[str]:
    for heading, group in groupby(settings, attrgetter("heading")):
        rows = "".join(f"| `{one.variable}` | {_shown(defaults[one.variable])} | {one.meaning} |\n" for one in group)
        yield f"{level} {heading}\n\n| Variable | Default | Meaning |\n|---|---|---|\n{rows}"


def _shown(default: object) -> str:
    match default:
        case None | ():
            return "unset"
        case bool():
            return f"`{str(default).lower()}`"
        case tuple():
            return f"`{','.join(default)}`"
    return f"`{default}`"


def _range(constraints: list[Any]) -> str:
    bounds = [
        f"{words} {getattr(one, name):,}"
        for name, words in _BOUNDS.items()
        for one in constraints
        if hasattr(one, name)
    ]
    return f" It must be {' and '.join(bounds)}." if bounds else ""
