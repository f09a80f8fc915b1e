"""`projections erase` and `readmit`."""

import click

from tasks.db.arguments import checked_time, named, one_key
from tasks.operations import erasure, readmission
from workers.cli.connected import checked_service
from workers.cli.output import json_option, print_result, printable
from workers.cli.selection_options import key_option


@click.command()
@click.argument("user", required=False)
@key_option
@click.option("--yes", is_flag=True, help="Do not ask first.")
@json_option
def erase(user: str | None, ordering_key: str | None, yes: bool, as_json: bool) -> None:
    """Remove all that is held on a user, and drop their later events.

    It exits with 0 only once the person is gone. Otherwise it says what is pending; the workers go on with that, and
    running this again says whether they are done.
    """
    service, key = checked_service(), one_key(user, ordering_key)
    if not yes:
        if unknown := erasure.why_unknown(service, key):
            click.echo(f"warning: {unknown}; check the id", err=True)
        click.confirm(f"Erase {named(key)} for good, and drop all their later events?", abort=True, err=True)
    result = erasure.erase(service, key)
    counts = ", ".join(f"{what.replace('_', ' ')} {n:,}" for what, n in result.items() if isinstance(n, int))
    pending = [f"pending: {cause}" for cause in result.get("pending", ())]
    lines = [f"not erased yet; removed so far: {counts}" if pending else f"erased: {counts}", *pending]
    lines += (f"warning: {warning}" for warning in result.get("warnings", ()))
    print_result(result, "\n".join(map(printable, lines)), as_json)
    if pending:
        raise SystemExit(1)


@click.command()
@click.argument("user", required=False)
@key_option
@click.option("--since", metavar="TIME", help="The time of an earlier readmission, to repeat it after a restore.")
@json_option
def readmit(user: str | None, ordering_key: str | None, since: str | None, as_json: bool) -> None:
    """Accept an erased user's events that occur from now on. Earlier ones are still dropped."""
    service, key = checked_service(), one_key(user, ordering_key)
    start = None if since is None else checked_time(service.settings.calendar, "--since", since)
    result = readmission.readmit(service, key, start)
    done = "readmitted" if result["changed"] else "readmitted already"
    print_result(result, f"{done}: events that occur from {result['since'].isoformat()} on are accepted", as_json)
