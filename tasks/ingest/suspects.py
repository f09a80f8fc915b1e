"""Isolating a crash in an inline fold. The append is rolled back, so its events are recognised when they return.

The events of a first crash become suspects, and an append that contains a suspect folds in isolating mode. The event
that a second crash identifies is a culprit, which no append folds again. Other appends change neither list.
"""

from collections.abc import Mapping

from msgspec import Struct

from models.events.keys import digest_of
from models.projection.projector import Projector
from tasks.db.database import Transaction
from tasks.projection.crash_markers import Marker
from tasks.projection.fold_watchdog import Watchdog
from tasks.runtime.service import Service

_MOST = 50_000  # The most events in each list. The oldest are forgotten.


class _Known(Struct):
    suspects: list[str] = []
    culprits: list[str] = []


def watch(
    service: Service, tx: Transaction, projector: Projector, identities: Mapping[int, tuple[str, str]]
) -> tuple[Watchdog, list[int]]:
    """A watchdog for folding the events with these positions, keys and ids, and the positions of the culprits."""
    watchdog = Watchdog(service, projector, tx, f"append {projector.name}")
    marker = _marker(service, projector)
    known = marker.read() or _Known()
    if crash := watchdog.crash:
        listed = known.culprits if crash.isolating else known.suspects
        listed[:] = [*listed, *crash.digests][-_MOST:]
        marker.write(known)
    watchdog.digests = {position: digest_of(" ".join(one))[:8].hex() for position, one in identities.items()}
    watchdog.isolating = not set(known.suspects).isdisjoint(watchdog.digests.values())
    culprits = set(known.culprits)
    return watchdog, [position for position, digest in watchdog.digests.items() if digest in culprits]


def forget(service: Service) -> None:
    """Forget strict projectors' suspects and culprits, so that an operator's retry folds those events again."""
    for marker in (_marker(service, one) for one in service.registry.projectors.values() if one.strict):
        if marker.read():
            marker.clear()


def _marker(service: Service, projector: Projector) -> Marker[_Known]:
    return Marker(service, f"suspects {projector.name}", _Known)
