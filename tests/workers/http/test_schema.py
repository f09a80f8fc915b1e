"""The OpenAPI document: generated requests against every operation, and generated clients with a team's types."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import hypothesis
import pytest
import schemathesis
from jsonschema import Draft202012Validator
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from tests.events import created, event, recalled, scheduled
from tests.site import ROOT
from tests.workers.http.conformance import conforming
from tests.workers.http.serving import TOKEN, answer, bearing, client, serving
from workers.http.app import generic_schema

pytestmark = pytest.mark.slow
CHECKS = [not_a_server_error, status_code_conformance, content_type_conformance, response_schema_conformance]
PACKAGES = ROOT / "build/typescript/node_modules"


@pytest.fixture(scope="module")
def api(site):
    site.load(ROOT / "examples/inventory.py", "tests.workers.http.orders")
    with serving(site) as api:
        yield api


@pytest.fixture(scope="module")
def document(site, api):
    """Small numbers and names are what gets generated, so those exist."""
    site.append([first := recalled("0"), first | {"recall_quality": 0}, scheduled("0"), b"rejected"])
    site.project()
    config = schemathesis.Config.from_dict({"seed": 1, "generation": {"database": "none"}})
    return schemathesis.openapi.from_dict(json.loads(json.dumps(generic_schema())), config=config)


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


def run(*command, cwd):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], str(ROOT / "build/node/bin")])
    done = subprocess.run(command, cwd=cwd, env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_rows_and_events_are_as_their_types_say(site, api):
    document = answer(api.get("/openapi.json"))
    line = {"sku": "a", "price": 1.5, "parts": [{"sku": "b", "price": "0.10", "unitCount": 2}]}
    full = event("Ordered", user_id="full", lines=[line], size=2, due="2025-01-06T09:00:00Z", shelf={"at": [1, "a"]})
    body = document["paths"]["/api/events"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    is_valid = Draft202012Validator(body | {"components": document["components"]}).is_valid
    good = [full, event("Ordered", user_id="bare", lines=[]), event("Receipt", user_id="r"), event("Other")]
    good += [recalled("full", session_id="s"), scheduled("full"), created()]
    bad = [full | one for one in ({"size": 3}, {"colour": "blue"}, {"lines": [{"sku": "a"}]}, {"user_id": ""})]
    assert is_valid(good) and not any(map(is_valid, bad))
    receipt = answer(api.post("/api/events", json=good + bad))
    assert (receipt["accepted"], receipt["rejected"]) == (len(good), len(bad))
    site.project()
    site.derive()
    check, filled = conforming(document), set()
    for name in site.service.registry.relations:
        assert f"/api/tables/{name}" in document["paths"]
        check(response := api.get(f"/api/tables/{name}"))
        filled.update([name] if answer(response)["items"] else [])
    check(response := api.post("/api/sync", json={"tables": ["orders", "order_kinds"], "user_id": "full"}))
    assert all(changes["rows"] for changes in answer(response)["tables"].values())
    assert filled > {"orders", "order_kinds", "ordered_skus", "by_colour", "user_progress_view"}
    schemas = document["components"]["schemas"]
    assert "accepted" in schemas["Receipt"]["properties"] and "user_id" in schemas["Receipt2"]["properties"]
    assert [schemas["Ordered"]["properties"][name]["default"] for name in ("colour", "size")] == ["red", 1]
    assert schemas["Line"]["required"] == ["sku", "price"] and len(schemas["StoredLine"]["required"]) == 4


def test_the_command_needs_no_server_and_gives_what_the_server_does(site, api):
    printed = site.run("openapi", DATABASE_URL="", REDIS_URL="").stdout
    assert json.loads(printed) == answer(api.get("/openapi.json"))
    for_users = answer(api.get("/openapi.json", headers=bearing("read write", sub="ann")))
    assert json.loads(site.cli("openapi", "--for-users").stdout) == for_users


def test_a_caller_sees_only_the_types_that_it_may_use(site, api):
    def seen(response):
        schemas = answer(response)["components"]["schemas"]
        found = {name for name in ("StockRow", "OrdersRow", "StockReceived", "Ordered") if name in schemas}
        assert ("stock" in response.text.lower()) == any(name.startswith("Stock") for name in found)
        return found

    with client(api.base_url, token=None) as stranger:
        get = partial(stranger.get, "/openapi.json")
        assert seen(get(headers=bearing("read"))) == {"StockRow", "OrdersRow"}
        assert seen(get(headers=bearing("write"))) == {"StockReceived", "Ordered"}
        assert seen(get(headers=bearing("read write", sub="ann"))) == {"OrdersRow", "Ordered"}
        assert seen(get()) == set()
        assert get(headers={"Authorization": "Bearer wrong"}).status_code == 401
    with serving(site, token="") as open_to_all:
        assert len(seen(open_to_all.get("/openapi.json"))) == 4
        assert seen(open_to_all.get("/openapi.json", headers={"Sec-Fetch-Site": "cross-site"})) == set()


@pytest.fixture
def folder(api, tmp_path):
    (tmp_path / "openapi.json").write_bytes(api.get("/openapi.json").content)
    return shutil.copytree(Path(__file__).parent / "clients", tmp_path, dirs_exist_ok=True)


def test_a_generated_python_client_has_the_true_types_and_talks_to_the_server(site, api, folder):
    options = "--path", "openapi.json", "--meta", "none", "--output-path", "generated", "--fail-on-warning"
    run("openapi-python-client", "generate", *options, cwd=folder)
    run("mypy", "use.py", cwd=folder)
    site.append([recalled("projected")])
    site.project()
    run(sys.executable, "use.py", str(api.base_url), TOKEN, cwd=folder)


@pytest.mark.skipif(not PACKAGES.exists(), reason="the generator is missing; `make test-slow` installs it")
def test_a_generated_typescript_client_has_the_true_types(folder):
    (folder / "node_modules").symlink_to(PACKAGES)
    run(
        PACKAGES / ".bin/openapi-typescript", "openapi.json", "-o", "api.ts", "--default-non-nullable=false", cwd=folder
    )
    options = "--strict", "--noEmit", "--skipLibCheck", "--module", "nodenext", "--target", "es2022"
    run(PACKAGES / ".bin/tsc", *options, "use.ts", cwd=folder)
