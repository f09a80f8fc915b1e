"""`projections erase`."""

import click

from tasks.repair import erasure
from tasks.runtime.arguments import named, one_key
from workers.cli.connected import checked_service
from workers.cli.output import json_option, print_result
from workers.cli.selection_options import key_option


@click.command()
@click.argument("user", required=False)
@key_option
@click.option("--yes", is_flag=True, help="Do not ask first.")
@json_option
def erase(user: str | None, ordering_key: str | None, yes: bool, as_json: bool) -> None:
    """Remove a user's events, rows, dead letters, rejected messages and cache keys, and drop their later events."""
    service, key = checked_service(), one_key(user, ordering_key)
    if not yes:
        if unknown := erasure.why_unknown(service.database, key):
            click.echo(f"warning: {unknown}; check the id", err=True)
        click.confirm(f"Erase {named(key)} for good, and drop all their later events?", abort=True, err=True)
    removed = erasure.erase(service, key)
    counts = ", ".join(f"{what.replace('_', ' ')} {count:,}" for what, count in removed.items() if what != "warnings")
    warnings = (f"warning: {warning}" for warning in removed.get("warnings", ()))
    print_result(removed, "\n".join([f"erased: {counts}", *warnings]), as_json)
