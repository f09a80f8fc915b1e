"""What health and the metrics say."""

from celery import Celery
from prometheus_client.parser import text_string_to_metric_families

from tasks.monitoring.health import judge
from tasks.monitoring.health_inputs import Reader
from tasks.monitoring.metrics import exposition


def scrape(service):
    """Each sample's value, by its name and then its labels' values in the order of their names."""
    text = exposition(service.registry, Reader(service).read(30)).decode()
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {
        (one.name.removeprefix("projection_"), *dict(sorted(one.labels.items())).values()): one.value for one in samples
    }


def notes(service, about):
    return [note for note in judge(service, Reader(service).read(30)).notes if about in note]


def run_task(service, task, **arguments):
    """Run a Celery task in this process, as a worker would."""
    app = Celery(set_as_current=False)
    app.service = lambda: service
    app.tasks[task.name].apply(kwargs=arguments, throw=True)


def reasons(service, about):
    """Health's reasons that hold these words."""
    return [reason for reason in judge(service, Reader(service).read(30)).reasons if about in reason]
