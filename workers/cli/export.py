"""`projections export`."""

import click

from tasks.db.arguments import key_of_user
from tasks.operations import exporting
from workers.cli.connected import checked_service
from workers.cli.output import print_json


@click.command()
@click.argument("user")
@click.option("--json", "as_json", is_flag=True, help="The output is JSON in any case.")
def export(user: str, as_json: bool) -> None:
    """Write one JSON document with a person's events, rows, dead letters and rejected messages."""
    print_json(exporting.of_person(checked_service(), key_of_user(user)))
