"""`projections migrate`."""

import click

from tasks import migrations
from workers import bootstrap


@click.command()
@click.option("--adopt-calendar", is_flag=True, help="Accept new STUDY_TIMEZONE and DAY_STARTS_AT, and rebuild.")
def migrate(adopt_calendar: bool) -> None:
    """Bring the database up to date, and create the tables of PROJECTOR_MODULES. The last release goes on working."""
    migrations.migrate(bootstrap.service(), adopt_calendar=adopt_calendar)
    click.echo("the database is up to date")
