"""The `projections` command, which is also `celery -A workers projections`.

A command's module loads only when the command runs, so that `--help` is instant.
"""

import getpass
import os
import socket
from importlib import import_module
from typing import Any

import click

from tasks.audit import actors
from tasks.db.errors import Problem

# Heading -> command -> (its module in this package, its line in `projections --help`).
COMMANDS = {
    "Run": {
        "demo": ("demo", "Run a simulation on a temporary stack and show the result."),
        "up": ("up", "Run PostgreSQL, Redis and the whole service on this machine."),
        "migrate": ("migrate", "Bring the database up to date."),
        "bridge": ("pubsub", "Move messages from Pub/Sub into the journal."),
        "serve": ("serve", "Serve health, metrics, the API and the console."),
        "token": ("access", "Print a token for the HTTP API."),
        "flower": ("flower", "Watch the workers, queues and tasks in Flower, behind a login."),
        "probed": ("probed", "Run a worker, beat or the bridge with a liveness port, for containers."),
    },
    "Develop": {
        "new": ("new", "Write a small projector and its test into this folder."),
        "plan": ("plan", "Show what deploying this code would do to the tables."),
        "openapi": ("openapi", "Print the API's schema, with your tables and event types."),
    },
    "Send events": {
        "ingest": ("ingest", "Append files of events to the journal."),
        "publish": ("pubsub", "Send a file of events to Pub/Sub."),
        "simulate": ("simulate", "Write simulated learners' events to standard output."),
        "pubsub": ("pubsub", "Create the topics and subscriptions, or redeliver from a time."),
    },
    "Export data": {
        "export": ("export", "Write everything that is held on one person."),
        "bq": ("bq", "Set up, monitor and repair the sync to BigQuery."),
    },
    "Inspect": {
        "status": ("status", "Show the journal's head and each projector's state and lag."),
        "wait": ("status", "Wait until every projector has caught up."),
        "show": ("show", "Show a user's progress, streak and due reviews, now or in the past."),
        "history": ("show", "List a user's events with what each changed."),
        "events": ("events", "List, show, export, correct, redact or reread stored events."),
        "gaps": ("status", "List the events that never arrived."),
        "reactions": ("reactions", "List, inspect, resend or retire reactions."),
        "actions": ("access", "List operators' changes and every export."),
        "verify": ("verify", "Check that the tables match the journal, or repair them."),
    },
    "Repair": {
        "dlq": ("dlq", "List, show, retry or discard dead letters."),
        "rejected": ("rejected", "List, show, retry or dismiss rejected messages."),
        "notices": ("notices", "List or dismiss the notices about suspicious events."),
        "replay": ("dlq", "Refold a user, or the user of an event or dead letter."),
        "pause": ("control", "Pause a projector, a derived table or a reaction."),
        "resume": ("control", "Resume a projector, a derived table or a reaction."),
        "lanes": ("control", "Change a projector's parallelism."),
        "rebuild": ("rebuild", "Refold projectors from the journal while they run."),
        "merge": ("correcting", "Make one user's events count as another's."),
        "unmerge": ("correcting", "Undo the merge of a user."),
        "archive": ("archive", "Compress old events to free disk space."),
        "erase": ("erase", "Permanently remove a user, a group or inactive people."),
        "readmit": ("erase", "Accept an erased user's new events."),
    },
}
_MODULES = {name: module for group in COMMANDS.values() for name, (module, _) in group.items()}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        command: click.Command = getattr(import_module(f"{__name__}.{_MODULES[cmd_name]}"), cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, group in COMMANDS.items():
            with formatter.section(heading):
                formatter.write_dl([(name, purpose) for name, (_, purpose) in group.items()])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with actors.acting(actors.Actor(f"{_user()}@{socket.gethostname()}", "command")):
                return super().invoke(ctx)
        except Problem as problem:
            raise click.ClickException(str(problem)) from None


def _user() -> str:
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"uid {os.getuid()}"


@click.group("projections", cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="progress-projection-service")
def main() -> None:
    """Turn learning events into exact read models."""
