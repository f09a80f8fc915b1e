"""Generated requests, valid and not, against every operation of the OpenAPI document."""

import importlib
import os
import subprocess
import sys
from datetime import date
from pathlib import Path

import hypothesis
import pytest
import schemathesis
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from tests.events import recalled, scheduled
from tests.workers.http.serving import TOKEN, answer

pytestmark = pytest.mark.slow
CHECKS = [not_a_server_error, status_code_conformance, content_type_conformance, response_schema_conformance]


@pytest.fixture(scope="module")
def document(site, api):
    """Small numbers and names are what gets generated, so those exist."""
    site.append([first := recalled("0"), first | {"recall_quality": 0}, scheduled("0"), b"rejected"])
    site.project()
    config = schemathesis.Config.from_dict({"seed": 1, "generation": {"database": "none"}})
    return schemathesis.openapi.from_dict(answer(api.get("/openapi.json")), config=config)


def test_every_answer_is_as_the_schema_says(api, document):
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
            with api.stream(operation.method, operation.path, params=case.query, json={"cursor": ""}) as response:
                assert response.status_code < 500
            return
        declared = {one.name.lower() for one in operation.headers}  # One that is made up could break HTTP itself.
        case.headers = {name: value for name, value in (case.headers or {}).items() if name.lower() in declared}
        response = case.call(base_url=str(api.base_url), headers={"Authorization": f"Bearer {TOKEN}"})
        case.validate_response(response, checks=CHECKS)
        statuses.add(response.status_code)

    request()
    return statuses


def test_a_generated_client_sends_an_event_and_reads_typed_progress(site, api, tmp_path, monkeypatch):
    (schema := tmp_path / "openapi.json").write_bytes(api.get("/openapi.json").content)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    options = ["--path", schema, "--meta", "none", "--output-path", tmp_path / "generated", "--fail-on-warning"]
    subprocess.run(["openapi-python-client", "generate", *options], check=True)
    monkeypatch.syspath_prepend(tmp_path)
    generated, models, append, progress = (
        importlib.import_module(f"generated{name}")
        for name in ("", ".models", ".api.events.append_events", ".api.users.progress")
    )
    with generated.AuthenticatedClient(str(api.base_url), TOKEN, httpx_args={"trust_env": False}) as client:
        receipt = append.sync(client=client, body=models.Event.from_dict(recalled("typed")))
        site.project()
        found = progress.sync("typed", client=client, min_position=receipt.position)
    assert (receipt.accepted, found.total_reviews, found.last_study_date) == (1, 1, date(2024, 3, 1))
