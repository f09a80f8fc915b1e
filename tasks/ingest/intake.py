"""Appending to the journal: the one way in, for Pub/Sub, HTTP, files and the inbox alike."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import reduce
from math import inf
from multiprocessing.pool import ThreadPool
from time import monotonic, sleep

from msgspec import structs

from models.events import history
from models.events.message import Message, Receipt, Rejection
from models.events.parsed import Parsed, ParsedBatch
from tasks.db.database import Transaction
from tasks.db.errors import Damaged, Outage, Overrun, Problem, TooSlow
from tasks.ingest import inline, quarantine
from tasks.ingest.admission import Admission, Repeated
from tasks.ingest.merges import LongMove
from tasks.ingest.slices import Slices, cut_before
from tasks.ingest.waiting import Line, described
from tasks.journal import damage, writing
from tasks.runtime import tracing
from tasks.runtime.service import Service

OnCommit = Callable[[], object] | None
# A callback for a sender whose messages are in the database, such as the inbox. It runs in each transaction, under the
# append lock, with the `index` of each message that will still lack a verdict after the commit.
Settle = Callable[[Transaction, set[int]], None] | None


class Unchecked(Outage):
    """Some events must wait for a strict projector, and were not stored. The receipt lists them and the others."""

    def __init__(self, receipt: Receipt) -> None:
        super().__init__(described(receipt.waiting))
        self.receipt = receipt


def append(service: Service, messages: Iterable[Message], on_commit: OnCommit = None) -> Receipt:
    """Unless this raises, each message is in the journal, is a duplicate, or is kept with a reason."""
    appender = Appender(service)
    if (receipt := appender.append(messages, on_commit).then(appender.give_up())).waiting:
        raise Unchecked(receipt)
    return receipt


def parse(service: Service, messages: Iterable[Message]) -> ParsedBatch:
    batch = service.registry.parser.parse_all(history.without_marks(messages), service.now())
    history.mark(batch.valid, batch.received_at, service.settings.history_after_days)
    return batch


def mend_merges(service: Service, keys: Collection[str]) -> None:
    """Bring these users' aliases, and the keys of their events, in line with the journal's merges."""
    (admission := Admission(service, ParsedBatch(service.now()))).commit(keys)
    for action in admission.actions:
        action()


class Appender:
    """Appends one sender's batches in order. Events that must wait stay in `line`, and later batches try them again."""

    def __init__(self, service: Service, settle: Settle = None) -> None:
        self._service, self._settle = service, settle
        self._slices = Slices(service.timing.append_slice)
        self.line = Line()

    def append(self, messages: Iterable[Message], on_commit: OnCommit = None) -> Receipt:
        """Once this has called `on_commit`, each message has its verdict or is in the line."""
        return reduce(Receipt.then, self.slices(parse(self._service, messages), on_commit))

    def give_up(self) -> Receipt:
        """Hand the waiting events back to the sender. Later events of their keys are not stored either."""
        if waiting := self.line.messages:
            self.line = replace(self.line, waiting=[], retry_at=inf)
        return Receipt(waiting=waiting)

    def append_each(self, batches: Iterable[Iterable[Message]]) -> Iterator[Receipt]:
        """Append batch after batch, reading and parsing the next while the database takes the last."""
        parsed = (parse(self._service, batch) for batch in batches)
        try:
            with ThreadPool(1) as pool:  # Unlike an executor, it does not wait on exit for a read of a silent pipe.
                ahead = pool.apply_async(next, (parsed, None))
                while (current := ahead.get()) is not None:
                    ahead = pool.apply_async(next, (parsed, None))
                    yield from self.slices(current)
                    yield from self._wait_out() if self.line.is_full else ()
            yield from self._wait_out()
        except Problem:
            yield self.give_up()
            raise

    def _wait_out(self) -> Iterator[Receipt]:
        """Retry the waiting events until `command_give_up`, unless only an operator can remove the cause."""
        ends = monotonic() + self._service.timing.command_give_up
        lasting = (inline.PAUSED, inline.NOT_LOADED)
        while self.line.retry_at < ends and any(not why.endswith(lasting) for why in self.line.stopped.values()):
            sleep(max(self.line.retry_at - monotonic(), 0))
            yield self.append([])
        yield self.give_up()

    def slices(self, batch: ParsedBatch, on_commit: OnCommit = None) -> Iterator[Receipt]:
        """Append a batch, and yield a receipt for each of its one or more transactions. No lock is held at a yield."""
        appending = _Appending(self._service, self._slices, self.line, batch, self._settle)
        while not appending.is_done:
            if (committed := appending.try_slice()) is None:
                continue
            receipt, actions = committed
            if appending.is_done:  # A batch that fails leaves the line as it was, so that it can be sent again.
                self.line, actions = appending.line, [on_commit, *actions] if on_commit else actions
            for action in actions:
                action()
            yield receipt


class _Appending:
    """What is left of one batch."""

    def __init__(self, service: Service, slices: Slices, line: Line, batch: ParsedBatch, settle: Settle) -> None:
        self._service, self._slices, self._settle, self._progress = service, slices, settle, inline.Progress()
        self._before, self._events = line, batch.valid
        if line.waiting and monotonic() >= line.retry_at:
            self._before, self._events = Line(), [*(parsed for parsed, _ in line.waiting), *batch.valid]
            cut_before(self._events[1:2])  # Try the first event alone, to see whether its projector is ready.
        self._before.claim(self._events)
        self.line, free = self._before.joined_by(service, self._events)
        self._rest = ParsedBatch(batch.received_at, [*free], [*batch.invalid], batch.dropped)
        self._amendments: dict[int, Parsed] = {}  # The amendments that this batch has stored, by position.
        self.is_done = False

    def try_slice(self) -> tuple[Receipt, list[Callable[[], object]]] | None:
        """Append the next slice. Returns its receipt and its actions for after the commit.

        Returns None if the slice was rolled back. The next attempt then has a different slice.
        """
        service, rest, progress = self._service, self._rest, self._progress
        some, invalid = self._slices.next(rest.valid, rest.invalid)
        tried, size = (
            ParsedBatch(rest.received_at, [*map(structs.replace, some)], invalid, rest.dropped),
            len(some) + len(invalid),
        )
        admission = Admission(service, tried, progress, service.timing.append_slice if size > 1 else inf)
        self._progress = inline.Progress()
        if settle := self._settle:
            left: list[Parsed | Rejection] = [*rest.valid[len(some) :], *rest.invalid[len(invalid) :]]
            left += (parsed for parsed, _ in self.line.waiting)
            admission.once_locked = lambda tx: settle(tx, {one.message.index for one in left})
        try:
            with tracing.spans("append", _traced(some)):
                receipt = admission.commit()
        except inline.NotReady as not_ready:
            self._hold_back(not_ready, [some[at] for at in _indexes(tried, not_ready.events)], rest.valid[len(some) :])
        except Repeated as repeated:
            cut_before(some[at] for at in _indexes(tried, repeated.events))
        except (Damaged, Overrun, TooSlow) as error:
            if size > 1:
                merges = [one for one in tried.valid if one.of_a_merge]
                blamed = _indexes(tried, merges if isinstance(error, LongMove) else [progress.last])
                self._slices.failed(some, size, next(iter(blamed), None))
            elif some and isinstance(error, Damaged):
                damage.note(service.database, [str(error)])
                rest.invalid.append(rest.valid.pop(0).rejected(f"{quarantine.NEEDS_A_SEGMENT}{error}"))
            else:
                raise
        else:
            self._slices.took(size, admission.seconds)
            del rest.valid[: len(some)], rest.invalid[: len(invalid)]
            self._progress, rest.dropped, self.is_done = progress, 0, not (rest.valid or rest.invalid)
            return receipt.then(self._refused_later(tried, progress)), admission.actions
        return None

    def _refused_later(self, stored: ParsedBatch, progress: inline.Progress) -> Receipt:
        """A receipt for amendments that an earlier slice accepted, but that were refused when their target arrived."""
        own = self._amendments
        own |= {one.position: one for one in stored.valid if one.amended_type}
        refused = [own.pop(at).rejected(reason) for at, reason in progress.withdrawn.items() if at in own]
        return Receipt(accepted=-len(refused), rejections=refused)

    def _hold_back(self, not_ready: inline.NotReady, unchecked: list[Parsed], untried: list[Parsed]) -> None:
        """Put the unchecked events in the line. It is rebuilt, since they may precede events that are in it."""
        not_ready.report(self._service)
        for parsed in unchecked:
            parsed.waits_for = not_ready.projector.name
        self._before = self._before.stopping(self._service, not_ready.projector, str(not_ready))
        self._before.claim(untried)
        left = {*map(id, self._rest.valid), *(id(parsed) for parsed, _ in self.line.waiting)}
        events = [parsed for parsed in self._events if id(parsed) in left]
        self.line, self._rest.valid = self._before.joined_by(self._service, events)


def _indexes(batch: ParsedBatch, events: Iterable[Parsed | None]) -> list[int]:
    wanted = set(map(id, events))
    return [at for at, parsed in enumerate(batch.valid) if id(parsed) in wanted]


def _traced(events: list[Parsed]) -> list[tracing.Parent]:
    texts = ((writing.attributes_text(one.message.attributes), one.text, one.event_type) for one in events)
    found = ((tracing.parent_in(*own), event_type) for *own, event_type in (texts if tracing.tracer() else ()))
    return [(parent, {"event_type": str(event_type)}) for parent, event_type in found if parent]
