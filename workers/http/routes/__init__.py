"""The routes. Their docstrings and parameter descriptions become the OpenAPI document and docs/reference/routes.md."""
