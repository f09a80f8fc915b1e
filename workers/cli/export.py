"""`projections export`."""

from pathlib import Path

import click

from models.plurals import counted
from tasks.db.arguments import key_of_user
from tasks.db.errors import NotFound, Problem
from tasks.operations import exporting, group_export, membership
from tasks.queries import groups
from workers.cli.connected import checked_service
from workers.cli.output import print_json, print_result, printable


@click.command()
@click.argument("user", required=False)
@click.option("--group", metavar="NAME:ID", help="Export every member of this group, such as school:s2.")
@click.option(
    "--to",
    "folder",
    type=click.Path(path_type=Path, resolve_path=True),
    metavar="FOLDER",
    help="With --group, write a file for each person into this new folder. A second run completes one that was killed.",
)
@click.option("--yes", is_flag=True, help="With --group, do not ask first.")
@click.option("--json", "as_json", is_flag=True, help="An export is JSON in any case.")
def export(user: str | None, group: str | None, folder: Path | None, yes: bool, as_json: bool) -> None:
    """Write one JSON document with a person's events, rows, dead letters and rejected messages, or with a group's."""
    if user is not None and group is None and folder is None:
        return print_json(exporting.of_person(checked_service(), key_of_user(user)))
    if user is not None or group is None:
        raise click.UsageError("give either a USER or --group; --to is for a group")
    if folder and folder.exists():
        raise Problem(f"{folder} exists, as it does once an export is complete; name a new folder")
    group = str(groups.claim_of(service := checked_service(), group))
    if not (people := membership.current(service, group)):
        raise NotFound(f"{group} has no members")
    click.echo(printable(f"{group} has {counted(len(people), 'member')}"), err=True)
    if not yes:
        click.confirm("Export all that is held on them?", abort=True, err=True)
    if folder is None:
        for piece in group_export.document(service, group, people):
            click.echo(piece, nl=False)
        return None
    resumed = group_export.to_folder(service, group, people, folder)
    text = f"exported {counted(len(people), 'member')} to {folder}" + f", {resumed:,} in an earlier run" * bool(resumed)
    return print_result({"people": len(people), "resumed": resumed, "folder": str(folder)}, text, as_json)
