"""A chaos run: rounds of faults, each followed by a timed recovery, and then the final checks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from random import Random
from statistics import median
from time import monotonic, sleep

from chaos import Failed
from chaos.faults import KINDS, Faults
from chaos.feed import USERS, Feed
from chaos.reader import Reader
from chaos.recoveries import Recoveries
from chaos.reference import compare, reference_run
from chaos.rig import STUCK_SECONDS, Rig
from chaos.warehouse import Warehouse
from tasks.pubsub.client import PubSub

# In seconds. A miss is reported but does not fail the run, because a busy machine can cause it.
_TARGETS = (("median", median, 10), ("longest", max, 30))
_PLANNED_SECONDS_A_FAULT = 2.7  # Includes the fault's share of a recovery. Used only to set the event rate.
_GAP_SECONDS = (0.0, 0.5)
_SLOWEST_EVENTS_A_SECOND = 1000  # A rebuild or BigQuery sync that is slower than this counts as stuck.

_UNFINISHED = """
    SELECT 'a rebuild of ' || projector || ' is running' FROM projection_engine.rebuilds WHERE state = 'running'
    UNION ALL SELECT name || ' is changing its lanes' FROM projection_engine.projectors WHERE wanted_lanes IS NOT NULL
    UNION ALL SELECT derived || ' has rows to recompute' FROM projection_engine.owed_rows
    UNION ALL SELECT 'the inbox has entries' FROM projection_engine.inbox
    UNION ALL SELECT 'cache keys wait to be deleted' FROM projection_engine.stale_users LIMIT 1
"""
_VIOLATIONS = """
    SELECT concat_ws(': ', 'a dead letter', projector, error) FROM projection_engine.dead_letters
    UNION ALL SELECT 'a rejected message: ' || reason FROM projection_engine.rejected
    UNION ALL SELECT 'a rebuild of ' || projector || ' failed' FROM projection_engine.rebuilds WHERE state = 'failed'
"""
_MENDED = "SELECT coalesce(sum(rows_changed), 0) FROM projection_engine.rebuilds WHERE projector = ANY(%s)"


@dataclass(frozen=True)
class Plan:
    seed: int
    faults: int
    events: int
    round: int
    kinds: Sequence[str]

    def rounds(self) -> Iterator[list[tuple[str, Random]]]:
        """Draw from repeated shuffles of all kinds, so every kind comes once before any comes twice."""
        chance, kinds = Random(self.seed), list[str]()
        while len(kinds) < self.faults:
            kinds += chance.sample(self.kinds, len(self.kinds))
        dealt = ((kind, Random(chance.random())) for kind in kinds[: self.faults])
        while faults := list(islice(dealt, self.round)):
            yield faults


class Run:
    def __init__(self, rig: Rig, plan: Plan) -> None:
        self._rig, self._plan, self._started = rig, plan, monotonic()
        self._feed = Feed(rig, plan.seed, plan.events / (plan.faults * _PLANNED_SECONDS_A_FAULT))
        self._reader, self._warehouse, self._faults = Reader(rig), Warehouse(rig), Faults(rig, self._feed)
        self._recoveries = Recoveries(rig, self._feed)

    def run(self) -> None:
        self._rig.wait_out(lambda: None if self._feed.events else "nothing is published")
        self._catch_up()
        recoveries, spans = zip(*map(self._round, self._plan.rounds()), strict=True)
        self._feed.finish(self._plan.events)
        self._catch_up()
        self._say("the faults are over; making the reference run")
        rows = self._judge()
        print(f"\n{self._plan.faults} faults, {self._feed.events:,} events of {USERS} users, seed {self._plan.seed}")
        print(f"{rows:,} rows equal the reference run's; no dead letters; nothing fell in {self._reader.reads:,} reads")
        print(f"all {len(self._warehouse.changes):,} changes reached BigQuery")
        print(self._rig.receiver.summary())
        print("", *self._recoveries.by_kind(), "", sep="\n")
        for name, figure, target in _TARGETS:
            verdict = "under" if (seconds := figure(recoveries)) < target else "OVER"
            print(f"{name} recovery from a round: {seconds:.1f} s, {verdict} the target of {target} s")
        print(f"longest round, from its first fault to its recovery: {max(spans):.1f} s")

    def _round(self, faults: list[tuple[str, Random]]) -> tuple[float, float]:
        began = monotonic()
        for kind, chance in faults:
            sleep(chance.uniform(*_GAP_SECONDS))
            self._rig.check()
            self._say(f"{kind}: {KINDS[kind](self._faults, chance)}")
            last = self._recoveries.begin(kind)
        self._recoveries.wait()
        self._faults.thaw()
        self._say(f"recovered in {last.seconds:.1f} s; {self._feed.events:,} events so far; last: {last.obstacle}")
        return last.seconds, last.began + last.seconds - began

    def _catch_up(self) -> None:
        self._recoveries.begin()
        self._recoveries.wait()

    def _judge(self) -> int:
        rig, database = self._rig, self._rig.service.database
        reference = reference_run(rig, self._feed)
        patience = STUCK_SECONDS + self._feed.events / _SLOWEST_EVENTS_A_SECOND
        rig.wait_out(lambda: None if all(one.done() for one in self._faults.requests) else "a request has no answer")
        rig.wait_out(lambda: database.value(_UNFINISHED), patience)
        rig.wait_out(self._warehouse.unsent, patience)
        rig.wait_out(lambda: rig.receiver.unsent(rig.service), patience)
        rows, violations = compare(rig.service, reference)
        violations += [
            *database.values(_VIOLATIONS),
            *self._warehouse.differences(),
            *rig.receiver.differences(rig.service),
        ]
        # A rebuild repairs wrong rows, and so would hide them from the comparison.
        if (mended := database.value(_MENDED, [list(rig.service.registry.projectors)])) > self._faults.damaged_rows:
            violations.append(
                f"rebuilds mended {mended} rows, but only {self._faults.damaged_rows} were damaged on purpose"
            )
        with PubSub(rig.service.settings) as client:
            watching = [
                one for one in rig.pubsub.subscriptions.values() if one.config.topic == client.dead_letter_topic
            ]
        violations += [f"the dead-letter topic has {one.unacked} messages" for one in watching if one.unacked]
        rig.check()
        if violations:
            raise Failed("\n".join(violations))
        return rows

    def _say(self, text: str) -> None:
        print(f"{monotonic() - self._started:6.1f} s  {text}", flush=True)
