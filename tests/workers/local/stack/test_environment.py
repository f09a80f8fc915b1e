import os
import subprocess
from dataclasses import replace
from unittest import mock
from urllib.parse import unquote

import pytest

from tasks.db.errors import Problem
from workers.local.stack.environment import child_environment, env_file_text
from workers.settings import Settings

URL = "postgresql://me:it's`id`$HOME${HOME}\\@127.0.0.1/db?sslmode=disable&application_name=a b"


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in Settings.model_fields:
        monkeypatch.delenv(name.upper(), raising=False)


def test_a_shell_and_the_commands_read_the_same_from_the_env_file(tmp_path):
    settings = Settings(database_url=URL, day_starts_at=4, pubsub_project_id="p", pubsub_subscription="a, b")
    env_file = tmp_path / "env"
    env_file.write_text(env_file_text(settings))
    shell = subprocess.check_output(["sh", "-c", "set -a; . ./env; printenv DATABASE_URL"], cwd=tmp_path, text=True)
    read = Settings(_env_file=env_file)
    assert shell == f"{read.database}\n"
    assert unquote(read.database) == URL
    assert (read.day_starts_at, read.pubsub_project_id, read.pubsub_subscription) == (4, "p", ("a", "b"))


def test_commands_mint_tokens_and_read_types_as_the_stack_does(tmp_path):
    (tmp_path / "env").write_text(env_file_text(Settings(token_audience="app", event_type_prefixes="a.,b.")))
    read = Settings(_env_file=tmp_path / "env")
    assert (read.token_audience, read.event_type_prefixes) == ("app", ("a.", "b."))


def test_the_env_file_always_has_the_calendar_and_never_a_process_s_own_settings():
    assert env_file_text(Settings(worker_count=2)) == "STUDY_TIMEZONE=UTC\nDAY_STARTS_AT=0\n"


def test_the_timing_reaches_children_and_commands_and_a_commands_own_comes_first(tmp_path, monkeypatch):
    settings = Settings(timing={"heartbeat_silence": 30, "bridge_lease": 9, "database": {"lock_wait": 0.25}})
    (tmp_path / "env").write_text(env_file_text(settings))
    assert Settings(_env_file=tmp_path / "env").timing == settings.timing
    with mock.patch.dict(os.environ, child_environment(settings, {"timing__lock_held": "7"})):
        assert Settings().timing == settings.timing
    monkeypatch.setenv("TIMING__HEARTBEAT_SILENCE", "40")
    assert Settings(_env_file=tmp_path / "env").timing == replace(settings.timing, heartbeat_silence=40)


def test_a_value_that_would_add_a_line_is_refused():
    with pytest.raises(Problem, match="PUBSUB_TOPIC"):
        env_file_text(Settings(pubsub_topic="a\nDATABASE_URL=b"))


def test_children_get_the_stack_s_settings_and_paths_that_work_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inherited = {"PYTHONPATH": ".:/lib", "database_url": "postgresql://elsewhere", "OTHER": "kept"}
    assert child_environment(Settings(projections_data_dir="data", cache_invalidation=False), inherited) == {
        "PYTHONPATH": f"{tmp_path}:/lib",
        "OTHER": "kept",
        "CACHE_INVALIDATION": "False",
        "STUDY_TIMEZONE": "UTC",
        "DAY_STARTS_AT": "0",
        "PROJECTIONS_DATA_DIR": str(tmp_path / "data"),
    }


@pytest.mark.parametrize("token", ["it's", 'a "b" $c `d`', "a,b:c #d", "合言葉"])
def test_a_token_reads_back_unchanged(tmp_path, token):
    (tmp_path / "env").write_text(env_file_text(Settings(api_token=token)))
    shell = subprocess.check_output(["sh", "-c", "set -a; . ./env; printenv API_TOKEN"], cwd=tmp_path, text=True)
    assert shell.removesuffix("\n") == Settings(_env_file=tmp_path / "env").api_token.get_secret_value() == token
