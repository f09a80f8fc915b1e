"""No process works with a `search_path` under which the read models' names mean other tables."""

import pytest

from tasks.db.errors import Problem
from tests.events import recalled

MARKED = "SELECT count(*) FROM pg_description WHERE description LIKE 'Kept by a projector.%'"


def use_path(site, path):
    site.variables["DATABASE_URL"] = (
        f"{site.variables['DATABASE_URL'].partition('?')[0]}?options=-csearch_path%3D{path}"
    )


@pytest.mark.parametrize("learning_models", ["true", "false"])
def test_a_second_migration_and_any_other_process_are_refused(site, learning_models):
    site.sql("CREATE SCHEMA other")
    before = site.value(MARKED)
    site.variables["LEARNING_MODELS"] = learning_models
    use_path(site, "other")
    for command in (["migrate"], ["plan"], ["status"], ["erase", "ann", "--yes"]):
        said = site.cli(*command, status=1).stderr
        assert "is in the schema public" in said and "search_path is other" in said and "ALTER ROLE" in said
    with pytest.raises(Problem, match="search_path"):  # As in a server that started while PostgreSQL was away.
        site.connect().database.run("SELECT")
    assert site.value(MARKED) == before


def test_a_path_that_finds_the_tables_works_but_may_not_create_new_ones_elsewhere(site):
    site.sql("CREATE SCHEMA other")
    use_path(site, "other,public")
    site.cli("status")
    assert "would create new tables in other" in site.cli("migrate", status=1).stderr
    assert "would create new tables in other" in site.cli("plan", status=1).stdout
    site.sql("CREATE TABLE other.item_mapping (item_id text)")
    assert "finds other.item_mapping" in site.cli("status", status=1).stderr


def test_a_schema_of_ones_own_works_also_after_it_is_renamed(new_site):
    site = new_site(migrated=False)
    site.sql("CREATE SCHEMA first")
    use_path(site, "first")
    site.cli("migrate")
    site.sql("ALTER SCHEMA first RENAME TO second")
    use_path(site, "public")
    assert "is in the schema second" in site.cli("migrate", status=1).stderr
    use_path(site, "second")
    site.load()
    site.append([recalled()])
    site.project()
    assert site.value("SELECT count(*) FROM second.item_progress_view") == 1


def test_tables_that_a_release_has_split_are_named_with_the_cure(site):
    site.sql("""
        CREATE SCHEMA other; CREATE TABLE other.item_mapping (LIKE item_mapping INCLUDING ALL);
        COMMENT ON TABLE other.item_mapping IS 'Kept by a projector.'
    """)
    site.cli("status")
    said = site.cli("migrate", status=1).stderr
    assert "item_mapping is in the schemas other and public" in said and "projections rebuild" in said
    use_path(site, "other,public")
    site.cli("status", status=1)
    site.sql("DROP SCHEMA other CASCADE")
    site.cli("migrate")


def test_a_rollup_whose_trigger_looks_in_a_renamed_schema_is_named_and_mended(site):
    site.load("examples.difficulty")
    site.sql("ALTER SCHEMA public RENAME TO other")
    use_path(site, "other")
    site.configure()
    site.append([recalled()])
    site.project()
    assert "the rollup item_difficulty may be wrong" in site.cli("status").stdout
    site.cli("migrate")
    assert site.value("SELECT learners FROM item_difficulty") == 1


def test_a_first_migration_says_when_the_search_path_has_no_schema_that_it_may_use(new_site):
    site = new_site(migrated=False)
    site.variables["DATABASE_URL"] += "?options=-csearch_path%3Dmissing"
    assert "has no schema that exists and on which the role has USAGE" in site.cli("migrate", status=1).stderr
