"""The OpenAPI document is the source of docs/reference/routes.md."""

from docs.generate.routes import parameters
from workers.http.app import generic_schema


def test_every_route_and_parameter_is_described():
    document = generic_schema()
    operations = [one for path in document["paths"].values() for one in path.values()]
    described = {one["operationId"]: one.get("description") for one in operations}
    for operation in operations:
        for one in parameters(document, operation):
            described[f"{operation['operationId']} {one['name']}"] = one["description"]
    assert "start_rebuilds adopt" in described
    assert [name for name, text in described.items() if not text] == []
