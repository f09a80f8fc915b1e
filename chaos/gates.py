"""Suspending a process just before or after a commit, since killing it while it is idle would prove little.

A trigger makes each lane and append transaction take an advisory lock, the "gate", at its last write before the commit.
The lock is free except while a fault holds it to catch a process there.
"""

import signal
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from time import monotonic, sleep

import psutil

from chaos.rig import Rig
from workers.local.stack.child import Child

CATCH_SECONDS = 20  # A process may have to start first.
_STEP_SECONDS = 0.0001


class Gate(IntEnum):
    LANE = 1
    APPEND = 2


_BUILD_GATES = f"""
    CREATE FUNCTION pass_gate() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        PERFORM pg_advisory_lock_shared(0, TG_ARGV[0]::int);
        PERFORM pg_advisory_unlock_shared(0, TG_ARGV[0]::int);
        RETURN NULL;
    END $$;
    CREATE TRIGGER gate AFTER UPDATE ON projection_engine.checkpoints FOR EACH ROW
        WHEN (new.tallies <> old.tallies AND new.projector <> ALL(%s::text[])) EXECUTE FUNCTION pass_gate({Gate.LANE});
    CREATE TRIGGER gate AFTER UPDATE ON projection_engine.head FOR EACH ROW
        WHEN (new.position > old.position) EXECUTE FUNCTION pass_gate({Gate.APPEND})
"""
_CLOSE = "SELECT pg_advisory_xact_lock(0, %s)"
_AT_THE_GATE = """
    SELECT client_port, backend_xid::text FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND (classid, objid, objsubid) = (0, %s, 2) AND NOT granted
"""
_IS_OPEN = "SELECT EXISTS (SELECT FROM pg_stat_activity WHERE backend_xid::text = %s)"


@dataclass(frozen=True)
class Caught:
    """A suspended process: `child` itself, one of its pool processes, or its runner."""

    child: Child
    process: psutil.Process
    transaction: str
    role: str


def build_gates(rig: Rig) -> None:
    inline = [name for name, projector in rig.service.registry.projectors.items() if projector.inline]
    rig.service.database.run(_BUILD_GATES, [inline])


def catch(rig: Rig, children: Collection[Child], gate: Gate) -> Caught | None:
    """Suspend the first process of `children` that blocks at the gate. Return None if none does in `CATCH_SECONDS`."""
    database, deadline = rig.service.database.spare, monotonic() + CATCH_SECONDS
    while monotonic() < deadline:  # Another process at the gate may hold the append lock, so it is let through.
        with database.transaction(idle=2 * CATCH_SECONDS) as keeper:
            keeper.run(_CLOSE, [int(gate)])
            while not (waiting := _at_the_gate(rig, gate)) and monotonic() < deadline:
                sleep(0.02)
            for child, process, port, _ in _connections(children):
                if port in waiting:
                    process.suspend()
                    role = "a pool process" if process.nice() > psutil.Process().nice() else "the runner"
                    return Caught(child, process, waiting[port], role)
    return None


def _at_the_gate(rig: Rig, gate: Gate) -> dict[int | None, str]:
    """The transactions that wait at the gate, by their client's port."""
    rows = rig.service.database.rows(_AT_THE_GATE, [int(gate)])
    ports = rig.proxies["postgres"].client_ports() if rows else {}
    return {ports.get(port): transaction for port, transaction in rows}


def let_commit(rig: Rig, caught: Caught) -> None:
    """Resume the process in tiny steps, so that it is suspended again just after its transaction has ended."""
    while rig.service.database.value(_IS_OPEN, [caught.transaction]):
        caught.process.send_signal(signal.SIGCONT)
        step_ends = monotonic() + _STEP_SECONDS
        while monotonic() < step_ends:  # A sleep would yield to another thread for far longer.
            pass
        caught.process.send_signal(signal.SIGSTOP)


def talking_to(port: int | None, children: Collection[Child]) -> set[Child]:
    return {child for child, _, _, remote in _connections(children) if remote == port}


def _connections(children: Collection[Child]) -> list[tuple[Child, psutil.Process, int, int]]:
    """The children's TCP connections, each as (child, process, local port, remote port)."""
    found = []
    for child in children:
        with suppress(psutil.Error):
            root = psutil.Process(child.pid)
            for process in (root, *root.children()):
                connected = [one for one in process.net_connections("tcp4") if one.laddr and one.raddr]
                found += [(child, process, one.laddr[-1], one.raddr[-1]) for one in connected]
    return found
