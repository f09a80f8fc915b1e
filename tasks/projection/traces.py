"""An OpenTelemetry span for the fold of each event that came with a trace context."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import msgspec

from models.events.message import Entry
from tasks.db.database import Transaction
from tasks.journal import lookup
from tasks.runtime import tracing


@contextmanager
def folding(tx: Transaction, projector: str, entries: Sequence[Entry]) -> Iterator[None]:
    """Open the spans. Reactions' triggers read `projections.traces`, to put a message under its key's last span."""
    if not tracing.tracer():
        yield
        return
    attributes = lookup.attributes_at(tx, [entry.position for entry in entries])
    traced = [(one, parent) for one in entries if (parent := tracing.parent_in(attributes.get(one.position), one.text))]
    parents: list[tracing.Parent] = [
        (parent, {"event_type": one.event_type, "position": one.position}) for one, parent in traced
    ]
    with tracing.spans(f"fold {projector}", parents) as started:
        by_key = {entry.ordering_key: span for (entry, _), span in zip(traced, started, strict=True)}
        tx.run("SELECT set_config('projections.traces', %s, true)", [msgspec.json.encode(by_key).decode()])
        yield
