"""`projections token` and `actions`."""

import json
import re
from typing import Any, get_args

import click

from tasks.audit import actions as record
from workers import bootstrap
from workers.cli.connected import checked_service
from workers.cli.output import json_option, limit_option, print_records
from workers.http import tokens
from workers.settings import load_settings

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


@click.command()
@click.option("--scope", "scopes", multiple=True, required=True, metavar="SCOPE", help="read, write, operate or erase.")
@click.option("--user", "user_id", metavar="USER", help="Limit the scopes read, write and erase to this user.")
@click.option("--group", "groups", multiple=True, metavar="NAME:ID", help="Let the token read this group's rows.")
@click.option("--name", metavar="NAME", help="The holder's name, which `projections actions` shows.")
@click.option(
    "--expires",
    default="1h",
    show_default=True,
    metavar="TIME",
    help="The token's lifetime, such as 90s, 15m, 1h or 30d.",
)
def token(
    scopes: tuple[str, ...], user_id: str | None, groups: tuple[str, ...], name: str | None, expires: str
) -> None:
    """Print a token for the HTTP API, signed with the first of TOKEN_SECRETS.

    The options --scope and --group may be repeated.
    """
    if not (lifetime := re.fullmatch(r"([1-9][0-9]{0,8})([smhd]?)", expires.strip().lower())):
        raise click.BadParameter("write a number and s, m, h or d, such as 1h", param_hint="--expires")
    seconds = int(lifetime[1]) * _UNITS[lifetime[2] or "s"]
    settings, wanted = load_settings(), re.split(r"[\s,]+", " ".join(scopes).strip())
    claims = tokens.read_groups(bootstrap.registry_of(settings).groups, groups) if groups else None
    click.echo(tokens.mint(settings, wanted, seconds, user_id, name, claims))


@click.command()
@click.option("--user", "user_id", metavar="USER", help="Only actions that concern this user.")
@click.option("--action", metavar="NAME", help="Only this kind of action, such as void, merge or 'bq flush'.")
@click.option("--outcome", type=click.Choice(get_args(record.State)), help="Only actions with this outcome.")
@click.option("--text", metavar="TEXT", help="Only actions whose actor or details contain this text.")
@limit_option
@json_option
def actions(limit: int, as_json: bool, **search: Any) -> None:
    """List operators' changes and every export, the latest first, whether made by a route, a command or a task."""
    found = record.latest(checked_service(), record.Search(**search), limit + 1)
    columns = "at", "who", "via", "action", "subject", "outcome", "counts", "cause", "details"
    print_records(found if as_json else list(map(_brief, found)), "actions", as_json, columns, limit)


def _brief(action: record.Action) -> dict[str, Any]:
    counts = [f"{name} {count:,}" for name, count in action["counts"].items()]
    details = json.dumps(action["details"], ensure_ascii=False)
    return {**action, "counts": counts, "details": details}
