"""For `.ci/deploy`: `cloud_run_schema.py DISCOVERY MANIFEST...` checks fields and types against Cloud Run's own API."""

import json
import sys
from pathlib import Path

import yaml

SCHEMAS = json.loads(Path(sys.argv[1]).read_text())["schemas"]
TYPES = {"object": dict, "array": list, "string": str, "integer": int, "boolean": bool}


def faults(value, schema, path):
    schema = SCHEMAS.get(schema.get("$ref"), schema)
    if not isinstance(value, TYPES[schema["type"]]):
        yield f"{path} must be of type {schema['type']}"
    elif isinstance(value, list):
        for element in value:
            yield from faults(element, schema["items"], f"{path}[]")
    elif isinstance(value, dict):
        for name, inner in value.items():
            field = schema.get("properties", {}).get(name) or schema.get("additionalProperties")
            yield from faults(inner, field, f"{path}.{name}") if field else [f"{path} has no field {name}"]


manifests = {name: yaml.safe_load(Path(name).read_text()) for name in sys.argv[2:]}
if found := [fault for name, one in manifests.items() for fault in faults(one, SCHEMAS[one["kind"]], f"{name}: ")]:
    sys.exit("\n".join(found))
print(f"{len(manifests)} manifests fit Cloud Run's API")
