"""`projections openapi`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from tasks.runtime.service import Service
from workers.cli.connected import checked_service
from workers.cli.output import print_json
from workers.http.app import generic_schema
from workers.http.tokens import Access, read_groups
from workers.http.typed_schema import typed_schema
from workers.local.stack.commands import commands
from workers.local.stack.interrupts import interrupt_on_signals
from workers.local.stack.stack import Stack
from workers.settings import Settings, load_settings


@click.command()
@click.option("--for-users", is_flag=True, help="Only the tables and event types that a user's token may use.")
@click.option(
    "--group",
    "groups",
    multiple=True,
    metavar="NAME:ID",
    help="Only what a token for this group may read, such as class:any. May be repeated.",
)
def openapi(for_users: bool, groups: tuple[str, ...]) -> None:
    """Print the API's OpenAPI schema, with the tables and event types of PROJECTOR_MODULES, for client generators.

    It needs no HTTP server. Only PostgreSQL knows a view's columns, so without DATABASE_URL the command starts a
    temporary PostgreSQL.
    """
    with _service(load_settings()) as service:
        claims = read_groups(service.registry.groups, groups) if groups else None
        access = Access("command", user_id="any" if for_users else None, groups=claims)
        print_json(typed_schema(generic_schema(), service, access))


@contextmanager
def _service(settings: Settings) -> Iterator[Service]:
    if settings.database_url:
        yield checked_service()
        return
    interrupt_on_signals()
    with TemporaryDirectory(prefix="projections-openapi-") as folder:
        own = {"projections_data_dir": Path(folder), "redis_url": None, "celery_broker_url": None}
        with Stack(settings.model_copy(update=own), without=commands(settings)) as stack:
            yield stack.service
