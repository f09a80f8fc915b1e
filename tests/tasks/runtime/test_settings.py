import pytest

SECRET = "hunter2"


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"DATABASE_URL": ""}, "DATABASE_URL is not set"),
        ({"DATABASE_URL": f"mysql://u:{SECRET}@127.0.0.1/x"}, "DATABASE_URL: must start with postgresql://"),
        ({"DATABASE_URL": f"postgres://u:a@{SECRET}@127.0.0.1/x"}, "percent-encode"),
        ({"DATABASE_URL": f"postgres://u:{SECRET}%zz@127.0.0.1/x"}, "DATABASE_URL cannot be read"),
        ({"DATABASE_URL": f"postgres://u:{SECRET}@NOBODY/x"}, "PostgreSQL is not available"),
        ({"REDIS_URL": f"redis://127.0.0.1:{SECRET}"}, "a Redis URL cannot be read"),
        ({"REDIS_URL": f"redis://:{SECRET}@NOBODY/0?ssl=true"}, "rediss:// for TLS"),
        ({"BATCH_SIZE": "many"}, "BATCH_SIZE: Input should be a valid integer"),
        ({"STUDY_TIMEZONE": "Tokyo"}, "such as Asia/Tokyo"),
        ({"PROJECTOR_MODULES": "nowhere"}, "nowhere cannot be loaded"),
        ({"TIMING__HEARTBEAT_SILENSE": SECRET}, "TIMING__HEARTBEAT_SILENSE: there is no such setting"),
        ({"TIMING__DATABASE__LOCK": "1"}, "TIMING__DATABASE__LOCK: there is no such setting"),
        ({"TIMING__DATABASE": SECRET}, "set each as TIMING__DATABASE__NAME"),
        ({"TIMING": SECRET}, "set each as TIMING__NAME"),
        ({"TIMING__ROW_READ": SECRET}, "TIMING__ROW_READ: Input should be a valid number"),
        ({"TIMING__TASK_SLICE": "-1"}, "TIMING__TASK_SLICE: Input should be greater than or equal to 0"),
        ({"TIMING__DATABASE__LOCK_WAIT": "0"}, "TIMING__DATABASE__LOCK_WAIT: Input should be greater"),
        ({"TIMING__LOCK_HELD": "nan"}, "TIMING__LOCK_HELD: Input should be a finite number"),
        ({"TIMING__HTTP_READ": "inf"}, "TIMING__HTTP_READ: Input should be a finite number"),
        ({"TIMING__CELERY_TIMEOUT": "1"}, "TIMING__CELERY_TIMEOUT: Input should be greater than 1"),
        ({"TIMING__HEARTBEAT_INTERVAL": "999"}, "HEARTBEAT_SILENCE must be longer than TIMING__HEARTBEAT_INTERVAL"),
        ({"TIMING__BRIDGE_RENEWAL": "999"}, "TIMING__BRIDGE_LEASE must be longer than TIMING__BRIDGE_RENEWAL"),
    ],
)
def test_a_bad_setting_is_named_without_its_secret(site, nobody, variables, words):
    site.variables |= {name: value.replace("NOBODY", nobody) for name, value in variables.items()}
    said = site.cli("status", status=1).output
    assert words in said
    assert SECRET not in said


def test_both_spellings_of_the_database_url_work(site):
    site.configure(DATABASE_URL=site.variables["DATABASE_URL"].replace("postgresql://", "postgres://"))
    assert site.json("status")["head"] == 0


def test_status_says_why_redis_refuses(site):
    site.variables["REDIS_URL"] = site.variables["REDIS_URL"].replace("://:", f"://:{SECRET}")
    assert "password" in (said := site.cli("status").output)
    assert SECRET not in said


def test_seconds_that_are_no_number_are_refused(site):
    assert "must be from 0" in site.cli("gaps", "--older-than", "nan", status=2).output
