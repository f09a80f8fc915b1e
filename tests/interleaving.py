"""Exact interleavings: stop the trail projector in the middle of a fold, and do something else meanwhile."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from tasks.projection import lanes
from tests.site import PATIENCE_SECONDS, until
from tests.trail import FAULTS

WAITING_FOR_A_LOCK = (
    "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
)


def elsewhere(action, *arguments):
    """Play another process, and give its result. The calling thread holds a connection, so it would get no other."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(action, *arguments).result()


def during_fold(trail, event, action):
    """The next fold of `event` in this process pauses until `action`, in a thread, has ended or waits for a lock.

    Returns a function that waits for the action's result, and fails if the event was never folded.
    """
    fault, started = f"pause {event['event_id']}", []
    onlooker = trail.site.connect().database  # The folding thread holds a connection of the site's.

    def pause(_row):
        (trail.faults / event["event_id"]).unlink()
        del FAULTS[fault]
        pool = ThreadPoolExecutor(1)
        started.append(pool.submit(action))
        pool.shutdown(wait=False)
        until(lambda: started[0].done() or onlooker.value(WAITING_FOR_A_LOCK))

    def result():
        assert started, f"{event['event_id']} was not folded"
        return started[0].result(PATIENCE_SECONDS)

    FAULTS[fault] = pause
    trail.break_on(event, fault)
    return result


def deliver(trail, events):
    """Append the events and run each lane once. Unlike `site.project`, this does not wait for a locked lane."""
    trail.site.append(events)
    for lane in range(trail.projector.lanes):
        lanes.project(trail.site.service, trail.projector, lane)


@contextmanager
def locking(site, sql):
    """Someone else's open transaction, which has run this statement."""
    with closing(site.service.database.connect()) as connection:
        connection.cursor().execute(sql)
        yield
