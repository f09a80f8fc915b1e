"""Reading a relation in pages. The routes' tests cover filters, orders and cursors."""

import pytest

from tasks.queries import table_pages
from tasks.queries.relations import Column, Relation
from tasks.queries.sights import Sql


@pytest.mark.parametrize("own_limit", ["0", "3s"])
def test_a_page_is_read_under_the_shorter_of_the_two_statement_timeouts(site, own_limit):
    relation = Relation("limits", "view", [Column.of("seconds", "numeric", False)], ["seconds"], None, False)
    source = Sql("(SELECT extract(epoch FROM current_setting('statement_timeout')::interval) AS seconds)")
    with site.service.exclusively("one connection") as service:
        service.database.run(f"SET statement_timeout = '{own_limit}'")
        try:
            page = table_pages.read(service, relation, source, {}, "", 1, None)
        finally:
            service.database.run("RESET statement_timeout")
    assert page.items == [{"seconds": service.timing.table_read if own_limit == "0" else 3}]
