"""Between a deploy and the end of its rebuild, a key's rows are one version's, and `status` says what is owed."""

import pytest

from tasks.deploy.migrate import migrate
from tasks.monitoring.health import judge
from tasks.monitoring.health_inputs import Reader
from tasks.projection import lanes
from tasks.refold import rebuild_jobs
from tests.events import recalled
from tests.trail import trails

POINTS = """
from models import ItemRecalled, Projector, Row

class Points(Row):
    table = "points"
    user_id: str
    total: int = 0

points = Projector("points", version={version}, **{options})

@points.on
def recalled(event: ItemRecalled, row: Points) -> None:
    row.total += {each}
"""


def reasons(site):
    return "\n".join(judge(site.service, Reader(site.service).read(30)).reasons)


@pytest.mark.parametrize("options", [{"lanes": 1}, {"inline": True}, {"lanes": 1, "time_order": True}], ids=str)
def test_a_new_version_never_adds_to_an_older_version_s_row(site, options):
    def deploy(version, each):
        (module := site.folder / f"points_{site.folder.name}_{version}.py").write_text(
            POINTS.format(version=version, each=each, options=options)
        )
        site.load(module)
        site.take_over()

    def totals_after(events):
        site.append(events)
        lanes.project(site.service, site.service.registry.projector("points"), 0)
        return dict(site.sql("SELECT user_id, total FROM points"))

    deploy(1, each=1)
    assert totals_after([recalled("ann"), recalled("ann"), recalled("ann"), recalled("bob")]) == {"ann": 3, "bob": 1}
    deploy(2, each=100)
    assert totals_after([recalled("ann")]) == {"ann": 400, "bob": 1}
    assert totals_after([recalled("ann")]) == {"ann": 500, "bob": 1}
    site.project()
    assert totals_after([recalled("bob")]) == {"ann": 500, "bob": 200}


def test_deploying_a_fix_releases_the_keys_that_the_broken_version_parked(site, trail):
    site.configure(MAX_PARKED_KEYS=5)
    trail.deploy(mark="bad").break_release("bad")
    site.append(events := [recalled(f"user {number}") for number in range(20)])
    trail.exhaust_retries()
    assert len(trail.parked()) == 5

    trail.deploy(mark="fixed", version=2).site.take_over()
    site.project()
    site.project()

    assert (trail.applied(), trail.parked()) == (trails(events), {})
    assert "trail" not in reasons(site)


def test_a_rebuild_counts_the_keys_that_stay_parked(site, trail):
    trail.break_on((events := [recalled("ann"), recalled("bob")])[0])
    site.append(events)
    trail.exhaust_retries()

    ids = rebuild_jobs.request(site.service, ["trail"])
    site.project()
    assert [(one["keys"], one["keys_failed"]) for one in rebuild_jobs.progress(site.service.database, ids)] == [(2, 1)]


def test_a_cancelled_rebuild_stays_owed_until_a_whole_one_is_done(site):
    site.append([recalled("ann"), recalled("bob")])
    site.project()
    site.configure(DAY_STARTS_AT=12)
    site.cli("migrate", "--adopt-calendar")
    assert "owed" not in site.cli("status").stdout

    site.cli("rebuild", "--cancel")
    rebuild_jobs.request(site.service, ["stats"], user_id="ann")
    site.project()
    migrate(site.service)
    assert "stats: a rebuild is owed, because" in site.cli("status").stdout
    assert "stats has outdated rows" in reasons(site)

    rebuild_jobs.request(site.service)
    site.project()
    assert "owed" not in site.cli("status").stdout
    site.cli("verify")
