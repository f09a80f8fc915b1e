"""Dead letters that wait for their topic."""

from tasks.celery_tasks import wakeups
from tasks.pubsub.admin import set_up
from tasks.pubsub.extension import TOPIC
from tests.events import recalled
from tests.readings import notes, reasons, run_task, scrape
from tests.tasks.pubsub.test_dead_letters import publish_dead_letters


def test_health_names_what_stops_the_publishing_until_it_is_done(site, pubsub):
    site.append([first := recalled(quality=1), first | {"recall_quality": 2}])
    assert ("unpublished_dead_letters",) not in scrape(site.service)
    site.configure(**pubsub.env)
    site.sql("UPDATE projection_engine.dead_letters SET last_failed_at = now() - interval '1 hour'")
    run_task(site.service, wakeups.deliver, destination=TOPIC)

    [note] = notes(site.service, "publishing of dead letters failed")
    assert "progress-events-dlq" in note and "does not exist" in note
    assert "is stalled" in reasons(site.service, "publishing")[0]
    assert scrape(site.service)["unpublished_dead_letters",] == 1

    set_up(pubsub)
    publish_dead_letters(site.service)
    assert (reasons(site.service, "publishing"), scrape(site.service)["unpublished_dead_letters",]) == ([], 0)
