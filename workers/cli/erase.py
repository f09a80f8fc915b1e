"""`projections erase`."""

import click

from tasks import erasure
from tasks.names import key_of_user
from workers.cli.connected import checked_service
from workers.cli.output import json_option, print_json


@click.command()
@click.argument("user")
@click.option("--yes", is_flag=True, help="Do not ask first.")
@json_option
def erase(user: str, yes: bool, as_json: bool) -> None:
    """Remove a user's events, rows, dead letters, rejected messages and cache keys, and drop all later ones."""
    service = checked_service()
    key_of_user(user)
    if not yes:
        click.confirm(f"Erase the user {user!a} for good, and drop all their later events?", abort=True, err=True)
    removed = erasure.erase(service, user)
    if as_json:
        print_json(removed)
    else:
        click.echo("erased: " + ", ".join(f"{what.replace('_', ' ')} {count:,}" for what, count in removed.items()))
