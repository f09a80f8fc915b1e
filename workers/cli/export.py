"""`projections export`."""

from pathlib import Path

import click

from models.quantities import counted
from tasks.db.arguments import key_of_user
from tasks.db.errors import NotFound, Problem
from tasks.operations import group_export, membership, person_export
from tasks.queries import groups
from workers.cli.connected import checked_service
from workers.cli.output import confirm, print_json, print_note, print_result


@click.command()
@click.argument("user", required=False)
@click.option("--group", metavar="NAME:ID", help="Export every member of this group, such as school:s2.")
@click.option(
    "--to",
    "folder",
    type=click.Path(path_type=Path, resolve_path=True),
    metavar="FOLDER",
    help="With --group, write a file for each member into this new folder. A second run completes a killed run.",
)
@click.option("--yes", is_flag=True, help="With --group, do not ask for confirmation.")
@click.option("--json", "as_json", is_flag=True, help="With --to, print the summary as JSON. An export is always JSON.")
def export(user: str | None, group: str | None, folder: Path | None, yes: bool, as_json: bool) -> None:
    """Write all that is held on USER, or on each member of a group, as one JSON document.

    It has the person's events, rows, messages, dead letters, rejected messages and inbox entries, personal fields
    included. `projections actions` lists every export.
    """
    if user is not None and group is None and folder is None:
        return print_json(person_export.of_person(checked_service(), key_of_user(user)))
    if user is not None or group is None:
        raise click.UsageError("give either a USER or --group; --to is for a group")
    if folder and folder.exists():
        raise Problem(f"{folder} exists, as it does once an export is complete; name a new folder")
    group = str(groups.claim_of(service := checked_service(), group))
    if not (people := membership.current(service, group)):
        raise NotFound(f"{group} has no members")
    print_note(f"{group} has {counted(len(people), 'member')}")
    if not yes:
        confirm("Export all that is held on them?")
    if folder is None:
        for piece in group_export.document(service, group, people):
            click.echo(piece, nl=False)
        return None
    resumed = group_export.to_folder(service, group, people, folder)
    earlier = f", {resumed:,} in an earlier run" if resumed else ""
    text = f"exported {counted(len(people), 'member')} to {folder}{earlier}"
    return print_result({"people": len(people), "resumed": resumed, "folder": str(folder)}, text, as_json)
