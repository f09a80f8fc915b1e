"""`projections up`."""

import logging
import shlex
import signal
import sys
from contextlib import suppress

import click

from workers.cli.output import print_fields
from workers.local.reload.stack import ReloadingStack
from workers.local.stack.interrupts import interrupt_on_signals
from workers.local.stack.stack import Stack
from workers.logs import configure_logging
from workers.settings import load_settings

log = logging.getLogger(__name__)


@click.command()
@click.option(
    "--reload", is_flag=True, help="Apply each edit of your modules or .env, and rebuild the tables that it affects."
)
@click.option("--disposable-database", is_flag=True, help="Let --reload drop and rebuild read models in DATABASE_URL.")
def up(reload: bool, disposable_database: bool) -> None:
    """Run PostgreSQL, Redis, the workers, beat, the console and Flower, and the bridge if Pub/Sub is configured.

    It migrates the database, stays in the foreground and restarts any process that dies. Ctrl-C stops them all. The
    data is kept in PROJECTIONS_DATA_DIR, where other commands find the stack. If DATABASE_URL or REDIS_URL is set, that
    server is used instead of a local server.
    """
    settings = load_settings(local_stack=False)
    configure_logging(settings)
    log.setLevel(logging.INFO)  # Print the addresses at any LOG_LEVEL.
    interrupt_on_signals()
    stack = ReloadingStack(settings, disposable_database) if reload else Stack(settings, quiet=False)

    def announce() -> None:
        _announce(stack, addresses(stack, own_token=settings.api_token is None))

    with suppress(KeyboardInterrupt), stack:
        with suppress(KeyboardInterrupt):
            if isinstance(stack, ReloadingStack):
                stack.follow_edits(announce)
            announce()
            while True:
                signal.pause()
        log.info("Stopping; the data stays in %s", stack.folder)


def addresses(stack: Stack, *, own_token: bool) -> dict[str, str]:
    """The token is shown only if the stack generated it, and only on a terminal."""
    token = stack.settings.api_token
    shown = token.get_secret_value() if token and own_token and sys.stdout.isatty() else None
    return {
        "Dashboard": stack.urls["api"] + (f"/#token={shown}" if shown else ""),
        "Flower": f"{stack.urls['flower']} (user: operator)",
        "Password": shown or f"API_TOKEN in {stack.env_file}",
    }


def _announce(stack: Stack, fields: dict[str, str]) -> None:
    running = f"Ready: {', '.join(sorted(stack.children))}"
    if not sys.stdout.isatty():
        return log.info("%s", "; ".join([running, *(f"{name}: {value}" for name, value in fields.items())]))
    click.secho(f"\n{running}", bold=True, fg="green")
    print_fields(fields | {"Settings": f"set -a; . {shlex.quote(str(stack.env_file))}; set +a"})
    click.echo("\nIn another terminal, try `projections simulate | projections ingest - --wait`. Ctrl-C stops it.\n")
