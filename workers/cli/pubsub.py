"""`projections bridge`, `publish` and `pubsub`."""

from contextlib import nullcontext
from datetime import UTC, datetime

import click

from models.events.cells import FAULT
from models.events.message import Message
from tasks.audit import actions
from tasks.db.errors import Problem
from tasks.files import label, read_batches
from tasks.pubsub import admin, publishing
from tasks.pubsub.client import PubSub
from workers import bootstrap
from workers.bridge import run_bridge
from workers.cli.added_fields import set_option
from workers.cli.output import print_note, printable
from workers.settings import load_settings


@click.command()
def bridge() -> None:
    """Move messages from the subscriptions in PUBSUB_SUBSCRIPTION into the journal, until SIGTERM or Ctrl-C.

    The exit status is 1 if every subscription is missing or refused from the start.
    """
    run_bridge()


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@set_option
def publish(files: tuple[str, ...], added: dict[str, str]) -> None:
    """Send each FILE of events to PUBSUB_TOPIC. Files are read as by `projections ingest`, which is much faster.

    Invalid lines are sent too, so that the bridge rejects and keeps them. The exit status is 1 if a CSV row is
    malformed.
    """
    published, has_bad_rows = 0, False
    with PubSub(settings := load_settings()) as client:
        topic, parser = client.topic, bootstrap.registry_of(settings).parser
        try:
            for file in files:
                for batch in read_batches(file, settings.batch_size, added=added):
                    publishing.publish(client, parser, batch)
                    published += len(batch)
                    has_bad_rows |= any(FAULT in (message.attributes or ()) for message in batch)
                    for message in filter(_fault, batch):
                        print_note(f"{label(file)}: line {message.line}: {_fault(message)}")
        finally:
            click.echo(f"{published} published to {topic}")
    if has_bad_rows:
        raise click.exceptions.Exit(1)


def _fault(message: Message) -> str | None:
    """Why the bridge is sure to reject the message, whichever readers and event types it has loaded."""
    too_large = len(message.data) > publishing.MAX_DATA_BYTES
    return "too large for Pub/Sub; cut short" if too_large else (message.attributes or {}).get(FAULT)


@click.group()
def pubsub() -> None:
    """Create the topics and subscriptions, or have messages delivered again."""


@pubsub.command()
def setup() -> None:
    """Create the topics and subscriptions that are missing.

    It never changes an existing topic or subscription, but reports where its configuration differs.
    """
    with PubSub(load_settings()) as client:
        for outcome in admin.set_up(client):
            click.echo(printable(outcome))


@pubsub.command()
@click.argument("time")
def seek(time: str) -> None:
    """Have Pub/Sub deliver again everything that was published since TIME, such as 2026-05-04T12:00:00Z.

    After restoring a backup, give a time before the oldest message that the backup lacks. An earlier time is harmless,
    because the journal drops duplicates. A later time loses events, because Pub/Sub counts every older message as
    acked.
    """
    since, settings = _instant(time), load_settings()
    # The command needs no database, so the action is recorded only if DATABASE_URL is set.
    record = actions.recording(bootstrap.service(), "pubsub seek", since=since) if settings.database_url else None
    with record or nullcontext(), PubSub(settings) as client:
        for outcome in admin.seek(client, since):
            click.echo(printable(outcome))


def _instant(text: str) -> datetime:
    try:
        instant = datetime.fromisoformat(text)
        if instant.tzinfo is None:
            raise Problem(f"{text!r} has no UTC offset; write it like 2026-05-04T12:00:00Z or with +09:00")
        return instant.astimezone(UTC)
    except (ValueError, OverflowError):
        raise Problem(f"{text!r} is not a time; write it like 2026-05-04T12:00:00Z") from None
