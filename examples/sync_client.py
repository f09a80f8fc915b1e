"""A device's copy of its user's rows. `api` is an `httpx.Client` with the server's address and a token."""


def sync(api, tables, saved, **options):
    """`saved` starts as `{}`. A real device stores the rows and the cursor in one transaction."""
    response = api.post("/api/sync", json={"tables": tables, "cursor": saved.get("cursor"), **options})
    answer = response.raise_for_status().json()
    for name, changes in answer["tables"].items():
        rows = saved.setdefault("tables", {}).setdefault(name, {})
        rows.update(changes["rows"])
        for row_id in changes["deleted"]:
            rows.pop(row_id, None)
    saved["cursor"] = answer["cursor"]
    return answer
