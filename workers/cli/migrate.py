"""`projections migrate`."""

import click
from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

from tasks.audit import actions
from tasks.db.errors import Outage
from tasks.db.schema_changes import DEADLINE_SECONDS
from tasks.deploy.migrate import migrate as migrate_database
from workers import bootstrap


@click.command()
@click.option(
    "--adopt-calendar", is_flag=True, help="Accept a new STUDY_TIMEZONE or DAY_STARTS_AT, and start the rebuilds."
)
@click.option(
    "--lock-wait",
    type=click.IntRange(0, 86_400),
    default=DEADLINE_SECONDS,
    show_default=True,
    metavar="S",
    help="Keep trying for S seconds while other sessions use a table that must change.",
)
@click.option(
    "--connect-wait",
    type=click.IntRange(0, 86_400),
    default=0,
    metavar="S",
    help="Keep trying for S seconds to make the first connection.",
)
def migrate(adopt_calendar: bool, lock_wait: int, connect_wait: int) -> None:
    """Bring the database up to date, and create or change the tables of PROJECTOR_MODULES.

    Run it once for each release, before the new processes start. The previous release keeps working meanwhile.
    """
    service = bootstrap.service()
    retrying = Retrying(
        retry=retry_if_exception_type(Outage), stop=stop_after_delay(connect_wait), wait=wait_fixed(0.5), reraise=True
    )
    retrying(service.database.run, "SELECT")
    migrate_database(service, adopt_calendar=adopt_calendar, lock_wait=lock_wait)
    # The action is recorded afterwards, because the migration may be what creates the table of actions.
    with actions.recording(service, "migrate", adopt_calendar=adopt_calendar):
        click.echo("the database is up to date")
