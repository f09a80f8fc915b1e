"""The routes under /api/bq-sync."""

import pytest

from tests.doubles.bigquery_fixtures import switch_on
from tests.events import created
from tests.site import until
from tests.workers.http.serving import answer, refusal, result, serving


@pytest.fixture(scope="module")
def api(site, bigquery):
    with serving(switch_on(site, bigquery)) as api:
        yield api


def test_rows_are_flushed_and_failed_ones_retried_or_cleared(site, api, bigquery):
    title = next(field for field in bigquery.tables["item_mapping"]["schema"]["fields"] if field["name"] == "title")
    title["type"] = "INT64"
    site.append([created("a", "1"), created("b", "two"), created("c", "three")])
    status = answer(api.get("/api/bq-sync/status"))
    assert status["queueStats"] == {"pending": 3, "syncing": 0, "completed": 0, "failed": 0}
    assert (status["lastSyncAt"], status["lastErrorAt"], status["lastError"]) == (None, None, None)

    assert result(api.post("/api/bq-sync/flush")).items() >= {"ok": True, "flushedCount": 1}.items()
    status = answer(api.get("/api/bq-sync/status"))
    assert status["queueStats"] == {"pending": 0, "syncing": 0, "completed": 1, "failed": 2}
    assert status["tableStats"]["item_mapping"].items() >= {"pending": 0, "synced": 1}.items()
    assert status["lastSyncAt"] and status["lastErrorAt"] and "Cannot convert" in status["lastError"]

    title["type"] = "STRING"
    first, _ = answer(api.get("/api/bq-sync/failed"))["items"]
    assert result(api.post("/api/bq-sync/retry", json={"ids": []})) == {"ok": True, "retriedCount": 0}
    retried = answer(api.post("/api/bq-sync/retry", json={"ids": [first["id"], 999]}))
    assert (retried["retriedCount"], retried["outcome"]["parts"][1]["text"]) == (1, "no failed row has 1 of these ids")
    assert result(api.delete("/api/bq-sync/failed")) == {"ok": True, "clearedCount": 1, "keptCount": 0}
    assert result(api.post("/api/bq-sync/flush")).items() >= {"ok": True, "flushedCount": 1}.items()
    assert [row["item_id"] for row in bigquery.rows["item_mapping"]] == ["a", "b"]


@pytest.mark.parametrize(
    ("method", "path", "body", "cause"),
    [
        ("POST", "retry", {"id": [1]}, "id: Extra"),
        ("POST", "retry?ids=1", None, "no parameter 'ids'"),
        ("DELETE", "failed?ids=1", None, "no parameter 'ids'"),
        ("DELETE", "failed", {"ids": [1]}, "no body"),
    ],
)
def test_a_choice_that_is_not_understood_does_not_become_all_rows(api, method, path, body, cause):
    assert cause in refusal(api.request(method, f"/api/bq-sync/{path}", json=body), 422)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        *{
            "unavailable": "503",
            "internal": "500",
            "rate_limit": "rateLimitExceeded",
            "quota": "quota is used up",
        }.items(),
        *{
            "denied": "is denied",
            "unauthorized": "credentials",
            "not_found": "bq setup",
            "drop": "cannot be reached",
        }.items(),
        *{"lost_reply": "cannot be reached", "row_errors": "backendError", "hang": "has not answered"}.items(),
        *{"too_large": "too large", "too_large_413": "too large"}.items(),
    ],
)
def test_a_flush_that_meets_any_kind_of_error_says_so_and_loses_nothing(site, api, bigquery, fault, cause):
    site.append([created(fault)])
    bigquery.fail(fault)
    flushed = answer(api.post("/api/bq-sync/flush", params={"timeout": 0.5 if fault == "hang" else 30}))
    told = flushed.get("problems") or [row["error"] for row in answer(api.get("/api/bq-sync/failed"))["items"]]
    bigquery.heal()
    assert flushed["flushedCount"] == 0 and cause in told[0]
    api.post("/api/bq-sync/retry")
    until(lambda: api.post("/api/bq-sync/flush") and fault in [row["item_id"] for row in bigquery.rows["item_mapping"]])
