"""Generated requests, valid and not, against every operation of the OpenAPI document."""

import hypothesis
import pytest
import schemathesis
from schemathesis.checks import not_a_server_error

from tests.events import recalled, scheduled
from tests.workers.http.serving import TOKEN, answer


@pytest.fixture(scope="module")
def document(site, api):
    """Small numbers and names are what gets generated, so those exist."""
    site.append([first := recalled("0"), first | {"recall_quality": 0}, scheduled("0"), b"rejected"])
    site.project()
    config = schemathesis.Config.from_dict({"seed": 1, "generation": {"database": "none"}})
    return schemathesis.openapi.from_dict(answer(api.get("/openapi.json")), config=config)


def test_no_request_gets_a_server_error(api, document):
    operations, statuses = [one.ok() for one in document.get_all_operations()], set()
    for operation in operations:
        for mode in schemathesis.GenerationMode:
            statuses |= try_out(api, operation, mode)
    assert len(operations) > 20
    assert statuses >= {200, 404, 409, 422}


def try_out(api, operation, mode):
    statuses = set()
    if mode.is_negative and not (operation.body or list(operation.query) or list(operation.path_parameters)):
        return statuses

    @hypothesis.given(operation.as_strategy(generation_mode=mode))
    @hypothesis.settings(max_examples=5, suppress_health_check=list(hypothesis.HealthCheck), phases=["generate"])
    def request(case):
        if isinstance(case.query, dict) and any(one.name == "timeout" for one in operation.query):
            case.query["timeout"] = 0
        if operation.path == "/api/live":  # A stream never ends, so only its status is read.
            with api.stream("GET", operation.path, params=case.query) as response:
                assert response.status_code < 500
            return
        response = case.call(base_url=str(api.base_url), headers={"Authorization": f"Bearer {TOKEN}"})
        case.validate_response(response, checks=[not_a_server_error])
        statuses.add(response.status_code)

    request()
    return statuses
