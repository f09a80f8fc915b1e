"""`projections migrate`."""

import click
from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

from tasks.audit import actions
from tasks.db.errors import Outage
from tasks.db.schema_changes import DEADLINE_SECONDS
from tasks.deploy.migrate import migrate as migrate_database
from workers import bootstrap


@click.command()
@click.option("--adopt-calendar", is_flag=True, help="Accept new STUDY_TIMEZONE and DAY_STARTS_AT, and rebuild.")
@click.option(
    "--lock-wait",
    type=click.IntRange(0, 86_400),
    default=DEADLINE_SECONDS,
    show_default=True,
    metavar="S",
    help="How long to keep trying while other sessions use a table that must change.",
)
@click.option(
    "--connect-wait",
    type=click.IntRange(0, 86_400),
    default=0,
    metavar="S",
    help="How long to keep trying for the first connection.",
)
def migrate(adopt_calendar: bool, lock_wait: int, connect_wait: int) -> None:
    """Bring the database up to date, and create the tables of PROJECTOR_MODULES. The last release keeps working."""
    service = bootstrap.service()
    retrying = Retrying(
        retry=retry_if_exception_type(Outage), stop=stop_after_delay(connect_wait), wait=wait_fixed(0.5), reraise=True
    )
    retrying(service.database.run, "SELECT")
    migrate_database(service, adopt_calendar=adopt_calendar, lock_wait=lock_wait)
    with actions.recording(service, "migrate", adopt_calendar=adopt_calendar):  # Afterwards, as it may make the record.
        click.echo("the database is up to date")
