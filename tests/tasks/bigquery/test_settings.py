import subprocess
import sys

import pytest

from tasks.db.errors import Problem
from workers.local.stack.environment import env_file_text
from workers.settings import Settings, load_settings

YAML = """\
# Other programs' settings may share the file.
database: {password: SECRET}
bq_sync:
  enabled: yes
  project_id: "my-project"
  dataset_id: 2024
  batch_size: 500
  interval_seconds:
  credentials_path: keys/bigquery.json
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(text=None, **variables):
        if text is not None:
            (tmp_path / "sync.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
            monkeypatch.setenv("BQ_SYNC_CONFIG", str(tmp_path / "sync.yaml"))
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return load_settings(local_stack=False)

    return load


def test_by_default_sync_is_not_enabled(load):
    settings = load()
    assert (settings.bq_sync_enabled, settings.bq_sync_batch_size, settings.bq_sync_interval_seconds) == (None, 100, 30)


@pytest.mark.parametrize("saved", [YAML, YAML.replace("\n", "\r\n").encode("utf-8-sig"), YAML.encode("utf-16")])
def test_a_file_gives_the_settings_that_no_variable_does(load, tmp_path, saved):
    settings = load(saved, BQ_SYNC_BATCH_SIZE="7", BQ_SYNC_PROJECT_ID="")
    assert (settings.bq_sync_enabled, settings.bq_sync_project_id) == (True, "my-project")
    assert (settings.bq_sync_dataset_id, settings.bq_sync_batch_size) == ("2024", 7)
    assert settings.bq_sync_interval_seconds == 30
    assert settings.bq_sync_credentials_path == tmp_path / "keys" / "bigquery.json"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no `bq_sync:` block"),
        ("bq_sync:\nenabled: true", "has no `bq_sync:` block"),
        ("bq_sync:\n\tpassword: SECRET", "line 2 is not valid YAML"),
        ("password: *SECRET\nbq_sync: {}", "line 1 is not valid YAML"),
        ('bq_sync: {credentials_path: \'{"private_key": "SECRET"}\'}', "credentials_path: must be a file's path"),
        ("bq_sync: {project: SECRET}", "no setting 'project'"),
        ("bq_sync: {batch_size: 0}", "sync.yaml: batch_size: "),
        ("bq_sync: {enabled: true}", "BQ_SYNC_PROJECT_ID"),
        ("# 設定\nbq_sync: {}".encode("shift_jis"), "UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(load, text, cause):
    with pytest.raises(Problem, match=cause) as refused:
        load(text)
    assert "SECRET" not in str(refused.value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("BQ_SYNC_CONFIG", "missing.yaml"),
        ("BQ_SYNC_CONFIG", "~no-such-user/sync.yaml"),
        ("BQ_SYNC_ENABLED", "maybe"),
        ("BQ_SYNC_DATASET_ID", "a`b"),
        ("BQ_SYNC_PROJECT_ID", "My Project"),
        ("BQ_SYNC_API_ENDPOINT", "localhost:9050"),
        ("BQ_SYNC_INTERVAL_SECONDS", "nan"),
    ],
)
def test_a_bad_variable_is_named(load, name, value):
    with pytest.raises(Problem, match=name):
        load(**{name: value})


@pytest.mark.parametrize("name", ["BQ_SYNC_CREDENTIALS_PATH", "BQ_SYNC_CONFIG"])
@pytest.mark.parametrize(
    "content", ['{"private_key": "SECRET"}', "a: b\nkey: SECRET", "SECRET" * 500], ids=["json", "yaml", "base64"]
)
def test_a_file_s_content_in_place_of_its_path_is_refused_and_never_quoted(load, name, content):
    with pytest.raises(Problem, match=f"{name}: must be a file's path") as refused:
        load(**{name: content})
    assert "SECRET" not in str(refused.value)


@pytest.mark.parametrize("dataset", ["2024_01", "0150", "no"])
def test_a_name_in_the_file_stays_as_written_whatever_else_the_file_holds(load, dataset):
    settings = load(f"other: !Ref thing\nday: 2024-13-45\nbq_sync: {{dataset_id: {dataset}, location: null}}")
    assert (settings.bq_sync_dataset_id, settings.bq_sync_location) == (dataset, None)


def test_paths_may_start_from_the_home_folder(load, tmp_path):
    (tmp_path / "home.yaml").write_text(YAML)
    settings = load(HOME=str(tmp_path), BQ_SYNC_CONFIG="~/home.yaml")
    assert (settings.bq_sync_config, settings.bq_sync_credentials_path) == (
        tmp_path / "home.yaml",
        tmp_path / "keys" / "bigquery.json",
    )
    assert load(BQ_SYNC_CREDENTIALS_PATH="~/key.json").bq_sync_credentials_path == tmp_path / "key.json"


def test_commands_get_the_local_stack_s_sync_settings(load, tmp_path, monkeypatch):
    stack = load(YAML)
    (tmp_path / "env").write_text(env_file_text(stack))
    monkeypatch.delenv("BQ_SYNC_CONFIG")
    assert Settings(_env_file=tmp_path / "env").model_dump() == stack.model_dump()


def test_google_s_libraries_do_not_load_until_something_is_sent():
    loaded = "import sys, tasks.celery_tasks.bigquery, workers.cli.bq; sys.exit('google.cloud.bigquery' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", loaded]).returncode == 0
