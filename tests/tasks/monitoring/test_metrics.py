from tasks.operations import control, sampling
from tasks.queries import backlog
from tests.doubles.bigquery import BigQueryDouble
from tests.doubles.bigquery_fixtures import switch_on
from tests.events import created, event, recalled, studied
from tests.readings import scrape


def test_a_process_that_did_none_of_the_work_reports_all_of_it(site):
    before = scrape(site.service)
    assert before["events_total", "ItemRecalled", "stats", "error"] == 0
    site.append([recalled(), recalled(), studied()])
    site.sql("UPDATE projection_engine.journal SET received_at = now() - interval '1 hour' WHERE position = 3")
    waiting = scrape(site.service)
    assert waiting["pending_events", "stats"] == 3
    assert waiting["lag_seconds", "ItemStudied", "stats"] > 3600 > waiting["lag_seconds", "ItemRecalled", "stats"] > 0

    site.project()
    done = scrape(site.connect())
    assert done["events_total", "ItemRecalled", "stats", "success"] == 2
    assert done["event_processing_seconds_bucket", "ItemRecalled", "+Inf", "stats"] == 2
    assert done["event_processing_seconds_sum", "ItemRecalled", "stats"] > 0
    assert [done["batch_size_bucket", bound, "stats"] for bound in ("1.0", "10.0", "+Inf")] == [0, 1, 1]
    assert done["batch_size_sum", "stats"] == 3
    assert done["pending_events", "stats"] == done["lag_seconds", "ItemStudied", "stats"] == 0


def test_every_kind_of_failure_is_counted(site, trail):
    site.configure(GAP_GRACE_SECONDS=0)
    trail.break_on(failing := recalled(aggregate_id="a", aggregate_version=3))
    site.append([failing, failing | {"recall_quality": 0}, b"rejected", b"rejected too"])
    trail.exhaust_retries()
    site.sql("UPDATE item_progress_view SET total_reviews = 7")
    sampling.verify_sample(site.service, site.service.registry.projector("progress"))
    found = scrape(site.service)
    assert found["events_total", "ItemRecalled", "trail", "error"] == 3
    assert found["dead_letters", "trail"] == found["parked_keys", "trail"] == found["drift_rows", "progress"] == 1
    assert [found[name,] for name in ("rejected_total", "conflicts", "gaps", "old_gaps")] == [3, 1, 1, 1]
    assert found["queue_served", "trail"] == found["beat_running",] == 0


def test_events_behind_a_pause_are_held_not_pending(site):
    control.pause(site.service, "stats")
    site.append([recalled()])
    found = scrape(site.service)
    assert found["held_events", "stats"] == found["projector_state", "stats", "paused"] == 1
    assert found["pending_events", "stats"] == found["lag_seconds", "ItemRecalled", "stats"] == 0


def test_a_backlog_beyond_the_window_is_estimated(site, monkeypatch):
    monkeypatch.setattr(backlog, "WINDOW", 10)
    site.append([make() for _ in range(50) for make in (recalled, created)])
    assert scrape(site.service)["pending_events", "stats"] == 50


def test_unknown_event_types_add_no_series_even_where_every_type_is_handled(site):
    with BigQueryDouble() as bigquery:
        switch_on(site, bigquery)
    site.append([event("First")])
    site.project()
    series = set(scrape(site.service))
    site.append([event(f'Odd|"{number}\n') for number in range(20)])
    assert set(scrape(site.service)) == series
    site.project()
    found = scrape(site.service)
    assert set(found) == series
    assert found["events_total", "other", "analytics", "success"] == found["bq_pending_rows",] == 21
    assert found["bq_latency_seconds",] > found["bq_failed_rows",] == 0


def test_what_cannot_be_read_is_left_out_rather_than_zero(site, nobody):
    away = site.connect(DATABASE_URL=f"postgresql://{nobody}/x", REDIS_URL=f"redis://{nobody}")
    assert scrape(away) == {("database_connected",): 0, ("redis_connected",): 0, ("state_readable",): 0}


def test_every_table_of_the_engine_and_every_queue_has_a_gauge(site):
    site.append([recalled(), *(b"rejected %d" % number * 50 for number in range(200))])
    site.sql("ANALYZE projection_engine.rejected")
    with site.service.database.transaction() as tx:
        tx.run("LOCK projection_engine.time_marks")  # Measuring a table must not wait for it.
        found = scrape(site.service)
    tables = {name for (name,) in site.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'projection_engine'")}
    assert {labels[0] for name, *labels in found if name == "table_bytes"} == tables
    assert found["table_bytes", "rejected"] > 100_000 > found["table_bytes", "discards"]
    assert (found["queue_length", "stats"], found["queue_length", "maintenance"]) == (1, 0)
