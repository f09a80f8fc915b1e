"""Rollups equal their GROUP BY, whatever writes the rows."""

import runpy
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from models import ItemProgress
from models.projection.formulas import formula
from models.projection.row import table_of
from models.testing import totals
from tasks.db import rows
from tasks.projection import lanes, rollups
from tasks.repair import rebuild_jobs
from tests.events import amended, merged, recalled, simulated, studied, voided
from tests.readings import reasons
from tests.site import ROOT

DIFFICULTY = ROOT / "examples/difficulty.py"
GROUP_BY = """
    SELECT item_id, count(*), sum(total_reviews), sum(total_reviews - successful_reviews)
    FROM item_progress_view WHERE total_reviews > 0 GROUP BY 1 ORDER BY 1
"""


def stored(site):
    found = site.sql("SELECT item_id, learners, recalls, misses FROM item_difficulty ORDER BY 1")
    assert found == site.sql(GROUP_BY)
    return found


def test_a_new_rollup_is_filled_and_equals_what_the_test_helper_computes(site):
    events = simulated(users=5, days=5)
    site.append(events[::2])
    site.project()
    older = site.service
    site.load(DIFFICULTY)
    assert stored(site)
    site.append(events)
    site.project(older)
    assert site.rows("item_difficulty") == totals(runpy.run_path(DIFFICULTY)["difficulty"], events)


def test_corrections_and_erasures_reach_it_and_an_empty_group_goes(site):
    site.load(DIFFICULTY)
    site.append([dog := recalled(item="dog"), cat := recalled(), recalled("bo"), recalled("cy"), studied("di", "eel")])
    site.project()
    assert stored(site) == [("cat", 3, 3, 0), ("dog", 1, 1, 0)]
    site.append([voided(dog), amended(cat, recall_quality=1), merged("bo", "ann")])
    site.project()
    site.cli("erase", "cy", "--yes")
    assert stored(site) == [("cat", 1, 2, 1)]


@pytest.mark.parametrize("repair", [True, False])
def test_damage_is_found_and_mended(site, repair):
    site.load(DIFFICULTY)
    site.append([recalled(item=item) for item in ("cat", "dog", "eel")])
    site.project()
    site.sql("""
        UPDATE item_difficulty SET misses = 7 WHERE item_id = 'cat'; DELETE FROM item_difficulty WHERE item_id = 'dog';
        INSERT INTO item_difficulty VALUES ('fox', 1, 1, 1); DELETE FROM item_progress_view WHERE item_id = 'eel'
    """)
    shown = site.cli("verify", status=1).output
    assert all(word in shown for word in ("item_difficulty", "cat", "dog", "fox"))
    site.cli("verify", "--repair") if repair else rebuild_jobs.request(site.service, ["item_difficulty"])
    site.project()
    assert len(stored(site)) == 3
    site.cli("verify")


def test_lanes_and_repairs_at_once_neither_deadlock_nor_lose_a_count(site):
    site.load(DIFFICULTY, BATCH_SIZE=7)
    site.append([recalled(f"u{number % 30}", f"i{number * 7 % 11}", number % 6) for number in range(400)])
    service = site.service

    def work(lane):
        for _ in range(30):
            if lane < 2:
                lanes.step(service, service.registry.projector("progress"), lane)
            else:
                assert rollups.mend(service, service.registry.rollups["item_difficulty"]) == []

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    site.project()
    assert sum(row[2] for row in stored(site)) == 400


def test_a_changed_declaration_is_refilled_and_an_unfilled_one_shows(site, tmp_path):
    site.load(DIFFICULTY)
    site.append([recalled(), studied("bo")])
    site.project()
    (changed := tmp_path / "difficulty_of_all.py").write_text(DIFFICULTY.read_text().replace("> 0", ">= 0"))
    site.configure(PROJECTOR_MODULES=changed)
    assert "run `projections migrate`" in site.cli("verify", status=None).output
    assert "fill item_difficulty" in site.cli("plan").output
    site.cli("migrate")
    assert site.value("SELECT learners FROM item_difficulty") == 2
    site.sql("UPDATE projection_engine.rollups SET filled = false")
    assert reasons(site.service, "item_difficulty is not filled")


NUMBERS = st.recursive(
    st.sampled_from(["total_reviews", "repetition_number", "-3", "2", "mastered"]),
    lambda one: st.builds("({} {} {})".format, one, st.sampled_from("+-*"), one) | st.builds("({} // 3)".format, one),
    max_leaves=4,
)
CONDITIONS = st.recursive(
    st.builds("({} + 0 {} {} + 0)".format, NUMBERS, st.sampled_from(["<", ">=", "==", "!="]), NUMBERS)
    | st.sampled_from(["last_reviewed is None", "created_at < updated_at", "item_id in ('%s\\\\', \"o'c\")"]),
    lambda one: st.builds("({} {} {})".format, one, st.sampled_from(["and", "or", "and not"]), one),
    max_leaves=3,
)


def test_a_formula_gives_the_same_value_in_python_and_in_sql(site):
    site.append([*simulated(users=1, days=3), studied(item="%s\\"), recalled(item="o'c")])
    site.project()
    table = table_of(ItemProgress)
    found = rows.load_after(site.service.database, table, None, 1000).values()

    @settings(max_examples=60, suppress_health_check=list(HealthCheck))
    @given(NUMBERS | CONDITIONS)
    def check(text):
        one = formula(table, text)
        in_sql = site.sql(f"SELECT {one.sql} FROM item_progress_view ORDER BY user_id, item_id")
        assert [value for (value,) in in_sql] == list(map(one.of, found))

    check()
