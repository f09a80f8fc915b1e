"""Rollups equal their GROUP BY, whatever writes the rows."""

import random
import runpy
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from models import ItemProgress
from models.projection.formulas import formula
from models.projection.row import table_of
from models.testing import totals
from tasks.db import rows
from tasks.operations import sampling
from tasks.projection import lanes, rollups
from tasks.refold import rebuild_jobs
from tests.events import amended, completed, merged, recalled, simulated, started, studied, voided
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
    assert reasons(site.service, "the rollup item_difficulty")
    assert "fill item_difficulty" in site.cli("plan").output
    site.cli("migrate")
    assert site.value("SELECT learners FROM item_difficulty") == 2
    site.sql("UPDATE projection_engine.rollups SET filled = false")
    assert reasons(site.service, "the rollup item_difficulty")


TRIGGER = "rollup_item_difficulty"
OFF = f"ALTER TABLE item_progress_view DISABLE TRIGGER {TRIGGER}_i"
DAMAGE = {
    "off": (OFF, "SELECT"),
    "off for a while": (OFF, OFF.replace("DISABLE", "ENABLE")),
    "only for replicas": (OFF.replace("DISABLE", "ENABLE REPLICA"), "SELECT"),
    "missing": (f"DROP TRIGGER {TRIGGER}_i ON item_progress_view", "SELECT"),
    "replaced": (
        f"CREATE OR REPLACE FUNCTION projection_engine.{TRIGGER}() RETURNS trigger LANGUAGE plpgsql "
        "AS 'BEGIN RETURN NULL; END'",
        "SELECT",
    ),
    "without its table": ("DROP TABLE item_difficulty CASCADE", "SELECT"),
}


def test_a_rollup_that_is_not_kept_is_named_until_a_migration_mends_it(site):
    site.load(DIFFICULTY)
    for number, (name, (before, after)) in enumerate(DAMAGE.items(), 1):
        site.sql(before)
        site.append([recalled(name)])
        site.project()
        site.sql(after)
        assert reasons(site.service, "the rollup item_difficulty"), name
        assert "the rollup item_difficulty" in site.cli("status").stdout
        site.cli("migrate")
        assert stored(site) == [("cat", number, number, 0)] and not reasons(site.service, "rollup")


def test_a_difference_that_the_sampled_verify_finds_is_named_and_mended_too(site):
    site.load(DIFFICULTY)
    site.append([recalled()])
    site.project()
    site.sql("SET LOCAL session_replication_role = replica; UPDATE item_difficulty SET misses = 7")
    sampling.verify_sample(site.service, site.service.registry.projector("progress"))
    assert reasons(site.service, "the rollup item_difficulty")
    site.cli("migrate")
    assert stored(site) and not reasons(site.service, "rollup")


def declare(site, source):
    (module := site.folder / f"rollup_{uuid.uuid4().hex}.py").write_text(f"from models import *\n{source}")
    site.configure(PROJECTOR_MODULES=module)


def test_a_value_that_is_too_long_for_an_index_has_a_group_like_any_other(site):
    long = "猫" + random.Random(1).randbytes(2000).hex()
    events = [started(user, session_type=long + end) for user, end in (("ann", ""), ("bo", ""), ("cy", "2"))]
    events += [completed("ann", completion_reason=long), completed("bo", completion_reason=long)]
    site.append(events[1:])
    site.project()
    declare(site, "a = Rollup('a', LearningSession, by=['session_type'], indexes=[['count', 'session_type']])\n"
                  "b = Rollup('b', LearningSession, by=['session_type', 'completion_reason'])")  # fmt: skip
    site.cli("plan")
    site.cli("migrate")
    site.append(events[:1])
    site.project()
    for name, rollup in site.service.registry.rollups.items():
        assert site.rows(name) == totals(rollup, events)
    assert sorted(row["count"] for row in site.rows("a") if row["session_type"].startswith(long[:400])) == [1, 2]
    site.append([voided(events[0])])
    site.project()
    site.cli("erase", "cy", "--yes")
    assert [row["count"] for row in site.rows("a")] == [1]
    site.cli("verify")


@pytest.mark.parametrize("formula", ["planned_items * planned_items * 9", "planned_items * planned_items * 2"])
def test_a_sum_that_overflows_is_refused_with_its_key_and_holds_up_nobody(site, formula):
    """In one row, or only in the total."""
    site.append([started("ann", planned_items=2**31 - 2), huge := started("bo", planned_items=2**31 - 1)])
    site.append([started("cy", planned_items=1)])
    site.project()
    declare(site, f"a = Rollup('a', LearningSession, sums={{'big': {formula!r}}})\nb = Rollup('b', LearningSession)")
    for command in ("plan", "migrate"):
        said = site.cli(command, status=1).output
        assert "the rollup a cannot hold its sum big" in said and "'user:bo'" in said
    assert site.value("SELECT count FROM b") == 3
    assert [text.split()[2] for text in reasons(site.service, "the rollup")] == ["a"]
    site.append([voided(huge)])
    site.project()
    site.cli("erase", "ann", "--yes")
    site.cli("migrate")
    assert site.value("SELECT count FROM a") == 1


@pytest.mark.parametrize("naming", ["by=['user_id']", "minima={'first': 'user_id'}"])
def test_an_erasure_is_pending_while_a_rollup_that_missed_it_may_name_the_user(site, naming):
    declare(site, f"a = Rollup('a', ItemProgress, {naming})")
    site.cli("migrate")
    site.append([recalled("ann"), recalled("bo")])
    site.project()
    site.sql("ALTER TABLE item_progress_view DISABLE TRIGGER rollup_a_d")

    assert "the rollup a" in site.cli("erase", "ann", "--yes", status=1).output
    assert "ann" in str(site.rows("a"))
    site.cli("migrate")
    site.cli("erase", "ann", "--yes")
    assert "ann" not in str(site.rows("a"))


def test_a_number_that_is_not_finite_has_a_group(site):
    site.append([recalled("ann"), recalled("bo")])
    site.project()
    site.sql("UPDATE item_progress_view SET easiness_factor = CASE user_id WHEN 'ann' THEN 'NaN'::float ELSE 'inf' END")
    declare(site, "a = Rollup('a', ItemProgress, by=['easiness_factor'])")
    site.cli("migrate")
    site.cli("erase", "bo", "--yes")
    assert site.sql("SELECT easiness_factor::text, count FROM a") == [("NaN", 1)]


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
